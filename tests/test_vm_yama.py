"""Yama's ptrace_scope, which lets a process trace only its descendants at 1. This needs a kernel of our own."""

import pytest
from systems.guests import boot, check, install, workplace


@pytest.fixture(scope="module")
def guest():
    with boot() as booted:
        yield booted


@pytest.fixture
def under_scope(guest, tools):
    """Runs a script, in which $program is a threaded job, with ptrace_scope set."""

    def run(scope, script):
        directory = workplace(guest)
        check(guest, f"echo {scope} >/proc/sys/kernel/yama/ptrace_scope", directory, root=True)
        check(guest, f"program={install(tools, 'process/threads.c', directory)}\n{script}", directory)
        return directory

    return run


def test_run_checkpoint_and_restart_work_at_scope_1(under_scope):
    under_scope(1, "start $program; ckpt checkpoint $job; verify; crash; resume; checkpoint; crash; resume; finish")


ATTACH = "launch $program; await test -e ready; ckpt checkpoint $job --image job.ckpt"


def test_an_attach_at_scope_1_explains_the_setting_and_harms_nothing(under_scope):
    directory = under_scope(1, f"{ATTACH} 2>message || echo $? >status; finish")
    assert (directory / "status").read_text() == "125\n"
    assert "ptrace_scope" in (directory / "message").read_text()
    assert not list(directory.glob("*job.ckpt*"))


def test_an_attach_at_scope_0_works(under_scope):
    under_scope(0, f"{ATTACH}; verify; crash; resume; finish")
