"""The failures that ckpt reports, each with the exit status that it causes."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ckpt import log

EXIT_CHECKPOINTED = 85
EXIT_FAILED = 125
EXIT_NOT_EXECUTABLE = 126
EXIT_NOT_FOUND = 127


class CkptError(Exception):
    """ckpt failed or refused. The message names the cause; `remedy` says what the user can do."""

    def __init__(self, message: str, remedy: str = "", status: int = EXIT_FAILED) -> None:
        super().__init__(message)
        self.remedy = remedy
        self.status = status

    def lines(self) -> list[str]:
        return [*str(self).split("\n"), *filter(None, self.remedy.split("\n"))]


class Unsupported(CkptError):
    """The job holds state that could not be brought back."""


class Obstacles(Unsupported):
    """Several refusals, reported together."""

    def __init__(self, obstacles: Sequence[CkptError]) -> None:
        remedies = dict.fromkeys(each.remedy for each in obstacles if each.remedy)
        super().__init__("\n".join(dict.fromkeys(map(str, obstacles))), "\n".join(remedies))
        self.obstacles = list(obstacles)


class BadImage(CkptError):
    """The file is not a whole, readable image."""


class Disturbed(CkptError):
    """The job or one of its files changed under the checkpoint; another attempt may succeed."""


def internal_error(error: Exception) -> CkptError:
    """A fault of our own. Only -v shows where it arose."""
    if log.verbose():
        import traceback

        log.error(*"".join(traceback.format_exception(error)).splitlines())
    return CkptError(f"internal error: {error!r}", "please report this, with the output of -v")


def show(path: bytes | str) -> str:
    """A path as it can stand in a one-line message."""
    text = os.fsencode(path).decode(errors="backslashreplace")
    return text if text.isprintable() else text.encode("unicode_escape").decode()


def reason(error: OSError) -> str:
    """An operating system error in words, with the path that it concerns."""
    words = error.strerror or str(error)
    if error.errno == errno.EMFILE:
        return f"{words}; ckpt needs one for each of the job's sockets and pipes, so raise `ulimit -Hn`"
    return f"{show(error.filename)}: {words}" if isinstance(error.filename, str | bytes) else words


@contextmanager
def explained(what: str, remedy: str = "") -> Iterator[None]:
    """Turns an OSError in the block into a CkptError that starts with `what`."""
    try:
        yield
    except OSError as error:
        raise CkptError(f"{what}: {error.strerror or error}", remedy) from error
