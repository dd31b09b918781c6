"""Children that have ended are still there to be waited for, with their status, and are not announced twice."""

import os
import signal

from check import fork, hold, passed, raises, reap

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
statuses = {fork(lambda: 0): 0, fork(lambda: 37): 37}
for number in (signal.SIGTERM, signal.SIGKILL):
    statuses[fork(lambda number=number: signal.raise_signal(number))] = -number
for pid in statuses:
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
assert signal.sigtimedwait([signal.SIGCHLD], 0)
hold()
assert not signal.sigpending()
assert {pid: reap(pid) for pid in statuses} == statuses
assert raises(ChildProcessError, os.wait)
passed()
