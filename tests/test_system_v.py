"""System V segments, semaphore sets and message queues, which outlive the job that made them."""

import random
import subprocess
from pathlib import Path
from subprocess import PIPE

import pytest
from harness import need, need_attach, need_root
from harness.processes import PATIENCE

PROGRAMS = {"shm": "events/segment.c", "sem": "events/semaphores.c", "msg": "events/messages.c"}
OPTIONS = {"shm": "-m", "sem": "-s", "msg": "-q"}
CALLS = {"shm": "c.shmctl(c.shmget(0, 1, 0o600), 0, 0)", "sem": "c.semctl(c.semget(0, 1, 0o600), 0, 0)"}
CALLS["msg"] = "c.msgctl(c.msgget(0, 0o600), 0, 0)"


def listing(family):
    """Key and size by id."""
    rows = map(str.split, Path("/proc/sysvipc", family).read_text().splitlines()[1:])
    return {int(row[1]): (int(row[0]), int(row[3])) for row in rows}


def remove(family, id):
    subprocess.run([need("ipcrm"), OPTIONS[family], str(id)], check=True)


def python(job, source):
    return [job.tools.python, "-c", f"import ctypes; c = ctypes.CDLL(None); {source}"]


@pytest.fixture
def key(job):
    """A key whose objects, like a private segment that the job names in "id", are removed afterwards."""
    chosen = random.randrange(1 << 20, 1 << 31)
    yield chosen
    job.kill_all()
    for family in PROGRAMS:
        for id, (each, _) in listing(family).items():
            if each == chosen or (family == "shm" and not each and (job / "id").exists() and str(id) == job.read("id")):
                remove(family, id)


@pytest.mark.parametrize("family", ["sem", "msg"])
def test_what_was_left_behind_is_rolled_back(job, key, each_host, family):
    job.round_trip(PROGRAMS[family], key)


def test_semaphores_come_through_an_attached_checkpoint(job, key):
    need_attach()
    target = job.ready(job.spawn(*job.program(PROGRAMS["sem"]), key))
    job.checkpoint(target, "--image", job.image)
    job.refused("semaphore set", "in use")
    job.complete(target)
    job.complete(job.restart())


@pytest.mark.parametrize(
    ("family", "before"),
    [
        *((family, f"[{call} for _ in range(500)]") for family, call in CALLS.items()),
        ("sem", "[c.semget(0, 1, 0o600) for _ in range(300)]"),
    ],
    ids=[*CALLS, "crowded"],
)
def test_ids_are_kept_on_a_fresh_host(job, family, before):
    need_root()
    fresh = [need("unshare"), "--ipc", need("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups"]
    launch = [job.command, "run", "--image", job.image, *job.program(PROGRAMS[family]), int(family != "shm")]
    script = '"$1" "$2" "$3"; shift 3; exec "$@"'
    process = job.ready(job.spawn(*fresh, "sh", "-c", script, "sh", *python(job, before), *launch, root=True))
    job.checkpoint(process)
    job.crash(process)
    assert int(job.read("id")) >= 300
    job.complete(job.spawn(*fresh, job.command, "restart", job.image, root=True))


def test_a_set_that_was_removed_gets_its_id_although_the_host_is_past_it(job, key):
    job.save(PROGRAMS["sem"], key)
    remove("sem", job.read("id"))
    process, ping = job.restart(), job.write("ping")
    process.until(lambda: not ping.exists(), "the id to come round", 5 * PATIENCE)
    assert "going round" in job.complete(process).err


def test_a_set_is_not_brought_back_over_another_with_its_key(job, key):
    job.save(PROGRAMS["sem"], key)
    remove("sem", job.read("id"))
    job.call(*python(job, f"c.semget({key}, 9, 0o1600)"))
    job.refused("another has its key", "ipcrm -s")
    assert (key, 9) in listing("sem").values()


def test_a_set_that_is_not_the_jobs_is_not_saved(job, key):
    process = job.start("heap.c")
    job.call(*python(job, f"c.semctl(c.semget({key}, 1, 0o1600), 0, 16, 7)"))
    job.overrun(process)
    [id] = [id for id, (each, _) in listing("sem").items() if each == key]
    remove("sem", id)
    job.complete(job.restart())
    assert key not in dict(listing("sem").values())


@pytest.mark.parametrize("private", [False, True], ids=["keyed", "private"])
def test_a_segment_that_was_left_behind_is_rolled_back_under_its_id(job, key, private):
    job.round_trip("events/segment.c", 0 if private else key)
    assert 8 << 20 < job.image.stat().st_size < 14 << 20
    assert listing("shm")[int(job.read("id"))] == (0 if private else key, (8 << 20) + 100)


def test_a_keyed_segment_is_made_again_but_not_by_a_dry_run(job, key):
    job.save("events/segment.c", key)
    remove("shm", job.read("id"))
    job.ckpt("restart", "--dry-run", job.image)
    assert key not in dict(listing("shm").values())
    for _ in range(2):  # the second time, it is one that a restart left behind
        assert "old id" in job.complete(job.restart()).err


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
    remove("shm", id)
    job.call(job.tools.python, "-c", f"import ctypes; ctypes.CDLL(None).shmget({key}, 4096, 0o1640)")
    job.refused("another segment has its key", "ipcrm")
    assert (key, 4096) in listing("shm").values()
