"""Deleted files, O_TMPFILE files and deleted directories come back, still nameless."""

import mmap
import os

from check import fork, hold, passed, reap


def in_deleted_directory():
    os.chdir("gone")
    os.write(up[1], b".")
    os.read(down[0], 1)
    assert os.stat(".").st_nlink == 0


deleted = os.open("deleted", os.O_RDWR | os.O_CREAT, 0o640)
os.write(deleted, b"old name")
reader, mapping = os.open("deleted", os.O_RDONLY), mmap.mmap(deleted, 0)
os.unlink("deleted")
with open("deleted", "w") as file:
    file.write("a namesake")
temporary = os.open(".", os.O_RDWR | os.O_TMPFILE)
os.pwrite(temporary, b"far", 1 << 24)
linked = os.open("first-name", os.O_RDWR | os.O_CREAT)
os.write(linked, b"two names")
os.link("first-name", "second-name")
os.unlink("first-name")
os.mkdir("gone")
directory = os.open("gone", os.O_RDONLY)
up, down = os.pipe(), os.pipe()
child = fork(in_deleted_directory)
os.read(up[0], 1)
os.rmdir("gone")
hold()
os.write(down[1], b".")
assert reap(child) == 0
assert [os.fstat(fd).st_nlink for fd in (deleted, temporary, directory)] == [0, 0, 0]
assert os.fstat(deleted).st_mode & 0o777 == 0o640
mapping[:3] = b"new"
assert os.read(reader, 99) == b"new name"
assert os.pread(temporary, 9, (1 << 24) - 1) == b"\0far" and os.fstat(temporary).st_blocks < 2048
assert os.pread(linked, 99, 0) == b"two names"
assert os.stat("deleted").st_size == len("a namesake")
assert not os.path.exists("gone") and not os.path.exists("first-name")
passed()
