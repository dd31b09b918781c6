"""FIFOs keep their unread bytes and their names, and an open that waits for the other end goes on waiting."""

import os

from check import fork, hold, passed, reap


def wait_for_writer():
    assert os.read(os.open("unmet", os.O_RDONLY), 99) == b"hello"


for name in ("named", "unlinked", "unmet"):
    os.mkfifo(name)
child = fork(wait_for_writer)
reader = os.open("named", os.O_RDONLY | os.O_NONBLOCK)
os.write(os.open("named", os.O_WRONLY), b"before ")
both = os.open("unlinked", os.O_RDWR)
os.write(both, b"nameless")
os.unlink("unlinked")
hold()
os.write(os.open("named", os.O_WRONLY), b"after")
assert os.read(reader, 99) == b"before after"
assert os.read(both, 99) == b"nameless" and not os.path.exists("unlinked")
os.write(os.open("unmet", os.O_WRONLY), b"hello")
assert reap(child) == 0
passed()
