"""epoll, eventfd, timerfd, signalfd, inotify, pidfd, System V shared memory and io_uring."""

import os
import random
import shutil
import subprocess
from pathlib import Path
from subprocess import PIPE

import pytest
from harness import need, need_attach, unavailable

CASES = ["epoll_entries.py", "epoll_shared.py", "eventfd.py", "timerfd.c", "signalfd.c", "pidfd.py", "inotify.c"]
CASES += ["segment.c"]


@pytest.mark.parametrize("program", CASES)
def test_state_comes_through(job, each_host, program):
    job.round_trip(f"events/{program}")


@pytest.mark.parametrize("program", ["epoll_entries.py", "signalfd.c", "timerfd.c"])
def test_state_comes_through_an_attached_checkpoint(job, each_host, program):
    need_attach()
    target = job.ready(job.spawn(*job.program(f"events/{program}")))
    job.checkpoint(target, "--image", job.image)
    job.complete(target)
    job.complete(job.restart())


def hold_python(job, setup, checks="", **options):
    """Runs a self-checking program made of two lines."""
    shutil.copy(Path(job.program("events/eventfd.py")[-1]).with_name("check.py"), job.dir)
    source = (
        f"import ctypes, os, select\nfrom check import *\nlibc = ctypes.CDLL(None)\n{setup}\nhold()\n{checks}\npassed()"
    )
    return job.ready(job.run(job.tools.python, "-B", "-c", source, **options))


def test_a_polled_input_may_become_dev_null_but_not_a_file(job):
    job.save("events/polled_input.py", stdin=PIPE)
    job.refused("standard input", "epoll", "pipe", stdin=job.write("input", "text"))
    job.complete(job.restart())


def test_a_pidfd_of_an_outsider_comes_back_as_exited(job):
    outsider = job.spawn("sleep", "1000")
    process = hold_python(job, f"fd = os.pidfd_open({outsider.pid})", "assert select.select([fd], [], [], 0)[0]")
    asked = job.checkpoint(process)
    assert "outside the job" in process.err + asked.err
    job.crash(process)
    job.complete(job.restart())


def test_a_watched_file_that_has_gone_is_reported_as_deleted(job):
    watched = job.write("watched")
    setup = "fd = libc.inotify_init(); libc.inotify_add_watch(fd, b'watched', 0x400)"
    process = hold_python(job, setup, "assert memoryview(os.read(fd, 99)).cast('I')[1::4].tolist() == [0x400, 0x8000]")
    job.checkpoint(process)
    job.crash(process)
    watched.unlink()
    assert "watched" in job.complete(job.restart()).err


REFUSALS = {
    "signalfd": "fd = libc.signalfd(-1, bytes(128), 0); e = select.epoll(); e.register(fd); os.dup(fd); os.close(fd)",
    "partly unmapped": "libc.shmat.restype = ctypes.c_long; id = libc.shmget(0, 1 << 20, 0o600)\n"
    "at = libc.shmat(id, 0, 0); libc.shmctl(id, 0, 0); libc.munmap(ctypes.c_long(at), 1 << 16)",
    "finds no path": "m = os.memfd_create('m'); libc.inotify_add_watch(libc.inotify_init(), b'/dev/fd/%d' % m, 2)\n"
    "import mmap; libc.mmap(None, 1, 1, 1, m, 0); os.close(m)",
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_come_back_is_refused(job, words):
    process = hold_python(job, REFUSALS[words])
    assert words in job.checkpoint(process, status=125).err
    job.complete(process)


# System V segments


def segments():
    """Key and size by id."""
    rows = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines()[1:])
    return {int(row[1]): (int(row[0]), int(row[3])) for row in rows}


def remove(id):
    subprocess.run([need("ipcrm"), "-m", str(id)], check=True)


@pytest.fixture
def key(job):
    """A key whose segment, like the one that the job names in "id", is removed afterwards."""
    chosen = random.randrange(1 << 20, 1 << 31)
    yield chosen
    job.kill_all()
    for id, (each, _) in segments().items():
        if each == chosen or str(id) == job.read("id"):
            remove(id)


@pytest.mark.parametrize("private", [False, True], ids=["keyed", "private"])
def test_a_segment_that_was_left_behind_is_rolled_back_under_its_id(job, key, private):
    job.round_trip("events/segment.c", 0 if private else key)
    assert 8 << 20 < job.image.stat().st_size < 14 << 20
    assert segments()[int(job.read("id"))] == (0 if private else key, (8 << 20) + 100)


def test_a_keyed_segment_is_made_again_but_not_by_a_dry_run(job, key):
    job.save("events/segment.c", key)
    remove(job.read("id"))
    job.ckpt("restart", "--dry-run", job.image)
    assert key not in dict(segments().values())
    for _ in range(2):  # the second time, it is one that a restart left behind
        assert "old id" in job.complete(job.restart()).err


def test_a_segment_keeps_its_id_on_a_fresh_host(job, key):
    if os.geteuid():
        unavailable("only root can make an IPC namespace for the ordinary user")
    fresh = [need("unshare"), "--ipc", need("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups"]
    churn = "import ctypes; c = ctypes.CDLL(None); [c.shmctl(c.shmget(0, 1, 0o600), 0, 0) for _ in range(500)]"
    launch = [job.command, "run", "--image", job.image, *job.program("events/segment.c"), 0]
    script = f'{job.tools.python} -c "{churn}"; exec "$@"'
    process = job.ready(job.spawn(*fresh, "sh", "-c", script, "sh", *launch, root=True))
    job.checkpoint(process)
    job.crash(process)
    assert int(job.read("id")) > 1 << 15
    job.complete(job.spawn(*fresh, job.command, "restart", job.image, root=True))
    job.write("id")  # it names nothing on this host


def test_a_segment_that_is_in_use_or_is_another_one_is_left_alone(job, key):
    process = job.start("events/segment.c", key)
    job.checkpoint(process)
    job.crash(process)
    id = job.read("id")
    user = job.spawn(
        job.tools.python,
        "-c",
        f"import ctypes; ctypes.CDLL(None).shmat({id}, 0, 0); print(flush=True); input()",
        stdin=PIPE,
    )
    user.until(lambda: user.out)
    job.refused("in use")
    job.kill(user)
    remove(id)
    job.call(job.tools.python, "-c", f"import ctypes; ctypes.CDLL(None).shmget({key}, 4096, 0o1640)")
    job.refused("another segment has its key", "ipcrm")
    assert (key, 4096) in segments().values()


# io_uring


def need_ring(job, mode):
    (job / "go").touch()
    (job / "end").touch()
    if job.call(*job.program("events/ring.c"), mode, status=None).returncode == 77:
        unavailable(f"this host gives no {mode} io_uring")
    for name in ("go", "end", "ready", "verdict"):
        (job / name).unlink()


@pytest.mark.parametrize("mode", ["indexed", "plain"])
def test_an_idle_ring_comes_through(job, each_host, mode):
    need_ring(job, mode)
    job.round_trip("events/ring.c", mode)


RINGS = {"busy": "in flight", "timeout": "in flight", "eventfd": "eventfd", "files": "files", "polling": "polling"}


@pytest.mark.parametrize("mode", RINGS)
def test_any_other_ring_is_refused_by_name(job, mode):
    need_ring(job, mode)
    process = job.start("events/ring.c", mode)
    message = job.checkpoint(process, status=125).err
    assert "is an io_uring with" in message and RINGS[mode] in message
    job.complete(process)
