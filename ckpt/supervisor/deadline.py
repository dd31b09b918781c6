"""When to take the last checkpoint before a time limit."""

import os
import time

from ckpt.errors import CkptError
from ckpt.linux import procfs
from ckpt.units import parse_duration

_UNMEASURED_SPEED = 100e6  # bytes a second: a busy shared file system
_SAFETY = 2


def slurm_job() -> str:
    if not (job := os.environ.get("SLURM_JOB_ID")):
        raise CkptError("this is not a Slurm job: SLURM_JOB_ID is not set", "drop --requeue and `--time-limit slurm`")
    return job


def slurm_time_left() -> float | None:
    """Seconds until the allocation ends, or None if it has no limit."""
    import subprocess

    job = slurm_job()
    try:
        answer = subprocess.run(["squeue", "-h", "-j", job, "-o", "%L"], capture_output=True, text=True, timeout=60)
        words = answer.stdout.split()
        # For the id of an array's last task, squeue lists the other tasks too.
        if len(words) == 1 or (words and "SLURM_JOB_END_TIME" not in os.environ):
            return None if words[0] == "UNLIMITED" else min(map(parse_duration, words))
    except (OSError, ValueError, subprocess.TimeoutExpired):
        pass
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():
        return int(end) - time.time()
    raise CkptError(f"cannot learn the time limit of Slurm job {job} from squeue", "give --time-limit a duration")


class Deadline:
    def __init__(self, limit: float, *, from_start: bool) -> None:
        self._limit = limit
        self._end = time.monotonic() + limit - (max(procfs.Stat(os.getpid()).age, 0) if from_start else 0)
        self._speed = _UNMEASURED_SPEED

    def note(self, size: int, seconds: float) -> None:
        """A measured transfer. A small one is mostly overhead, so it can only raise the estimate."""
        speed = size / max(seconds, 1e-3)
        self._speed = speed if size > 64 << 20 else max(speed, self._speed)

    def due(self, size: int) -> float:
        """When to begin, on the monotonic clock. The job gets at least half its time, or it might never finish."""
        margin = min(max(self._limit * 0.02, 1.0), 60.0)
        return self._end - min(_SAFETY * size / self._speed + margin, self._limit / 2)
