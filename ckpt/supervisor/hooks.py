"""Telling others what happens: the event log, and commands run on the job's behalf."""

import json
import os
import signal
import time
from collections.abc import Mapping, Sequence

from ckpt import log
from ckpt.errors import explained, show


class Events:
    """JSON lines, appended. docs/commands.md lists the events."""

    def __init__(self, path: str | None) -> None:
        self.paths = self.paths_of(path)
        self._file: int | None = None
        if path:
            with explained(f"cannot open the event log {show(path)}"):
                self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_CLOEXEC, 0o666)

    @staticmethod
    def paths_of(path: str | None) -> tuple[bytes, ...]:
        return (os.path.realpath(os.fsencode(path)),) if path else ()

    def write(self, event: str, **fields: object) -> None:
        if self._file is not None:
            try:
                os.write(self._file, json.dumps({"event": event, "time": time.time(), **fields}).encode() + b"\n")
            except OSError as error:
                log.warn(f"cannot write the event log: {error.strerror}")


def spawn(command: Sequence[str], variables: Mapping[str, str]) -> int | None:
    """Starts a command outside the job, with its output on our standard error. None, with a warning, if it cannot."""
    try:
        return os.posix_spawnp(
            command[0],
            list(command),
            {**os.environ, **variables},
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0), (os.POSIX_SPAWN_DUP2, 2, 1)],
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
    except OSError as error:
        log.error(f"cannot run {command[0]}: {error.strerror}")
        return None
