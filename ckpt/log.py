"""ckpt's own messages: whole lines on standard error, prefixed so that they stand apart from the job's."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

QUIET, NORMAL, VERBOSE = -1, 0, 1
_level = NORMAL


def set_level(level: int) -> None:
    global _level
    _level = level


def verbose() -> bool:
    return _level >= VERBOSE


def error(*lines: str) -> None:
    """Always shown. A closed or full standard error must not take the job down."""
    with suppress(OSError):
        os.write(2, "".join(f"ckpt: {line}\n" for line in lines).encode(errors="backslashreplace"))


def warn(line: str) -> None:
    if _level >= NORMAL:
        error(f"warning: {line}")


def say(line: str) -> None:
    if _level >= NORMAL:
        error(line)


def detail(line: str) -> None:
    if _level >= VERBOSE:
        error(line)


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Logs how long the block took."""
    start = time.monotonic()
    yield
    detail(f"phase {name}: {(time.monotonic() - start) * 1000:.1f} ms")
