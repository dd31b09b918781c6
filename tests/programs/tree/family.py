"""Parents, process groups and sessions stay as they were, also where the leader is gone."""

import os
import signal

from check import fork, hold, passed, reap

up, down = os.pipe(), os.pipe()


def ids():
    return os.getpid(), os.getppid(), os.getpgrp(), os.getsid(0)


def member(*steps):
    """Forks a process that takes the steps, then checks that its ids outlast the checkpoint."""

    def body():
        children = [pid for step in steps if (pid := step())]
        before = ids()
        os.write(up[1], b".")
        os.read(down[0], 1)
        # A group or a session that began outside the job is that of whoever restarts it.
        assert all(old in (new, *outside) for old, new in zip(before, ids(), strict=True)), (before, ids())
        assert not any(map(reap, children))

    return fork(body)


def settle(count):
    for _ in range(count):
        os.read(up[0], 1)


outside = os.getpgrp(), os.getsid(0)
session = member(member, os.setsid, member, lambda: member(os.setpgrp, member))
leader = member(os.setpgrp)
mortal = fork(signal.pause)
os.setpgid(mortal, mortal)
settle(6)
follower = member(lambda: os.setpgid(0, leader))
bereft = member(lambda: os.setpgid(0, mortal))
settle(2)
os.kill(mortal, signal.SIGKILL)
reap(mortal)
hold()
assert (os.getsid(session), os.getpgid(follower), os.getpgid(bereft)) == (session, leader, mortal)
os.killpg(mortal, 0)
os.write(down[1], bytes(8))
assert not any(map(reap, (session, leader, follower, bereft)))
passed()
