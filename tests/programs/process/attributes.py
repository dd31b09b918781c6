"""Each process keeps its own directory, umask, limits and niceness."""

import os
import resource

from check import fork, hold, passed, reap


def attributes():
    limits = [resource.getrlimit(which) for which in (resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE)]
    return os.getcwd(), os.umask(0o027), limits, resource.getrlimit(resource.RLIMIT_STACK), os.nice(0)


def child():
    os.makedirs("deep/er")
    os.chdir("deep/er")
    os.nice(3)
    resource.setrlimit(resource.RLIMIT_NOFILE, (77, 99))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 31))
    resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, 1 << 22))
    before = attributes()
    os.write(up[1], b".")
    os.read(down[0], 1)
    assert attributes() == before, (attributes(), before)


os.umask(0o027)
up, down = os.pipe(), os.pipe()
before = attributes()
pid = fork(child)
os.read(up[0], 1)
hold()
os.write(down[1], b".")
assert attributes() == before, (attributes(), before)
assert reap(pid) == 0
passed()
