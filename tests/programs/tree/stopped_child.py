"""A stopped child stays stopped until it is continued."""

import os
import select
import signal

from check import fork, hold, passed, reap


def child():
    signal.raise_signal(signal.SIGSTOP)
    os.write(writer, b".")


reader, writer = os.pipe()
pid = fork(child)
os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOWAIT)
hold()
assert not select.select([reader], [], [], 0.1)[0]
assert os.WSTOPSIG(os.waitpid(pid, os.WUNTRACED)[1]) == signal.SIGSTOP
os.kill(pid, signal.SIGCONT)
assert os.read(reader, 1) == b"." and reap(pid) == 0
passed()
