"""What a test session builds once and shares between its workers: the installed command and the test programs."""

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
PROGRAMS = CHECKOUT / "tests/programs"
SAMPLES = CHECKOUT / "samples"
NOBODY = 65534
# Keyword arguments that make `subprocess` run a command as an ordinary user.
USER = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"


def unavailable(reason):
    """Skips the test, or fails it where everything is meant to be there."""
    if os.environ.get("CKPT_TEST_NO_SKIP") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


def need(program):
    """Returns the path of an external program."""
    return shutil.which(program, path=PATH) or unavailable(f"{program} is not installed")


def need_root():
    if not USER:
        unavailable("only root can set this up")


def need_attach():
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if scope.exists() and int(scope.read_text()):
        unavailable("Yama forbids attaching")


def need_namespaces():
    probe = [need("unshare"), "--map-root-user", "--pid", "--fork", "--mount-proc", "true"]
    if subprocess.run(probe, capture_output=True, cwd="/", **USER).returncode:
        unavailable("an ordinary user cannot make namespaces here")


def public_directory(prefix):
    """Makes a temporary directory that every user can enter, which a private TMPDIR would not allow."""
    path = Path(tempfile.mkdtemp(prefix=prefix, dir="/tmp" if USER else None)).resolve()
    path.chmod(0o755)
    return path


def build(*argv, **options):
    """Runs a build step as ourselves, and fails with its output."""
    done = subprocess.run([str(each) for each in argv], capture_output=True, text=True, umask=0o022, **options)
    assert done.returncode == 0, f"{argv} exited {done.returncode}\n{done.stdout}{done.stderr}"


def copy_source(into):
    """Copies what the wheel is made of, so that building leaves nothing in the checkout."""
    for package in ("ckpt", "restart"):
        shutil.copytree(CHECKOUT / package, into / package, ignore=shutil.ignore_patterns("__pycache__"))
    for path in (CHECKOUT / "pyproject.toml", CHECKOUT / "README.md", *CHECKOUT.glob("LICEN[CS]E*")):
        shutil.copy(path, into)


class Tools:
    """Builds things on first use, in a world-readable directory."""

    def __init__(self, directory):
        self.dir = Path(directory)

    def once(self, name, make):
        """Returns the directory `name`, which `make(directory)` fills for the first worker that asks."""
        place = self.dir / name
        with open(self.dir / f"{name}.lock", "a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not os.fstat(lock.fileno()).st_size:
                shutil.rmtree(place, ignore_errors=True)
                place.mkdir()
                make(place)
                lock.write("made")
        return place

    @cached_property
    def base_python(self):
        """An interpreter that the ordinary user can run."""
        probe = "import sys, ensurepip; assert sys.version_info >= (3, 10)"
        for python in (os.path.realpath(sys.executable), "/usr/bin/python3", "/usr/local/bin/python3"):
            with suppress(OSError):
                if subprocess.run([python, "-c", probe], capture_output=True, cwd="/", **USER).returncode == 0:
                    return python
        return unavailable("no Python 3.10 or later with venv that an ordinary user can run")

    @cached_property
    def wheel(self):
        def make(place):
            copy_source(place)
            build(sys.executable, "-m", "build", "--wheel", "--outdir", place, place, cwd="/")

        return next(self.once("wheel", make).glob("*.whl"))

    def install(self, name, *requirements):
        """Returns the `bin` of a new virtual environment with the requirements."""

        def make(place):
            build(self.base_python, "-m", "venv", place)
            build(place / "bin/python", "-m", "pip", "install", *requirements)

        return self.once(name, make) / "bin"

    @cached_property
    def ckpt(self):
        """The command under test."""
        if given := os.environ.get("CKPT_TEST_COMMAND"):
            return Path(shutil.which(given) or pytest.fail(f"CKPT_TEST_COMMAND: cannot run {given}")).absolute()
        return self.install("venv", self.wheel, "numpy") / "ckpt"

    @cached_property
    def python(self):
        """The interpreter beside the command, which has ckpt's packages and NumPy."""
        beside = self.ckpt.with_name("python")
        return beside if beside.exists() else Path(self.base_python)

    def program(self, name, *flags, compiler="cc"):
        """Returns the command line of a file in tests/programs, or of one given by its absolute path.

        C is compiled, with `flags` and those on a `// cflags:` line of the source. A script is copied, because the
        ordinary user may be unable to read the checkout.
        """
        source = PROGRAMS / name
        key = hashlib.sha1(repr((source, flags, compiler)).encode()).hexdigest()[:8]

        def make(place):
            if source.suffix == ".c":
                own = shlex.split(" ".join(re.findall(r"^// cflags: (.+)$", source.read_text(), re.MULTILINE)))
                common = ["-O1", "-Wall", "-Wno-unused-result", "-pthread", f"-I{PROGRAMS}"]
                build(need(compiler), *common, source, "-o", place / source.stem, *own, *flags, "-lm", "-ldl", "-lrt")
            else:
                for path in (source, PROGRAMS / "check.py"):
                    shutil.copy(path, place)
                    (place / path.name).chmod(0o644)

        place = self.once(f"{source.stem}-{key}", make)
        if source.suffix == ".c":
            return [str(place / source.stem)]
        if source.suffix == ".py":
            return [str(self.python), "-B", str(place / source.name)]
        interpreter = {".sh": "bash", ".pl": "perl", ".js": "node", ".java": "java"}[source.suffix]
        return [need(interpreter), str(place / source.name)]
