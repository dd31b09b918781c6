"""The samples and the demo, and the command as users install it."""

import shutil
import signal
from subprocess import PIPE

import psutil
import pytest
from harness import COMPLETE, SAMPLES, children, need, status_field, unavailable
from harness.host import build, copy_source


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installation_outside_the_checkout_does_the_main_job(job, tools, origin):
    def make_repository(place):
        copy_source(place)
        git = [need("git"), "-C", place, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Source"]):
            build(*git, *step)

    if origin == "wheel":
        assert tools.wheel.name.endswith("-py3-none-any.whl")
        job.command = tools.install("venv", tools.wheel, "numpy") / "ckpt"
    else:
        job.command = tools.install("from-git", f"git+file://{tools.once('repository', make_repository)}") / "ckpt"
    job.env["PATH"] = "/nonexistent"  # no compiler, nor any other program
    job.round_trip("process/threads.c")


def test_the_demo_shows_the_same_result(job):
    samples = shutil.copytree(SAMPLES, job.base / "samples")
    assert "the same result" in job.call("bash", samples / "demo.sh").out


@pytest.mark.parametrize("sample", ["primes.py", "heat.c"])
def test_a_sample_gives_the_uninterrupted_result(job, sample):
    command = job.program(SAMPLES / sample)
    plain, process = job.spawn(*command), job.run(*command, stdout="out")
    process.until(lambda: process.out)
    process.send_signal(signal.SIGUSR2)
    process.says(COMPLETE)
    job.crash(process)
    assert job.restart(stdout="out").finish().out == plain.finish().out


def test_a_large_heap_with_a_hole_goes_through_in_little_memory(job):
    def peak_kib(process):
        """Of ckpt and any helper, not of the job."""
        own = [pid for pid in (process.pid, *children(process.pid)) if status_field(pid, "Name") != "big_heap"]
        return max(int(status_field(pid, "VmHWM") or 0) for pid in own)

    if psutil.virtual_memory().available < 3 << 30 or shutil.disk_usage(job.dir).free < 3 << 30:
        unavailable("needs 3 GiB of memory and of disk")
    process = job.run(*job.program(SAMPLES / "big_heap.c"), stdin=PIPE)
    process.until(lambda: "filled" in process.out)
    job.checkpoint(process)
    assert 0 < peak_kib(process) < 100 << 10
    job.crash(process)
    process = job.restart(stdin=PIPE, bufsize=0)
    process.stdin.write(b"\n")
    process.until(lambda: "intact" in process.out)
    assert 0 < peak_kib(process) < 100 << 10
    process.stdin.close()
    process.finish()
