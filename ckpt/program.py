"""Checkpoints from inside a program. Outside ckpt these calls do nothing. ckpt.h is the same in C."""

import ctypes
import enum
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckpt import protocol
from ckpt.linux import abi, libc, procfs, signals
from ckpt.linux.signals import Siginfo

Path = str | bytes | os.PathLike[str]


class Result(enum.Enum):
    FAILED = protocol.FAILED  # there is no new image, and ckpt has said why on its standard error
    ABSENT = protocol.ABSENT  # the program does not run under ckpt
    CONTINUED = protocol.CONTINUED  # the image is durable, and this is the same life
    RESUMED = protocol.RESUMED  # this is a restart from the image that the call wrote


def checkpoint_now(image: Path | None = None) -> Result:
    """Checkpoints the whole job, to its own image or this once to `image`, and returns when that is durable."""
    return _checkpoint(protocol.CHECKPOINT, image)


def checkpoint_and_exit(image: Path | None = None) -> Result:
    """Checkpoints the job and ends it; ckpt exits 85. Returns after a restart, on failure, or outside ckpt."""
    return _checkpoint(protocol.CHECKPOINT_AND_EXIT, image)


@contextmanager
def critical_section() -> Iterator[None]:
    """Checkpoints wait until the block has ended. Blocks nest."""
    _ask(protocol.HOLD)
    try:
        yield
    finally:
        _ask(protocol.RELEASE)


def is_own_job(pid: int) -> bool:
    """Whether the caller runs under ckpt, and `pid` is that ckpt or a process of its job."""
    return _ask(protocol.IDENTIFY, b"%d" % pid) is Result.CONTINUED


def _checkpoint(operation: int, image: Path | None) -> Result:
    if image is None:
        return _ask(operation)
    path = os.path.abspath(os.fsencode(image))
    if not os.fspath(image) or b"\0" in path or len(path) >= protocol.ARGUMENT.size:
        raise ValueError(f"{image!r} is not a usable path")
    return _ask(operation, path)


def _ask(operation: int, argument: bytes = b"") -> Result:
    action = libc.buffer(abi.SIGACTION.size)
    libc.syscall("rt_sigaction", protocol.SIGNAL, 0, action, abi.WORD.size)
    handled = abi.SIGACTION.unpack(action.raw)[0] > abi.SIG_IGN
    blocked = protocol.SIGNAL in signal.pthread_sigmask(signal.SIG_BLOCK, ())
    if (handled or blocked) and not procfs.may_be_supervised():  # the program would notice our signal
        return Result.ABSENT
    head = protocol.REQUEST.pack(protocol.MAGIC, operation | protocol.HAS_ARGUMENT * bool(argument), protocol.ABSENT)
    request = libc.buffer(head + protocol.ARGUMENT.pack(argument))
    info = Siginfo(protocol.SIGNAL, signals.SI_QUEUE, 0, 0, ctypes.addressof(request)).pack()
    if blocked:
        _send_past_the_mask(info)
    else:
        _queue(info, to_thread=True)
    return Result(protocol.REQUEST.unpack_from(request)[-1])


def _queue(info: bytes, *, to_thread: bool) -> None:
    tid = libc.syscall("gettid")
    with suppress(OSError):
        if to_thread:
            libc.syscall("rt_tgsigqueueinfo", os.getpid(), tid, protocol.SIGNAL, info)
        else:  # only under our own id may a signal keep its code
            libc.syscall("rt_sigqueueinfo", tid, protocol.SIGNAL, info)


def _send_past_the_mask(info: bytes) -> None:
    """Leaves pending what was pending: at most one signal for the thread, which comes first, and one for all."""
    pending: list[bytes] = []
    wanted, taken = abi.WORD.pack(signals.bit(protocol.SIGNAL)), libc.buffer(len(info))
    with suppress(OSError):
        while len(pending) < 2:
            libc.syscall("rt_sigtimedwait", wanted, taken, abi.TIMESPEC.pack(0, 0), len(wanted))
            pending.append(taken.raw)
    try:
        _queue(info, to_thread=True)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [protocol.SIGNAL])
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, [protocol.SIGNAL])
        for later, each in zip(reversed(range(len(pending))), pending, strict=True):
            _queue(each, to_thread=bool(later) or Siginfo.parse(each).code == signals.SI_TKILL)
