"""Each program under programs/process and programs/tree checks one piece of state; its first lines say which."""

import os
from pathlib import Path
from subprocess import DEVNULL, PIPE

import pytest
from harness import PROGRAMS, need_attach

CASES = sorted(f"{group}/{path.name}" for group in ("process", "tree") for path in (PROGRAMS / group).glob("*.*"))
ATTACHED = ["blocked_calls.c", "no_trace_left.c", "registers.c", "signal_queues.c", "small_stack.c"]


@pytest.mark.parametrize("program", CASES)
def test_state_comes_through(job, program):
    job.round_trip(program)


@pytest.mark.parametrize("program", CASES)
def test_state_comes_through_without_namespaces(job, program):
    job.confined = True
    job.round_trip(program)


@pytest.mark.parametrize("program", [*(f"process/{name}" for name in ATTACHED), "tree/pipes.py", "tree/churn.c"])
def test_state_comes_through_an_attached_checkpoint(job, program):
    need_attach()
    target = job.ready(job.spawn(*job.program(program)))
    for _ in range(2):
        job.checkpoint(target, "--image", job.image)
    job.complete(target)
    job.complete(job.restart())


@pytest.mark.parametrize(
    "calls",
    ["nanosleep select ppoll clock_nanosleep sem_clockwait", "usleep poll futex sigtimedwait"],
    ids=["known-to-the-program", "known-only-to-the-kernel"],
)
def test_blocked_calls_wait_for_their_remaining_time(job, calls):
    process = job.start("remaining_time.c", *calls.split())
    job.checkpoint(process)
    job.overrun(process)  # this second stop finds restart_syscall in place of the calls
    job.complete(job.restart())


def test_named_shared_memory_is_stored_once_and_made_again(job, each_host):
    names = [Path("/dev/shm", prefix + job.base.name) for prefix in ("", "sem.")]
    try:
        job.overrun(job.start("named_memory.c", f"/{job.base.name}"))
        assert 32 << 20 < job.image.stat().st_size < 40 << 20
        job.complete(job.restart())
        for name in names:  # as a reboot does
            name.unlink()
        job.complete(job.restart())
    finally:
        for name in names:
            name.unlink(missing_ok=True)


def test_pipes_to_the_outside_are_closed_after_a_restart(job, each_host):
    inward, outward = os.pipe(), os.pipe()
    ends = job.own(inward[0]), job.own(outward[1])
    try:
        process = job.start("outside_pipes.py", *ends, pass_fds=ends)
        os.write(inward[1], b"x")
        asked = job.checkpoint(process)
        assert "warning" in process.err + asked.err
        job.crash(process)
        os.set_blocking(inward[0], False)
        assert os.read(inward[0], 9) == b"x"
    finally:
        for descriptor in (*inward, *outward):
            os.close(descriptor)
    job.complete(job.restart())


def test_limits_are_clamped_with_a_warning(job):
    job.save("heap.c")
    process = job.spawn("prlimit", "--nofile=200", job.command, "restart", job.image)
    limits = Path(f"/proc/{job.ping(process).find('heap')}/limits").read_text()
    assert "Max open files 200 200" in " ".join(limits.split())
    assert "warning" in job.complete(process).err


def test_a_job_may_map_more_objects_than_it_could_have_open(job):
    job.save("many_objects.c")
    job.complete(job.spawn("prlimit", "--nofile=1024", job.command, "restart", job.image))


def test_one_image_restarts_twice_at_once(job, each_host):
    script = """: >ready; read status; : >alive$status; read rest; sh -c "[ \\$PPID = $$ ]" && exit $status"""
    streams = {"stdin": PIPE, "stdout": DEVNULL, "stderr": DEVNULL}
    first = job.run("sh", "-c", script, **streams)
    first.until((job / "ready").exists)
    job.checkpoint(first)
    job.crash(first)
    copies = {}
    for status in (3, 4):
        copies[status] = copy = job.restart(**streams, bufsize=0)
        copy.stdin.write(b"%d\n" % status)
        copy.until((job / f"alive{status}").exists)
    for status, copy in copies.items():
        copy.stdin.close()
        copy.finish(status)
