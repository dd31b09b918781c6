"""io_uring's constants, and where this kernel puts things in a ring."""

import os
import struct
from typing import NamedTuple

from ckpt.linux import libc

OFF_SQES = 0x10000000
SQE_SIZE = 64
ENTER_GETEVENTS, ENTER_REGISTERED_RING = 1, 16
REGISTER_EVENTFD, REGISTER_PBUF_STATUS = 4, 26
REGISTERED_RINGS = 16  # for each thread
LAST_BUFFER_GROUP = 0xFFFF
BUFFER_STATUS = struct.Struct("I36x")
COUNTER = struct.Struct("I")
_SETUP_CQSIZE = 8
_PARAMETERS = struct.Struct("III28x 7I12x 6I16x")  # the two sizes and flags; sq_off; cq_off


class Layout(NamedTuple):
    """Offsets in the mapping that holds both rings."""

    sq_head: int
    sq_tail: int
    sq_mask: int
    sq_entries: int
    sq_flags: int
    sq_dropped: int
    sq_array: int
    cq_head: int
    cq_tail: int
    cq_mask: int
    cq_entries: int
    cq_overflow: int
    cqes: int


def parameters(completions: int) -> bytes:
    """For io_uring_setup."""
    return _PARAMETERS.pack(0, completions, _SETUP_CQSIZE, *[0] * len(Layout._fields))


def layout(submissions: int, completions: int) -> Layout:
    os.close(libc.syscall("io_uring_setup", submissions, filled := libc.buffer(parameters(completions))))
    return Layout(*_PARAMETERS.unpack(filled.raw)[3:])


def counter(rings: bytes, offset: int) -> int:
    value: int = COUNTER.unpack_from(rings, offset)[0]
    return value
