"""Open and mapped files whose names /proc shows ambiguously are not mixed up."""

import mmap
import os

from check import hold, passed

names = [b"a\nb", b"a\\012b", b"c", b"c (deleted)", b"\xff\xfe", b" spaces ", b"x" * 255]
opened = []
for name in names:
    fd = os.open(name, os.O_RDWR | os.O_CREAT)
    os.write(fd, b"-" + name)
    opened.append((name, fd, mmap.mmap(fd, 0)))
hold()
for name, fd, mapping in opened:
    assert mapping[:] == b"-" + name
    mapping[:1] = b"+"
    assert os.path.samestat(os.fstat(fd), os.stat(name))
    assert os.pread(fd, 999, 0) == b"+" + name
passed()
