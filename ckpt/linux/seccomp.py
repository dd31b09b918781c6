"""A seccomp filter that hands chosen calls to the tracer and lets every other through."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from ckpt.arch import NATIVE

SET_MODE_FILTER = 1
FLAG_SPEC_ALLOW = 4  # or older kernels turn on speculation barriers that slow the whole job
PROGRAM = struct.Struct("H6xQ")
INSTRUCTION = struct.Struct("HBBI")

_LOAD, _JUMP_EQUAL, _JUMP_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_TRACE, _ALLOW = 0x7FF00000, 0x7FFF0000


class Rule(NamedTuple):
    """Traces a call always, or only if the low word of an argument has one of `bits` or is one of `values`."""

    number: int
    argument: int | None = None
    bits: int = 0
    values: tuple[int, ...] = ()


def compile_filter(rules: Sequence[Rule]) -> bytes:
    """The tracer finds the index of the rule that matched in the event's message.

    Calls that no rule names are decided by their number alone, which the kernel caches, so they skip the filter.
    """
    code = [(_LOAD, 0, 0, _ARCHITECTURE), (_JUMP_EQUAL, 1, 0, NATIVE.audit_arch), (_RETURN, 0, 0, _ALLOW)]
    code.append((_LOAD, 0, 0, _NUMBER))
    for index, rule in enumerate(rules):
        body = []
        if rule.argument is not None:
            tests = [(_JUMP_SET, rule.bits)] if rule.bits else [(_JUMP_EQUAL, value) for value in rule.values]
            body.append((_LOAD, 0, 0, _ARGUMENTS + 8 * rule.argument))
            body += [(test, len(tests) - at, 0, value) for at, (test, value) in enumerate(tests)]
            body.append((_RETURN, 0, 0, _ALLOW))
        body.append((_RETURN, 0, 0, _TRACE | index))
        code += [(_JUMP_EQUAL, 0, len(body), rule.number), *body]
    code.append((_RETURN, 0, 0, _ALLOW))
    return b"".join(INSTRUCTION.pack(*instruction) for instruction in code)
