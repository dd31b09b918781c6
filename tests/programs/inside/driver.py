"""Drives jobs through the outside API, and checks each answer."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import ckpt

COUNTER = ["sh", "-c", "n=0; while read line; do n=$((n + 1)); echo $n; done; exit 3"]


def step(process):
    process.stdin.write(b"\n")
    process.stdin.flush()
    return int(process.stdout.readline())


def refusal(function, *arguments):
    try:
        function(*arguments)
    except ckpt.CkptError as error:
        return str(error)
    raise AssertionError(f"{function} did not refuse {arguments}")


def supervised():
    for shadow in ("ckpt.py", "argparse.py"):
        Path(shadow).write_text("raise SystemExit('not this one')")
    options = ckpt.Options(image="-a.ckpt", interval=0, keep=2, exit_on=[signal.SIGTERM], code=False, time_limit=1e5)
    with ckpt.run(COUNTER, options, stdin=PIPE, stdout=PIPE) as job:
        assert step(job.process) == 1
        assert ckpt.checkpoint(job.pid).image == os.path.abspath("-a.ckpt")
        assert step(job.process) == 2
        saved = job.checkpoint()
        assert step(job.process) == 3
        assert [each.checkpoints for each in ckpt.list_jobs() if each.pid == job.pid] == [2]
        job.kill()
        assert job.wait() == -signal.SIGKILL and "ended" in refusal(job.checkpoint)
    info = ckpt.read_image(Path(saved.image))
    assert (info.command, info.size, info.stored.code) == (COUNTER, saved.size, 0) and os.path.exists("-a.ckpt.1")
    with ckpt.restart("-a.ckpt", stdin=PIPE, stdout=PIPE) as job:
        assert step(job.process) == 3
        job.checkpoint(Path("b.ckpt"), exit=True)
        assert job.wait() == 85
    with ckpt.restart("b.ckpt", stdin=PIPE, stdout=PIPE) as job:
        assert job.process.communicate(b"\n")[0] == b"4\n" and job.wait() == 3
    assert ckpt.restart("absent.ckpt").wait() == 125 and ckpt.run(["no-such-program"]).wait() == 127
    assert "not a ckpt image" in refusal(ckpt.read_image, "ckpt.py")
    assert "is the caller" in refusal(ckpt.checkpoint, os.getpid())


def attached():
    sibling = subprocess.Popen(["sh", "-c", "exit 7"])
    plain = subprocess.Popen(COUNTER, stdin=PIPE, stdout=PIPE)
    assert step(plain) == 1
    assert "absent" in refusal(ckpt.checkpoint, plain.pid, ckpt.Options(image="absent/a.ckpt"))
    saved = ckpt.checkpoint(plain.pid, ckpt.Options(image="a.ckpt"), exit=True)
    assert (plain.wait(), sibling.wait()) == (-signal.SIGKILL, 7), "our children's statuses are ours to collect"
    with ckpt.restart(saved.image, stdin=PIPE, stdout=PIPE) as job:
        assert step(job.process) == 2


{"supervised": supervised, "attached": attached}[sys.argv[1]]()
