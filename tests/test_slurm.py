"""samples/slurm/job.sbatch under a real Slurm."""

import json
import re
import shutil
import time

import pytest
from harness import SAMPLES, need, wait_until
from systems import schedulers
from systems.stages import Stages, results, uninterrupted

ENDED = {"COMPLETED", "CANCELLED", "FAILED", "TIMEOUT"}


@pytest.fixture(scope="module")
def slurm():
    with schedulers.slurm() as cluster:
        yield cluster


class Batch:
    """programs/stages.c, submitted with the sample."""

    def __init__(self, slurm, job, command, *options):
        self.slurm, self.job = slurm, job
        self.stages = Stages(job, stopped=self.stopped)
        script = shutil.copy(SAMPLES / "slurm/job.sbatch", job.dir)
        self.id = slurm("sbatch", "--parsable", *options, script, *command, self.stages.dir, job=job)

    def field(self, name):
        time.sleep(0.1)  # callers poll, and the daemon has work to do
        return re.search(rf"\b{name}=(\S+)", self.slurm("scontrol", "show", "job", self.id))[1]

    def read(self, suffix):
        return self.job.read(f"slurm-{self.id}.{suffix}")

    def stopped(self):
        state = self.field("JobState")
        return f"{state}\n{self.read('err')}" if state in ENDED else None

    def events(self, kind):
        return sum(json.loads(line)["event"] == kind for line in self.read("events").splitlines())

    def resumed(self, times, stage):
        wait_until(lambda: self.events("restart") == times or self.stopped(), f"restart {times}")
        self.stages.waiting(stage)


def test_the_cluster_runs_a_plain_job_as_an_ordinary_user(slurm, job):
    slurm("sbatch", "--output=out", "--wrap=id -u; touch done", job=job)
    wait_until((job / "done").exists, "the job")
    assert job.read("out") == job.call("id", "-u").out


@pytest.mark.parametrize("ranks", [1, 2], ids=["serial", "mpi"])
def test_a_job_survives_a_warning_and_a_requeue(slurm, job, ranks):
    command = job.program("stages.c")
    if ranks > 1:
        program = job.program("stages.c", "-DMPI", compiler="mpicc.mpich")
        command = [need("mpiexec.mpich"), "-launcher", "fork", "-n", ranks, *program]
    expected = uninterrupted(job, command)
    batch = Batch(slurm, job, command, f"--ntasks={ranks}")

    batch.stages.waiting(1)
    slurm("scancel", "--batch", "--signal=USR1", batch.id)  # what --signal=B:USR1@N sends, without the wait
    batch.resumed(1, stage=1)
    batch.stages.release(1)

    batch.stages.waiting(2)
    slurm("scontrol", "requeue", batch.id)
    batch.resumed(2, stage=2)
    assert batch.events("checkpoint") == 2
    batch.stages.release(2, 3)

    assert wait_until(batch.stopped, "the end").startswith("COMPLETED"), batch.stopped()
    assert batch.field("Restarts") == "2"
    assert (batch.read("out"), results(job.dir)) == expected


def test_a_cancelled_job_is_saved_and_stays_cancelled(slurm, job):
    batch = Batch(slurm, job, job.program("stages.c"))
    batch.stages.waiting(1)
    slurm("scancel", batch.id)
    assert wait_until(batch.stopped, "the end").startswith("CANCELLED"), batch.stopped()
    assert batch.field("Restarts") == "0"
    job.ckpt("verify", "stages.ckpt")
