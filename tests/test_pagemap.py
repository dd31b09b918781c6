"""The way of finding a process's pages on kernels before 6.7."""

import mmap
import os

import pytest

from ckpt.linux import abi, libc, pagemap


@pytest.mark.parametrize("reserved", [1 << 20, 1 << 38], ids=["small", "vast"])
def test_reading_finds_the_written_pages_and_skips_a_vast_reservation(reserved, monkeypatch):
    read, sizes = os.pread, []
    monkeypatch.setattr(os, "pread", lambda *arguments: sizes.append(arguments[1]) or read(*arguments))
    used = mmap.mmap(-1, 9 * abi.PAGE, mmap.MAP_PRIVATE)
    used[abi.PAGE] = used[2 * abi.PAGE] = used[7 * abi.PAGE] = 1
    start = libc.address_of(used)
    empty = libc.syscall("mmap", 0, reserved, 0, abi.MAP_PRIVATE | abi.MAP_ANONYMOUS, -1, 0)
    with open("/proc/self/pagemap", "rb") as file:
        areas = sorted([(start, start + len(used)), (empty, empty + reserved)])
        found = pagemap._by_reading(os.getpid(), file.fileno(), areas)
    libc.syscall("munmap", empty, reserved)
    assert found.own == [(start + first * abi.PAGE, start + end * abi.PAGE) for first, end in ((1, 3), (7, 8))]
    assert sum(sizes) < 1 << 20
