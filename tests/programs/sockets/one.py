"""one.py EXPRESSION [CHECK]: holds the socket that the expression makes; afterwards CHECK must be true of `sock`."""

import socket
import sys

import check


def unix(method, name):
    sock = socket.socket(socket.AF_UNIX)
    getattr(sock, method)(name)
    return sock


sock = eval(sys.argv[1])
check.hold()
assert eval(sys.argv[2]) if sys.argv[2:] else sock
check.passed()
