"""Pipes keep their unread bytes, their capacity and their closed ends."""

import fcntl
import os

from check import fork, hold, passed, raises, reap


def drain():
    os.read(gate[0], 1)
    os.close(full[1])
    with open(full[0], "rb") as pipe:
        assert pipe.read() == data


data = os.urandom(1 << 18)
full, gate = os.pipe(), os.pipe()
fcntl.fcntl(full[1], fcntl.F_SETPIPE_SZ, len(data))
os.write(full[1], data)
child = fork(drain)
os.close(full[0])
no_writer, no_reader, empty = os.pipe(), os.pipe(), os.pipe2(os.O_NONBLOCK)
os.write(no_writer[1], b"last words")
os.close(no_writer[1])
os.close(no_reader[0])
hold()
assert fcntl.fcntl(full[1], fcntl.F_GETPIPE_SZ) == len(data)
assert [os.read(no_writer[0], 99) for _ in range(2)] == [b"last words", b""]
assert raises(BrokenPipeError, os.write, no_reader[1], b".")
assert raises(BlockingIOError, os.read, empty[0], 1)
os.close(full[1])
os.write(gate[1], b".")
assert reap(child) == 0
passed()
