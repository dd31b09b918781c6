"""A pseudo-terminal keeps its modes, its size, its unread bytes, and the session that it controls."""

import fcntl
import os
import signal
import struct
import termios

from check import fork, hold, passed, reap


def session():
    os.setsid()
    fcntl.ioctl(slave, termios.TIOCSCTTY, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    os.write(up[1], b".")
    os.read(down[0], 1)
    assert os.tcgetpgrp(slave) == os.getpid()
    assert os.read(slave, 99) == b"typed ahead\n"
    os.write(os.open("/dev/tty", os.O_WRONLY), b"!")
    signal.sigwait([signal.SIGINT])


master, slave = os.openpty()
modes = termios.tcgetattr(slave)
modes[3] &= ~termios.ECHO
modes[6][termios.VINTR] = b"\x07"
termios.tcsetattr(slave, termios.TCSANOW, modes)
size = struct.pack("4H", 33, 111, 0, 0)
fcntl.ioctl(master, termios.TIOCSWINSZ, size)
up, down = os.pipe(), os.pipe()
child = fork(session)
os.read(up[0], 1)
os.write(master, b"typed ahead\n")
os.write(slave, b"unread\n")
hold()
assert termios.tcgetattr(slave) == modes and fcntl.ioctl(slave, termios.TIOCGWINSZ, size) == size
os.write(down[1], b".")
shown = b""
while not shown.endswith(b"!"):
    shown += os.read(master, 99)
assert shown == b"unread\r\n!", shown
os.write(master, b"\x07")
assert reap(child) == 0
passed()
