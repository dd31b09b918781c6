"""The progress bar."""

import os
import time
from contextlib import suppress

from ckpt import log
from ckpt.units import format_size

_DELAY, _PERIOD = 0.5, 0.1
_WIDTH = 30


class Bar:
    """A progress callback that draws on standard error, a terminal, once the work has turned out to be long."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._due = time.monotonic() + _DELAY

    def __call__(self, done: int, expected: int) -> None:
        if time.monotonic() < self._due or not expected:
            return
        self._due = time.monotonic() + _PERIOD
        with suppress(OSError):  # it is not our controlling terminal
            if os.tcgetpgrp(2) == os.getpgrp():
                filled = _WIDTH * done // expected
                sizes = f"{format_size(done)} of {format_size(expected)}"
                line = f"{self._label} {done / expected:4.0%} [{'#' * filled:-<{_WIDTH}}] {sizes}"
                log.draw(line[: (os.get_terminal_size(2).columns or 80) - 1])  # a wrapped line could not be erased
