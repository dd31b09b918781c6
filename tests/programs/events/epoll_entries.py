"""Epoll entries keep their descriptions, numbers and modes: moved, reused, nested, edge-triggered and one-shot."""

import os
import select
from select import EPOLLET, EPOLLIN, EPOLLONESHOT, EPOLLOUT

from check import hold, passed, raises


def entries(epoll):
    with open(f"/proc/self/fdinfo/{epoll.fileno()}") as info:
        return sorted(line.split()[:6] for line in info if line.startswith("tfd:"))


outer, inner = select.epoll(), select.epoll()
reader, writer = os.pipe()
outer.register(reader, EPOLLIN | EPOLLET)
os.write(writer, b"an edge that has not been seen")

peer, spent = os.pipe()
armed = os.eventfd(0)
inner.register(spent, EPOLLOUT | EPOLLONESHOT)
assert inner.poll(0) == [(spent, EPOLLOUT)]
os.close(peer)  # an error, which a spent entry must not report
inner.register(armed, EPOLLIN | EPOLLONESHOT)
outer.register(inner, EPOLLIN)

number = os.eventfd(0)
outer.register(number, EPOLLIN)
moved, usurper = os.dup(number), os.eventfd(1)
os.dup2(usurper, number)
closed = os.dup2(writer, 300)
outer.register(closed, EPOLLOUT | EPOLLONESHOT)
os.close(closed)

before = entries(outer), entries(inner)
hold()
assert (entries(outer), entries(inner)) == before
assert sorted(outer.poll(0)) == [(reader, EPOLLIN), (closed, EPOLLOUT)]
assert outer.poll(0) == []
os.eventfd_write(moved, 1)
assert outer.poll(0) == [(number, EPOLLIN)]
assert raises(FileNotFoundError, outer.unregister, number)
os.dup2(moved, number)
outer.unregister(number)
os.eventfd_write(armed, 1)
assert outer.poll(0) == [(inner.fileno(), EPOLLIN)]
assert (inner.poll(0), inner.poll(0)) == ([(armed, EPOLLIN)], [])
inner.modify(spent, EPOLLOUT | EPOLLONESHOT)
assert [number for number, _ in inner.poll(0)] == [spent]
passed()
