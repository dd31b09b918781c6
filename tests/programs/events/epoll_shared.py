"""A set that two processes share stays one set, with an entry for what only the child has open."""

import os
import select

from check import fork, hold, passed, reap

shared, added = select.epoll(), os.eventfd(0)


def child():
    own = os.dup2(os.eventfd(0), 77)
    shared.register(own, select.EPOLLIN)
    os.eventfd_write(added, 1)
    os.eventfd_read(release)
    os.eventfd_write(own, 1)
    os.eventfd_read(release)


release = os.eventfd(0)
pid = fork(child)
os.eventfd_read(added)
hold()
os.eventfd_write(release, 1)
assert shared.poll() == [(77, select.EPOLLIN)]
os.eventfd_write(release, 1)
assert reap(pid) == 0
passed()
