"""ckpt's own messages: whole lines on standard error, prefixed so that they stand apart from the job's."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

QUIET, NORMAL, VERBOSE = -1, 0, 1
_level = NORMAL
_drawn = False


def set_level(level: int) -> None:
    global _level
    _level = level


def verbose() -> bool:
    return _level >= VERBOSE


def quiet() -> bool:
    return _level <= QUIET


def draw(line: str) -> None:
    """Shows a line on a terminal until the next, or until `erase` or any message."""
    global _drawn
    _drawn = bool(line)
    with suppress(OSError):
        os.write(2, f"\r{line}\033[K".encode())


def erase() -> None:
    if _drawn:
        draw("")


def error(*lines: str) -> None:
    """Always shown. A closed or full standard error must not take the job down."""
    erase()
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
