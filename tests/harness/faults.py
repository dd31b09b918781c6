"""Holding ckpt at one of its fault points."""

import os
from contextlib import contextmanager, suppress


class Pause:
    """A ckpt started with `env` waits when it first comes to the point."""

    def __init__(self, job, point):
        self.point, self.fifo = point, job.base / f"{point}.fifo"
        os.mkfifo(self.fifo, 0o644)
        self.env = {"CKPT_FAULT": f"{point}=wait:{self.fifo}@1"}

    def _open(self):
        with suppress(OSError):  # ENXIO until ckpt is reading
            return os.open(self.fifo, os.O_WRONLY | os.O_NONBLOCK)

    @contextmanager
    def reached(self, process):
        """Waits until ckpt is at the point, and keeps it there during the block."""
        descriptor = process.until(self._open, f"the point {self.point}")
        try:
            yield
        finally:
            os.close(descriptor)
