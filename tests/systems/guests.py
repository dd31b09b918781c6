"""Guests for tests: they boot or skip, and run the self-checking programs."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness import PROGRAMS, unavailable
from harness.host import public_directory

from .debian import NATIVE
from .vm import Guest, missing

# The most that the "rich" CPUs offer, in place of the host's own.
FLAGS = {"x86_64": ["-march=haswell"], "aarch64": ["-march=armv8.3-a+sve", "-mbranch-protection=pac-ret"]}


@contextmanager
def boot(arch=NATIVE, cpu="rich", shared=None):
    """A guest that shares `shared`, or else a directory of its own."""
    if reason := missing(arch):
        unavailable(reason)
    directory = shared or public_directory("ckpt-guest-")
    try:
        with Guest(directory, arch, cpu) as guest:
            yield guest
    finally:
        if not shared:
            shutil.rmtree(directory)


def workplace(guest):
    """A new directory that the guest's user can write."""
    directory = Path(tempfile.mkdtemp(dir=guest.shared))
    directory.chmod(0o777)
    return directory


def install(tools, name, directory, arch=NATIVE, flags=()):
    """Puts one of tests/programs into a directory, and returns the command that runs it there."""
    if name.endswith(".sh"):
        return f"bash {shutil.copy(PROGRAMS / name, directory)}"
    return shutil.copy(*tools.program(name, *flags, compiler=f"{arch}-linux-gnu-gcc"), directory)


def check(guest, script, directory, **options):
    """Runs a script that must succeed, and returns its output."""
    done = guest.run(f"set -e\n{script}", directory, **options)
    assert done.returncode == 0 and "Traceback" not in done.stdout, f"{script}\nexited {done.returncode}\n{done.stdout}"
    return done.stdout


def refusal(guest, command, directory):
    """Runs a ckpt command that must be refused, and returns its message."""
    done = guest.run(command, directory)
    assert done.returncode == 125 and done.stdout.startswith("ckpt: "), f"exited {done.returncode}\n{done.stdout}"
    return done.stdout
