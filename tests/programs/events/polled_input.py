"""Waits in epoll for the end of its standard input."""

import os
import select

from check import hold, passed

epoll = select.epoll()
epoll.register(0, select.EPOLLIN)
hold()
assert [number for number, _ in epoll.poll()] == [0] and os.read(0, 1) == b""
epoll.unregister(0)
passed()
