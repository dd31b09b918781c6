"""Checkpoints that a program asks for, from C, Python and the shell; and driving jobs from Python."""

import json
import shutil
import signal
from subprocess import PIPE

import pytest
from harness import COMPLETE, PROGRAMS, SAMPLES, need, need_attach
from harness.host import build


@pytest.fixture
def include(job):
    return "-I" + job.ckpt("header", "--directory").out.strip()


@pytest.fixture(params=["c", "py"])
def lives(request, job):
    if request.param == "c":
        return job.program("inside/lives.c", request.getfixturevalue("include"))
    return job.program("inside/lives.py")


def said(process, count):
    process.until(lambda: len(process.out.split()) >= count, f"{count} results")
    return process.out.split()


@pytest.mark.usefixtures("each_host")
@pytest.mark.parametrize("urgent", ["unused", "handler", "blocked"])
def test_a_program_tells_its_lives_apart(job, lives, urgent):
    process = job.run(*lives, urgent, "now", "wait", "exit", "now")
    assert said(process, 2) == ["CONTINUED", "waiting"]
    job.crash(process)
    job.write("go")
    assert job.restart().finish(85).out.split() == ["RESUMED", "waiting"]
    assert job.restart().finish().out.split() == ["RESUMED", "CONTINUED"]


@pytest.mark.parametrize("urgent", [[], ["handler"], ["blocked"], ["handler", "blocked"]], ids="+".join)
def test_outside_ckpt_the_calls_do_no_harm(job, lives, urgent):
    assert job.call(*lives, *urgent, "hold", "release", "now", "exit").out.split() == ["ABSENT", "ABSENT"]


def test_a_failure_is_returned_and_the_program_goes_on(job, lives):
    process = job.run(*lives, "exit", "hold", "now", "release", "now", env={"CKPT_FAULT": "sync=ENOSPC@1"}).finish()
    assert process.out.split() == ["FAILED", "FAILED", "CONTINUED"]
    assert "No space left" in process.err and "critical section" in process.err


@pytest.mark.parametrize("asker", ["signal", "thread"])
def test_a_critical_section_holds_a_checkpoint_off(job, lives, asker):
    inner = ["thread"] if asker == "thread" else []
    process = job.run(*lives, "hold", "hold", "release", *inner, "wait", "release", *["join"] * len(inner), "exit")
    said(process, 1)
    if asker == "signal":
        process.send_signal(signal.SIGUSR2)
    assert "critical section" in job.ckpt("doctor", process.pid).out
    assert process.out.split() == ["waiting"] and not job.image.exists()
    job.write("go")
    assert process.finish(85).err.count(COMPLETE) == 2
    assert job.restart().finish().out.split() == ["RESUMED"]


def test_python_can_name_another_image(job):
    assert job.run(*job.program("inside/lives.py"), "elsewhere").finish().out == "CONTINUED\n"
    assert not job.image.exists()
    assert job.restart(image="other.ckpt").finish().out == "RESUMED\n"


@pytest.mark.parametrize("compiler", ["x86_64-linux-gnu-gcc", "aarch64-linux-gnu-gcc"])
def test_the_header_is_strict_c99(job, compiler):
    job.write("ckpt.h", job.ckpt("header").out)
    source = job.write("a.c", '#include "ckpt.h"\n#include "ckpt.h"\nint main(void) { return ckpt_checkpoint(); }\n')
    strict = ["-std=c99", "-pedantic", "-O2", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror"]
    build(need(compiler), *strict, source, "-o", job / "a")


def test_the_header_serves_cxx(job, include):
    strict = ["-std=c++11", "-pedantic", "-O2", "-Wall", "-Wextra", "-Werror", "-pthread"]
    build(need("g++"), *strict, include, "-x", "c++", PROGRAMS / "inside/lives.c", "-o", job / "lives")
    job.run("./lives", "exit").finish(85)
    assert job.restart().finish().out == "RESUMED\n"


@pytest.mark.usefixtures("each_host")
@pytest.mark.parametrize("pid", ["$$", "$PPID"])
def test_a_script_checkpoints_its_own_job(job, pid):
    script = f"""
        ckpt checkpoint {pid} --image absent/a.ckpt; echo failed $?
        ckpt checkpoint {pid} --exit; echo first $?
        ckpt checkpoint {pid} --json --image other.ckpt; echo second $?
        ckpt checkpoint {pid} --exit; echo third $?
    """
    assert job.run("bash", "-c", script).finish(85).out == "failed 125\n"
    assert job.restart().finish(85).out == 'first 0\n{"resumed": false}\nsecond 0\n'
    assert job.restart().finish().out == "third 0\n"
    assert job.restart(image="other.ckpt").finish(85).out == '{"resumed": true}\nsecond 0\n'


def test_a_script_checkpoints_another_job_from_outside_it(job):
    other = job.start("holder.py")
    script = job.spawn(job.command, "run", job.command, "checkpoint", "--json", other.pid).finish()
    assert json.loads(script.out)["image"] == str(job.image) and COMPLETE in other.err


def test_the_warm_start_sample_serves_many_requests(job, tools):
    command = [tools.python, shutil.copy(SAMPLES / "warm_start.py", job.dir)]
    assert job.call(*command, stdin=job.write("in", "1 2")).out == "cold start: the mean is 1.5\n"
    job.run(*command).finish(85)
    for numbers, mean in ((b"1 2 3", 2.0), (b"10", 10.0)):
        process = job.restart(stdin=PIPE)
        process.communicate(numbers)
        assert process.finish().out == f"warm start: the mean is {mean}\n"


@pytest.mark.parametrize("how", ["supervised", "attached"])
def test_python_drives_jobs_from_outside(job, how):
    if how == "attached":
        need_attach()
    job.call(*job.program("inside/driver.py"), how)


def test_importing_the_package_loads_nothing_else(job, tools):
    code = """if True:
        import sys
        before = set(sys.modules)
        import ckpt
        assert set(sys.modules) - before == {"ckpt"}
        assert all(callable(getattr(ckpt, name)) for name in ckpt.__all__) and not hasattr(ckpt, "absent")
    """
    job.call(tools.python, "-c", code)
