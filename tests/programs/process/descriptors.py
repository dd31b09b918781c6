"""The open-file table is the same: numbers, targets, flags, offsets, and which descriptors share an offset."""

import os
import re

from check import hold, passed


def table():
    rows = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and os.path.lexists(link := f"/proc/self/fd/{fd}"):
            with open(f"/proc/self/fdinfo/{fd}") as info:
                rows[fd] = re.sub(r"\[\d+\]", "", os.readlink(link)), info.read().split()[:4]
    return rows


with open("data", "wb") as file:
    file.write(b"0123456789")
os.mkdir("folder")
first, separate = os.open("data", os.O_RDONLY), os.open("data", os.O_RDONLY)
shared = os.dup2(first, 900)
os.read(first, 3)
os.read(separate, 3)
for flags in (os.O_WRONLY | os.O_APPEND, os.O_RDWR | os.O_NONBLOCK, os.O_WRONLY | os.O_SYNC, os.O_PATH):
    os.set_inheritable(os.open("data", flags), flags & os.O_APPEND)
os.lseek(os.open("data", os.O_RDWR), 1 << 33, os.SEEK_SET)
truncating = os.open("made", os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_TRUNC)
os.write(truncating, b"kept")
folder = os.open("folder", os.O_RDONLY | os.O_DIRECTORY)
devices = {name: os.open(f"/dev/{name}", os.O_RDWR) for name in ("null", "zero", "full", "urandom")}
os.set_blocking(os.pipe()[0], False)
os.close(0)
before = table()
hold()
assert not os.path.lexists("/proc/self/fd/0")
assert table() == before, (table(), before)
assert [os.read(fd, 2) for fd in (first, shared, separate)] == [b"34", b"56", b"34"]
assert os.stat("made").st_size == 4
assert os.path.samestat(os.stat(".", dir_fd=folder), os.stat("folder"))
assert os.read(devices["null"], 4) == b"" and os.read(devices["zero"], 4) == bytes(4)
passed()
