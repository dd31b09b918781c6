"""Reading the requests that a job makes of its own supervisor. ckpt/protocol.py has the rules."""

import os
from contextlib import suppress

from ckpt import protocol
from ckpt.linux import memory, procfs
from ckpt.tracee.tasks import Thread
from ckpt.tracee.tracer import GONE, Tracer


def read(thread: Thread, address: int) -> tuple[int, bytes] | None:
    """The operation and its argument; None if the signal's value points to no request."""
    magic, operation, _ = memory.peek_struct(thread.tid, address, protocol.REQUEST) or (0, 0, 0)
    if magic != protocol.MAGIC:
        return None
    if not operation & protocol.HAS_ARGUMENT:
        return operation, b""
    argument = memory.peek(thread.tid, address + protocol.REQUEST.size, protocol.ARGUMENT.size)
    return operation & ~protocol.HAS_ARGUMENT, argument.partition(b"\0")[0]


def count_hold(thread: Thread, step: int) -> None:
    """A section may end in another thread than the one that began it."""
    process = thread.process
    process.holds, thread.holds = max(process.holds + step, 0), max(thread.holds + step, 0)
    for each in () if process.holds else process.threads.values():
        each.holds = 0


def knows(tracer: Tracer, parent: int, namespaced: bool, word: bytes) -> bool:
    """Whether the job knows its supervisor, or one of its own threads, by this id."""
    ids = {parent} if namespaced else {parent, os.getpid()}
    for process in tracer.members():
        for tid in {process.pid, *process.threads}:
            with suppress(*GONE):
                ids.add(tracer.ids.seen(procfs.status(tid).innermost("NSpid")))
    return word in {b"%d" % each for each in ids}
