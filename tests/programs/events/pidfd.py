"""A pidfd still refers to its process: a live one, a zombie, one that has been reaped, and the job's parent."""

import os
import select
import signal

from check import fork, hold, passed, raises, reap


def has_exited(handle):
    return bool(select.select([handle], [], [], 0)[0])


pids = [fork(signal.pause), fork(lambda: 7), fork(lambda: 0), os.getppid()]
live, zombie, reaped, parent = map(os.pidfd_open, pids)
os.set_blocking(live, False)
os.waitid(os.P_PID, pids[1], os.WEXITED | os.WNOWAIT)
reap(pids[2])
hold()
assert [has_exited(each) for each in (live, zombie, reaped, parent)] == [False, True, True, False]
assert raises(ProcessLookupError, signal.pidfd_send_signal, reaped, 0)
found = os.waitid(os.P_PIDFD, zombie, os.WEXITED)
assert (found.si_pid, found.si_status) == (pids[1], 7)
assert raises(BlockingIOError, os.waitid, os.P_PIDFD, live, os.WEXITED)
signal.pidfd_send_signal(live, signal.SIGTERM)
assert reap(pids[0]) == -signal.SIGTERM and has_exited(live)
passed()
