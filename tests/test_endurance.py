"""Checkpoints at every awkward moment, and over many generations."""

import itertools
import os
import signal
from contextlib import suppress

import pytest
from harness import COMPLETE, descendants, status_field, wait_until

SHARES = 4


@pytest.mark.parametrize("share", range(SHARES))
def test_a_checkpoint_at_each_system_call_of_start_up(job, share):
    plugins = [job.program("library.c", f"-DVERSION={version}")[0] for version in (1, 2)]
    command = [*job.program("loads_plugins.c"), *plugins]
    right = job.call(*command, status=43).returncode
    events = job / "events"
    for call in itertools.count(share, SHARES):
        stepper = job.spawn(*job.program("stop_at_call.c"), call, *command)
        pid = int(stepper.until(lambda stepper=stepper: stepper.out))
        if not pid:
            break
        job.checkpoint(pid, "--image", job.image)
        wait_until(lambda pid=pid: status_field(pid, "State") == "T", "the target to be stopped still")
        os.kill(pid, signal.SIGCONT)
        stepper.finish(right)

        events.unlink(missing_ok=True)
        process = job.restart("--events", events)
        process.until(lambda: events.exists() and '"restart"' in events.read_text(), "the restart")
        for each in (process.pid, *descendants(process.pid)):
            with suppress(ProcessLookupError):
                os.kill(each, signal.SIGCONT)
        process.finish(right)
    assert call > 40


@pytest.mark.parametrize(("confined", "generations"), [(False, 100), (True, 20)], ids=["open", "confined"])
def test_a_job_that_forks_without_rest_survives_generations(job, confined, generations):
    job.confined = confined
    process = job.start("tree/churn.c")
    for _ in range(generations):
        process.send_signal(signal.SIGUSR2)
        process.says(COMPLETE)
        job.crash(process)
        process = job.ping(job.restart())
    job.complete(process)


def test_nothing_grows_over_generations(job, each_host):
    def measure(process):
        pid = process.find("threads")
        job.checkpoint(process)
        counts = [len(os.listdir(f"/proc/{pid}/{name}")) for name in ("fd", "task")]
        counts += [int(status_field(pid, name) or 0) for name in ("VmSize", "Seccomp_filters")]
        job.crash(process)
        return counts, job.image.stat().st_size

    job.save("process/threads.c", options=["--compress", "none"])
    (first, first_size), *_, (last, last_size) = [
        measure(job.ping(job.restart("--compress", "none"))) for _ in range(6)
    ]
    assert last == first and last_size <= first_size + 8192
    job.complete(job.restart())


@pytest.mark.parametrize("options", [[], ["--incremental"]], ids=["full", "incremental"])
def test_the_supervisor_does_not_grow_with_its_checkpoints(job, options):
    def after(count):
        for _ in range(count):
            done = process.err.count(COMPLETE)
            process.send_signal(signal.SIGUSR2)
            process.says(COMPLETE, done + 1)
        job.ckpt("ps")  # answered only once the last checkpoint has been tidied away
        return int(status_field(process.pid, "VmRSS")), len(os.listdir(f"/proc/{process.pid}/fd"))

    process = job.start("heap.c", 8, options=options)
    (memory, descriptors), (later_memory, later_descriptors) = after(5), after(30)
    assert later_memory < memory + 20_000 and later_descriptors <= descriptors + 2
