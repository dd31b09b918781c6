"""Telling which descriptors share an open file description."""

import fcntl
import functools
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack

from ckpt.descriptors.base import OpenFile
from ckpt.linux import abi, libc

_DIGITS = 64  # F_SETSIG holds any signal number


def partition(
    files: Sequence[OpenFile], borrow: Callable[[OpenFile], AbstractContextManager[int]]
) -> list[list[OpenFile]]:
    """Groups descriptors by description."""
    alike: dict[object, list[OpenFile]] = {}
    for file in files:
        key = (file.identity, file.flags, file.link if file.link.startswith(b"anon_inode:") else b"")
        alike.setdefault(key, []).append(file)
    groups = []
    for candidates in alike.values():
        if len(candidates) == 1:
            groups.append(candidates)
            continue
        try:
            groups += _by_kcmp(candidates)
        except OSError as error:
            if error.errno not in abi.DENIED:
                raise
            groups += _by_marking(candidates, borrow)
    order = {id(file): index for index, file in enumerate(files)}
    return sorted(groups, key=lambda group: order[id(group[0])])


def _by_kcmp(files: Sequence[OpenFile]) -> list[list[OpenFile]]:
    def compare(one: OpenFile, other: OpenFile) -> int:
        return libc.kcmp(abi.KCMP_FILE, one.pid, other.pid, one.number, other.number)

    groups: list[list[OpenFile]] = []
    for file in sorted(files, key=functools.cmp_to_key(compare)):
        if groups and not compare(groups[-1][0], file):
            groups[-1].append(file)
        else:
            groups.append([file])
    return groups


def _by_marking(
    files: Sequence[OpenFile], borrow: Callable[[OpenFile], AbstractContextManager[int]]
) -> list[list[OpenFile]]:
    """Without kcmp: writes each descriptor's index, a digit at a time, into a field of its description.

    Descriptors that share a description all read back the last index written. The field is the signal for O_ASYNC,
    which means nothing while the job is frozen.
    """
    if files[0].flags & os.O_PATH:
        return [[file] for file in files]
    with ExitStack() as stack:
        descriptors = [stack.enter_context(borrow(file)) for file in files]
        for descriptor in descriptors:
            stack.callback(fcntl.fcntl, descriptor, fcntl.F_SETSIG, fcntl.fcntl(descriptor, fcntl.F_GETSIG))
        labels, place = [0] * len(files), 1
        while place < len(files):
            for index, descriptor in enumerate(descriptors):
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, index // place % _DIGITS)
            labels = [
                label + place * fcntl.fcntl(each, fcntl.F_GETSIG)
                for label, each in zip(labels, descriptors, strict=True)
            ]
            place *= _DIGITS
    groups: dict[int, list[OpenFile]] = {}
    for label, file in zip(labels, files, strict=True):
        groups.setdefault(label, []).append(file)
    return list(groups.values())
