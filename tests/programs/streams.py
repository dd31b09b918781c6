"""Copies a line from stdin to stdout and stderr before the checkpoint, and another after it."""

import os

from check import hold, passed


def copy_line(when):
    line = b""
    while not line.endswith(b"\n"):
        line += os.read(0, 1) or b"nothing\n"
    os.write(1, b"out " + when + line)
    os.write(2, b"err " + when + line)


copy_line(b"before ")
hold()
copy_line(b"after ")
passed()
