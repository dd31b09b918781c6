"""Named points at which tests make ckpt fail: CKPT_FAULT=POINT=ACTION[@N]. See docs/architecture.md."""

import errno
import itertools
import os
import signal

_point, _, _rest = os.environ.get("CKPT_FAULT", "").partition("=")
_action, _, _passage = _rest.partition("@")
_passages = itertools.count(1)


def point(name: str) -> None:
    """Does nothing, unless CKPT_FAULT names this point."""
    if name != _point or (_passage and str(next(_passages)) != _passage):
        return
    if _action == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif _action.startswith("wait:"):
        with open(_action.removeprefix("wait:"), "rb") as gate:
            gate.read()
    else:
        number = getattr(errno, _action, errno.EIO)
        raise OSError(number, os.strerror(number))
