"""Keeping threads out of the vDSO for a moment. One that does little but read the clock is seldom caught outside."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ckpt.arch import NATIVE
from ckpt.linux import elf, memory
from ckpt.ranges import Range
from ckpt.tracee.tasks import Process
from ckpt.tracee.tracer import GONE, Tracer

_SPIN = NATIVE.near_jump(0, 0)


def entries(process: Process, vdso: Range) -> set[int]:
    """Where its functions begin. A thread that stands there has read nothing yet."""
    code = memory.peek(process.first.tid, vdso[0], vdso[1] - vdso[0])
    return {vdso[0] + offset for offset in elf.functions(code).values()} if code.startswith(elf.MAGIC) else set()


@contextmanager
def closed(tracer: Tracer, process: Process, addresses: Sequence[int]) -> Iterator[None]:
    """Makes a thread that enters spin on the spot. Only for a job that dies with us, and whose threads are held."""
    counters = [thread.context.registers[NATIVE.pc] for thread in process.threads.values() if thread.context]
    originals = {
        address: memory.peek(process.first.tid, address, len(_SPIN))
        for address in addresses
        if not any(address < counter < address + len(_SPIN) for counter in counters)
    }
    try:
        with suppress(*GONE):
            for address in originals:
                memory.poke(process.first.tid, address, _SPIN)
        yield
    finally:
        for member in tracer.members():  # a child that was forked meanwhile has a copy
            for address, original in originals.items():
                with suppress(*GONE):
                    if memory.peek(member.first.tid, address, len(_SPIN)) == _SPIN:
                        memory.poke(member.first.tid, address, original)
