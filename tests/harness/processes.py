"""Finding, waiting for and ending the processes that a test started."""

import ctypes
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

PATIENCE = float(os.environ.get("CKPT_TEST_PATIENCE", "60"))  # seconds after which a wait counts as a hang
PR_SET_CHILD_SUBREAPER = 36


def wait_until(condition, what="the condition", patience=PATIENCE):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.003)
    return value


def children(pid):
    found = []
    with suppress(OSError):
        for task in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                found += map(int, Path(f"/proc/{pid}/task/{task}/children").read_text().split())
    return found


def descendants(pid):
    return [each for child in children(pid) for each in (child, *descendants(child))]


def status_field(pid, name):
    """Returns the first word of a line of /proc/PID/status, or None if there is no such line or process."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
            if line.startswith(f"{name}:"):
                return line.split()[1]
    return None


def adopt_orphans(wanted):
    """While on, a descendant that loses its parent becomes our child, so none gets away."""
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (wanted, 0, 0, 0))) == 0


def kill_tree(pid):
    for each in (pid, *descendants(pid)):
        with suppress(ProcessLookupError):
            os.kill(each, signal.SIGKILL)


class Process(subprocess.Popen):
    """A command whose output goes to files."""

    out_path = err_path = None

    @property
    def out(self):
        return self.out_path.read_text(errors="replace") if self.out_path else ""

    @property
    def err(self):
        return self.err_path.read_text(errors="replace") if self.err_path else ""

    def finish(self, status=0, patience=PATIENCE):
        """Waits for the end and checks the status (negative for a signal; None for any)."""
        wait_until(lambda: self.poll() is not None, f"the end of {self.args}", patience)
        assert status in (None, self.returncode), f"{self.args} exited {self.returncode}, not {status}\n{self.err}"
        return self

    def until(self, condition, what="the condition", patience=PATIENCE):
        """Like `wait_until`, but fails at once if this process ends first."""

        def check():
            ended = self.poll() is not None
            value = condition()
            assert value or not ended, f"{self.args} exited {self.returncode} before {what}\n{self.err}"
            return value

        return wait_until(check, what, patience)

    def says(self, text, times=1):
        """Waits until standard error holds `text` so many times."""
        self.until(lambda: self.err.count(text) >= times, f"{text!r} on stderr")

    def find(self, name):
        """Returns the pid, as we see it, of the first descendant with this command name."""

        def search():
            return next((pid for pid in descendants(self.pid) if status_field(pid, "Name") == name[:15]), None)

        return self.until(search, f"a process named {name}")
