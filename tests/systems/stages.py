"""The test's side of programs/stages.c."""

import os
from pathlib import Path

from harness import wait_until


class Stages:
    """Paces one run of the program. `stopped` returns why the job will not get any further, if it will not."""

    def __init__(self, job, name="control", stopped=lambda: None):
        self.dir, self.stopped = job.base / name, stopped
        self.dir.mkdir()
        job.own(self.dir)

    def release(self, *stages):
        for stage in stages:
            (self.dir / f"go-{stage}").touch()

    def waiting(self, stage):
        """Waits for a fresh sign that the program is alive at the end of a stage, and returns its directory."""
        link = self.dir / f"reached-{stage}"
        link.unlink(missing_ok=True)
        wait_until(lambda: link.is_symlink() or self.stopped(), f"stage {stage}")
        assert link.is_symlink(), self.stopped()
        return Path(os.readlink(link))


def results(directory):
    return {path.name: path.read_text() for path in directory.glob("result-*")}


def uninterrupted(job, command):
    """Returns the stdout and the files of a run without ckpt or a scheduler."""
    stages = Stages(job, "uninterrupted")
    stages.release(1, 2, 3)
    out = job.call(*command, stages.dir, cwd=stages.dir).out
    assert out.count("stage") == 3
    return out, results(stages.dir)
