"""A memfd keeps its name, content, offset and seals, and stays one object with its mappings."""

import fcntl
import mmap
import os

from check import fork, hold, passed, raises, reap


def child():
    os.read(gate[0], 1)
    mapping[:3] = b"new"


sealed, mapped = os.memfd_create("sealed", os.MFD_ALLOW_SEALING), os.memfd_create("mapped")
os.write(sealed, b"constant")
seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW
fcntl.fcntl(sealed, fcntl.F_ADD_SEALS, seals)
os.write(mapped, b"old text")
mapping, gate = mmap.mmap(mapped, 0), os.pipe()
pid = fork(child)
hold()
os.write(gate[1], b".")
assert reap(pid) == 0 and os.pread(mapped, 99, 0) == b"new text"
assert os.readlink(f"/proc/self/fd/{sealed}") == "/memfd:sealed (deleted)"
assert os.lseek(sealed, 0, os.SEEK_CUR) == 8 and os.pread(sealed, 99, 0) == b"constant"
assert fcntl.fcntl(sealed, fcntl.F_GET_SEALS) == seals and raises(PermissionError, os.write, sealed, b".")
assert fcntl.fcntl(mapped, fcntl.F_GET_SEALS) == fcntl.F_SEAL_SEAL
passed()
