"""Jobs in a real terminal, under a shell with job control."""

import shlex
from pathlib import Path

import pytest
from harness import children, descendants, need, status_field, wait_until


class Terminal:
    """A tmux server of its own, with bash in one window."""

    def __init__(self, job, name):
        self.job, self.socket = job, job.base / name
        self.tmux_command = [need("tmux"), "-S", self.socket, "-f", "/dev/null"]
        self.server = job.spawn(*self.tmux_command, "-D", env={"SHELL": "/bin/sh"})
        self.server.until(self.socket.exists, "tmux")
        self.tmux("new-session", "-d", "-x", 150, "-y", 50, "exec env PS1='shell$ ' bash --norc")
        self.shell, self.device = self.tmux("display", "-p", "#{pane_pid} #{pane_tty}").split()
        self.shows("shell$")

    def tmux(self, *arguments):
        output = self.job.call(*self.tmux_command, *arguments).out
        self.job.started.pop().out_path.unlink()  # too many to be worth showing
        return output

    def shows(self, text):
        try:
            wait_until(lambda: text in self.tmux("capture-pane", "-p"), f"{text!r} on the screen")
        except AssertionError:
            print(self.tmux("capture-pane", "-p"))
            raise

    def press(self, *keys, expect=None):
        self.tmux("send-keys", *keys)
        if expect:
            self.shows(expect)

    def enter(self, line, expect=None):
        self.press(line, "Enter", expect=expect)

    def modes(self):
        return self.job.call("stty", "-g", "-F", self.device).out

    def await_modes(self, modes):
        wait_until(lambda: self.modes() == modes, "the program's terminal modes")

    def launch(self, line):
        """Enters a command, and waits until the shell has given it the terminal."""
        self.enter(line)
        wait_until(lambda: self.foreground() != self.shell, "the shell to give up the terminal")

    def foreground(self):
        return Path(f"/proc/{self.shell}/stat").read_text().split()[7]

    def suspend_and_resume(self):
        def stopped():
            return [pid for pid in descendants(self.shell) if status_field(pid, "State") in ("t", "T")]

        self.press("C-z", expect="Stopped")
        self.launch("fg")
        wait_until(lambda: not stopped(), "the job to go on")

    def status(self, expected):
        wait_until(lambda: not children(self.shell), "ckpt to exit")
        self.enter("echo status $?", expect=f"status {expected}")

    def checkpoint_and_exit(self):
        self.job.checkpoint(children(self.shell)[0], "--exit")
        self.status(85)


pytestmark = pytest.mark.usefixtures("each_host")


def test_a_python_prompt_moves_to_another_terminal(job):
    def exercise(terminal, n):
        terminal.await_modes(modes)
        terminal.enter("n += 1; print('busy', n); time.sleep(1000)", expect=f"busy {n}")
        terminal.suspend_and_resume()
        terminal.press("C-c", expect="KeyboardInterrupt")
        terminal.await_modes(modes)
        terminal.enter("print('back', n)", expect=f"back {n}\n>>>")

    first = Terminal(job, "first")
    first.enter(f"PYTHON_BASIC_REPL=1 ckpt run --image job.ckpt {job.tools.python} -q", expect=">>>")
    first.enter("import time; n = 40; n + 1000", expect="1040\n>>>")
    modes = first.modes()
    exercise(first, 41)
    first.checkpoint_and_exit()

    second = Terminal(job, "second")
    second.launch("ckpt restart job.ckpt")
    exercise(second, 42)
    second.enter("exit(n)")
    second.status(42)


def test_a_full_screen_program_moves_to_another_terminal(job):
    def exercise(terminal, before):
        terminal.await_modes(modes)
        terminal.press("a", expect=f"keys [{before}a]")
        terminal.press("C-c", expect=f"keys [{before}a^]")
        terminal.suspend_and_resume()
        terminal.await_modes(modes)
        terminal.press("b", expect=f"keys [{before}a^b]")

    first = Terminal(job, "first")
    first.enter(f"ckpt run -q --image job.ckpt {shlex.join(job.program('full_screen.py'))}", expect="keys []")
    modes = first.modes()
    exercise(first, "")
    first.checkpoint_and_exit()

    second = Terminal(job, "second")
    second.launch("ckpt restart -q job.ckpt")
    exercise(second, "a^b")
    second.press("q")
    second.status(0)
