"""Names that a program chooses, drawn from seeded generators, do not mislead the readers of /proc."""

import mmap
import os
import random
from pathlib import Path

import pytest

from ckpt.linux import procfs

PIECES = [b" ", b"\n", b"\t", b"\r", b"(", b") ", b") Z 1", b"\\", b"\\012", b":", b"\xff", b"x", b" (deleted)"]
PIECES += [b"\nPid:\t1", b"\nVmFlags: xx\n", b"\nSwap: 9 kB"]

pytestmark = pytest.mark.parametrize("seed", range(3))


def names(seed):
    generator = random.Random(seed)
    return sorted({b"".join(generator.choices(PIECES, k=generator.randint(1, 6))) for _ in range(100)})


def test_any_command_name(seed):
    pid, comm = os.getpid(), Path("/proc/self/comm")
    original = comm.read_bytes()[:-1]
    try:
        for name in names(seed):
            comm.write_bytes(name)
            stat = procfs.Stat(pid)
            assert (stat.name, stat.parent, stat.session) == (name[:15], os.getppid(), os.getsid(0))
            assert procfs.status(pid).number("Pid") == pid
    finally:
        comm.write_bytes(original)


@pytest.mark.parametrize("read", [procfs.maps, procfs.smaps])
def test_any_name_of_a_mapped_file(tmp_path, seed, read):
    paths, mappings = {}, []
    for name in names(seed):
        with open(os.path.join(bytes(tmp_path), name), "w+b") as file:
            file.truncate(2 * mmap.PAGESIZE)
            paths[os.fstat(file.fileno()).st_ino] = file.name
            mappings.append(mmap.mmap(file.fileno(), mmap.PAGESIZE, offset=mmap.PAGESIZE))
    areas = [area for area in read(os.getpid()) if area.name.startswith(bytes(tmp_path) + b"/")]
    assert {area.inode: procfs.mapped_path(os.getpid(), area) for area in areas} == paths
    for area in areas:
        assert (area.end - area.start, area.offset, area.shared) == (mmap.PAGESIZE, mmap.PAGESIZE, True)
        assert not area.swapped and "xx" not in area.flags
