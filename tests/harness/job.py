"""One job in a scratch directory: start it, checkpoint it, crash it, restart it."""

import os
import shutil
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

from .host import NOBODY, PATH, USER, public_directory
from .processes import PATIENCE, Process, adopt_orphans, children, kill_tree, wait_until

COMPLETE = "ckpt: checkpoint complete"


class Job:
    """Runs commands as an ordinary user in `dir`, and on leaving kills whatever they left.

    While `confined` is true, commands start without namespaces, as in a default Docker container.
    """

    def __init__(self, tools, confined=False):
        self.tools, self.confined = tools, confined
        self.command = tools.ckpt
        self.base = public_directory("ckpt-job-")
        self.base.chmod(0o777)
        self.dir = self.base / "job"
        self.dir.mkdir()
        self.dir.chmod(0o777)
        self.env = {"PATH": f"{self.command.parent}:{PATH}", "HOME": str(self.base), "LANG": "C.UTF-8"}
        self.started = []
        self._nonce = None

    def __enter__(self):
        self._others = set(children(os.getpid()))
        adopt_orphans(True)
        return self

    def __exit__(self, *_):
        try:
            self.kill_all()
        finally:
            adopt_orphans(False)
            for process in self.started:  # pytest shows this when the test has failed
                print(f"$ {' '.join(process.args)} -> {process.returncode}\n{process.err[-4000:]}")
            shutil.rmtree(self.base, ignore_errors=True)

    # Files

    @property
    def image(self):
        return self.dir / "job.ckpt"

    def __truediv__(self, name):
        return self.dir / name

    def own(self, file):
        """Gives a path or a descriptor to the job's user."""
        if USER:
            os.chown(file, NOBODY, NOBODY)
        return file

    def write(self, name, content=""):
        with open(self / name, "wb") as file:
            self.own(file.fileno())  # not by name, which a program may remove as soon as it is there
            file.write(content.encode() if isinstance(content, str) else content)
        return self / name

    def read(self, name):
        return (self / name).read_text()

    def temporaries(self):
        return sorted(self.dir.rglob(".*.tmp"))

    # Commands

    def spawn(self, *argv, stdin=subprocess.DEVNULL, stdout=None, stderr=None, env=(), root=False, **options):
        """Starts a command in a session of its own.

        A stream is what `Popen` takes, or the name of a file; output is appended. By default stdout and stderr go
        to new files outside `dir`. `root` keeps our own user.
        """
        prefix = self.program("confine.c") if self.confined else []
        streams = {
            "stdin": stdin,
            "stdout": self.base / f"{len(self.started)}.out" if stdout is None else stdout,
            "stderr": self.base / f"{len(self.started)}.err" if stderr is None else stderr,
        }
        paths = {key: self / stream for key, stream in streams.items() if isinstance(stream, str | Path)}
        options = {"cwd": self.dir, "start_new_session": True, "umask": 0o022, **({} if root else USER), **options}
        with ExitStack() as files:
            for key, path in paths.items():
                if not path.exists():
                    self.write(path)
                streams[key] = files.enter_context(open(path, "rb" if key == "stdin" else "ab"))
            process = Process([*prefix, *map(str, argv)], env={**self.env, **dict(env)}, **streams, **options)
        process.out_path, process.err_path = paths.get("stdout"), paths.get("stderr")
        self.started.append(process)
        return process

    def call(self, *argv, status=0, patience=PATIENCE, **options):
        """Runs a command to its end."""
        return self.spawn(*argv, **options).finish(status, patience)

    def ckpt(self, *arguments, **options):
        """Runs a ckpt command to its end. It must never show a traceback."""
        process = self.call(self.command, *arguments, **options)
        assert "Traceback" not in process.err, process.err
        return process

    def program(self, name, *flags, **options):
        return self.tools.program(name, *flags, **options)

    def run(self, *argv, options=(), **spawn):
        """Starts `ckpt run OPTIONS -- ARGV`."""
        return self.spawn(self.command, "run", "--image", self.image, *options, "--", *argv, **spawn)

    def checkpoint(self, process, *options, **spawn):
        """Checkpoints a `ckpt run` or `ckpt restart`, or a pid. To attach, pass `--image` too."""
        return self.ckpt("checkpoint", getattr(process, "pid", process), *options, **spawn)

    def restart(self, *options, image=None, **spawn):
        """Starts `ckpt restart OPTIONS IMAGE`."""
        return self.spawn(self.command, "restart", *options, image or self.image, **spawn)

    def refused(self, *words, options=(), image=None, **spawn):
        """Checks that a restart is refused with a message that holds all the words."""
        process = self.ckpt("restart", *options, image or self.image, status=125, **spawn)
        assert process.err.startswith("ckpt: "), process.err
        assert all(str(word) in process.err for word in words), process.err
        return process

    # Endings

    def orphans(self):
        """The processes that we inherited from a command that died."""
        ours = {process.pid for process in self.started if process.returncode is None}
        return set(children(os.getpid())) - self._others - ours

    def _reap(self):
        found = self.orphans()
        for pid in found:
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        return found

    def crash(self, process):
        """Sends SIGKILL to ckpt alone, and waits until its whole job has died with it."""
        process.kill()
        process.finish(None)
        wait_until(lambda: not self._reap(), "the job to die with ckpt")

    def kill(self, process):
        """Kills a command and all its descendants."""
        if process.poll() is None:
            kill_tree(process.pid)

        def gone():
            ended = process.poll() is not None
            for pid in self.orphans():
                kill_tree(pid)
            return not self._reap() and ended

        wait_until(gone, "killed processes to go")

    def kill_all(self):
        for process in reversed(self.started):
            self.kill(process)
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                with suppress(OSError):
                    pipe.close()

    # The handshake with a self-checking program: see programs/check.h

    def start(self, name, *arguments, **options):
        """Runs a self-checking program under ckpt until it holds."""
        return self.ready(self.run(*self.program(name), *arguments, **options))

    def ready(self, process):
        process.until((self / "ready").exists, "hold()")
        self._nonce = self.read("ready")
        (self / "ready").unlink()
        return process

    def ping(self, process):
        """Waits until the holding program shows a sign of life."""
        ping = self.write("ping")
        process.until(lambda: not ping.exists(), "a sign of life")
        return process

    def verify(self, process):
        """Lets the program run its checks, up to `passed()`, where it waits."""
        self.write("go")
        process.until((self / "verdict").exists, "passed()")
        assert self.read("verdict") == self._nonce, "the program that passed is not the one that started"
        for name in ("go", "verdict"):
            (self / name).unlink()
        return process

    def complete(self, process):
        """Lets the program run its checks and exit."""
        self.verify(process)
        self.write("end")
        process.finish()
        (self / "end").unlink()
        return process

    def save(self, name, *arguments, **options):
        """Leaves the image of a self-checking program that crashed while it held."""
        process = self.start(name, *arguments, **options)
        self.checkpoint(process)
        self.crash(process)
        return process

    def overrun(self, process):
        """Checkpoints the program, has it pass its checks, and crashes it."""
        self.checkpoint(process)
        self.crash(self.verify(process))

    def round_trip(self, name, *arguments, generations=2, **options):
        """The program's checks must pass in the job that carries on, and after some generations of restart."""
        self.overrun(self.start(name, *arguments, **options))
        for _ in range(generations - 1):
            process = self.ping(self.restart())
            self.checkpoint(process)
            self.crash(process)
        return self.complete(self.restart())
