"""A daemon that left its parent and its session is part of the job."""

import os

from check import fork, hold, passed, raises, reap


def describe():
    return f"{os.getpid()} {os.getpgrp()} {os.getsid(0)}".encode()


def serve():
    while os.read(down[0], 1) == b"?":
        os.write(up[1], describe())


def detach():
    os.setsid()
    fork(serve)


def ask():
    os.write(down[1], b"?")
    return os.read(up[0], 99)


up, down = os.pipe(), os.pipe()
assert reap(fork(detach)) == 0
os.close(up[1])
before = ask()
hold()
assert ask() == before
assert raises(ChildProcessError, os.wait)
os.write(down[1], b"!")
assert os.read(up[0], 1) == b""
passed()
