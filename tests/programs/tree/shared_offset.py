"""An inherited descriptor shares its offset and flags between processes; one that was opened apart does not."""

import os

from check import fork, hold, passed, reap


def child():
    os.read(gate[0], 1)
    os.write(inherited, b"child ")
    os.set_blocking(inherited, False)


inherited = os.open("log", os.O_WRONLY | os.O_CREAT)
apart = os.open("log", os.O_WRONLY)
gate = os.pipe()
pid = fork(child)
hold()
os.write(gate[1], b".")
assert reap(pid) == 0
os.write(inherited, b"parent")
assert not os.get_blocking(inherited) and os.get_blocking(apart) and os.lseek(apart, 0, os.SEEK_CUR) == 0
with open("log") as log:
    assert log.read() == "child parent"
passed()
