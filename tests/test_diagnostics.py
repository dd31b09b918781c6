"""info, core, doctor, ps and restart --dry-run."""

import json
import os
import re
import signal
import time

import pytest
from harness import USER, Pause, need, need_attach, need_namespaces, need_root, status_field, unavailable

from ckpt.arch import NATIVE
from ckpt.linux import corefile


def info(job, image=None):
    return json.loads(job.ckpt("info", "--json", image or job.image).out)


def test_info_describes_the_job(job):
    job.write("input", "abcdef")
    job.write("odd\n\033[2Jname", "12345")
    began = time.time()
    process = job.start("holder.py", "r:input", "a:odd\n\033[2Jname")
    program = process.find("python")
    job.checkpoint(process)
    found = info(job)
    [first] = found["processes"]
    assert (found["size"], found["checkpoint"], found["directory"]) == (job.image.stat().st_size, 1, str(job.dir))
    assert began < found["created"] < time.time() and found["host"]["machine"] == os.uname().machine
    assert (first["pid"], first["parent"], found["command"][-2]) == (program, process.pid, "r:input")
    assert [(each["access"], each["kind"]) for each in first["descriptors"][3:]] == [("r", "file"), ("wa", "file")]
    assert {(each["role"], each["size"]) for each in found["files"] if str(job.dir) in each["path"]} == {
        *(("input", 6), ("output", 5))
    }
    assert all(each["stored"] <= each["saved"] <= each["virtual"] for each in first["segments"])
    assert 0.9 * found["size"] < sum(found["stored"].values()) <= found["size"]
    text = job.ckpt("info", job.image).out
    assert f"{job.dir}/input (input) at 2" in text and r"odd\n\x1b[2Jname" in text and "\033" not in text
    assert len(re.findall(r"\w{12}-\w{12}", job.ckpt("info", "--all", job.image).out)) == len(first["segments"])


def test_info_names_a_missing_layer(job):
    process = job.start("holder.py", options=["--incremental"])
    job.checkpoint(process)
    job.checkpoint(process)
    [layer] = job.dir.glob("*.layer-*")
    assert info(job)["layers"] == [{"name": layer.name, "present": True, "size": layer.stat().st_size}]
    layer.unlink()
    assert info(job)["layers"] == [{"name": layer.name, "present": False, "size": None}]
    assert f"{layer.name}, missing" in job.ckpt("info", job.image).out
    assert "is missing" in job.ckpt("core", job.image, "-o", "core", status=125).err


@pytest.mark.parametrize("command", [["info"], ["info", "--json"], ["core", "-o", "core"]], ids=" ".join)
def test_what_is_no_image_is_refused(job, command):
    for name in (job.write("text", "words"), "absent", "."):
        process = job.ckpt(*command, name, status=125)
        assert not process.out and "image" in process.err and "internal" not in process.err


def gdb(job, *commands):
    options = (word for command in commands for word in ("-ex", command))
    process = job.call(need("gdb"), "-nx", "-batch", *options, *job.program("inside/debuggee.c"), "core")
    assert "core file" not in process.err and "Cannot access" not in process.out + process.err
    return process.out


@pytest.mark.parametrize("options", [[], ["--no-code", "--file-limit", "0"], ["--incremental"]], ids=" ".join)
def test_gdb_reads_every_thread_and_every_kind_of_memory(job, options):
    process = job.start("inside/debuggee.c", options=options)
    job.checkpoint(process)
    job.checkpoint(process)
    job.crash(process)
    job.write("core", "an older one")
    job.ckpt("core", job.image, "-o", "core")
    status = (job / "core").stat()
    assert status.st_mode & 0o777 == 0o600 and status.st_blocks * 512 < 16 << 20 and status.st_size < 1 << 30
    stacks = re.split(r"\nThread \d+ ", gdb(job, "thread apply all bt"))[1:]
    assert sorted(re.findall(r"\b(main|\w+_worker) \(", stack) for stack in stacks) == [
        *(["first_worker"], ["main"], ["second_worker"])
    ]
    places = [
        "heap",
        "shared",
        "segment",
        "mapped",
        f"mapped + {os.sysconf('SC_PAGE_SIZE')}",
        "sparse",
        "sparse - 99999999",
    ]
    printed = re.findall(r'^\$\d+ = .*"(.*)"', gdb(job, *(f"print {each}" for each in places)), re.MULTILINE)
    assert printed == ["parent's heap", "shared memory", "System V", "private copy", "from the file", "far out", ""]
    rest = gdb(job, "thread apply all print local", "info auxv", "info proc mappings", "info functions clock_getres")
    assert "= 111" in rest and "AT_SYSINFO_EHDR" in rest and str(job / "mapped") in rest
    assert re.search("__(vdso|kernel)_clock_getres", rest)


def test_core_takes_any_process_and_spares_images(job):
    job.save("inside/debuggee.c")
    child = info(job)["processes"][1]["pid"]
    job.ckpt("core", job.image, "-o", "core", "--pid", child)
    assert re.search(r"(?s)in_child \(.*child's heap", gdb(job, "bt", "print heap"))
    assert str(child) in job.ckpt("core", job.image, "-o", "core", "--pid", 1, status=125).err
    for output, cause in ((job.image, "is a ckpt image"), (".", "not a regular file"), ("absent/core", "No such")):
        assert cause in job.ckpt("core", job.image, "-o", output, status=125).err
    job.ckpt("verify", job.image)
    assert not job.temporaries()


def verdicts(process):
    return {name: word for word, name in re.findall(r"^  (ok|missing|FAILED) +(.+?)  ", process.out, re.MULTILINE)}


def test_doctor_tells_a_confined_host_from_an_open_one(job):
    need_namespaces()
    before = verdicts(job.ckpt("doctor"))
    job.confined = True
    process = job.ckpt("doctor")
    after = verdicts(process)
    assert before["namespaces"] == before["round trip"] == after["round trip"] == after["seccomp"] == "ok"
    assert {after[name] for name in ("namespaces", "time namespace", "kcmp", "pidfd_getfd", "userfaultfd")} == {
        "missing"
    }
    assert "translates pids" in process.out and "with the limits above" in process.out
    assert not list(job.dir.iterdir())


@pytest.mark.parametrize("fault", ["sync=EIO", "restart-memory=EIO"])
def test_doctor_fails_when_the_round_trip_does(job, fault):
    process = job.ckpt("doctor", env={"CKPT_FAULT": fault}, status=125)
    assert verdicts(process)["round trip"] == "FAILED" and "Input/output error" in process.out


@pytest.fixture(params=["supervised", "attached"])
def start(request, job):
    if request.param == "supervised":
        return job.start
    need_attach()
    return lambda name: job.ready(job.spawn(*job.program(name)))


def test_doctor_names_every_obstacle(job, start):
    if job.call(*job.program("unsupported.c"), "probe", status=None).returncode:
        unavailable("no userfaultfd")
    process = start("unsupported.c")
    report = job.ckpt("doctor", process.pid, status=125).out
    assert "cannot be checkpointed" in report and "\033" not in report
    assert sorted(re.findall(r"obstacle.*descriptor (\d+).*userfaultfd", report)) == ["17", "23"]
    job.complete(process)


@pytest.mark.parametrize("name", ["process/blocked_calls.c", "process/threads.c", "tree/pipes.py"])
def test_doctor_leaves_the_process_undisturbed(job, start, name):
    process = start(name)
    assert "can be checkpointed" in job.ckpt("doctor", process.pid).out
    assert not list(job.dir.glob("*.ckpt")) and not job.temporaries()
    job.complete(process)


def test_doctor_estimates_the_size_after_a_restart_too(job):
    job.save("holder.py", options=["--compress", "none"])
    process = job.ping(job.restart())
    estimate = float(re.search(r"about ([\d.]+) MiB", job.ckpt("doctor", process.pid).out)[1]) * 2**20
    assert estimate == pytest.approx(job.image.stat().st_size, rel=0.2)
    job.complete(process)


def test_doctor_refuses_what_it_cannot_look_at(job):
    ended = job.call("true")
    assert "no process" in job.ckpt("doctor", ended.pid, status=125).err
    assert "from outside" in job.run("sh", "-c", "ckpt doctor $$; exit $?").finish(125).err


def listed(job, process, **options):
    return [each for each in json.loads(job.ckpt("ps", "--json", **options).out) if each["pid"] == process.pid]


def test_ps_follows_a_job_through_a_restart(job):
    process = job.start("holder.py")
    [row] = listed(job, process)
    assert (row["state"], row["image"], row["last_checkpoint"]) == ("running", str(job.image), None)
    assert row["program"] == process.find("python")
    job.checkpoint(process)
    assert re.search(rf"{process.pid} +running .* ago .* ago +{job.image} .*holder", job.ckpt("ps").out)
    job.crash(process)
    assert not listed(job, process)
    again = job.ping(job.restart())
    rows = [each for each in json.loads(job.ckpt("ps", "--json").out) if str(job.image) in str(each)]
    assert [(each["pid"], each["job"], each["last_checkpoint"]) for each in rows] == [
        (again.pid, row["job"], info(job)["created"])
    ]


def test_ps_does_not_wait_for_a_suspended_or_busy_supervisor(job):
    pause = Pause(job, "frozen")
    process = job.start("holder.py", env=pause.env)
    process.send_signal(signal.SIGSTOP)
    process.until(lambda: status_field(process.pid, "State") == "T")
    assert listed(job, process)[0]["state"] == "suspended"
    process.send_signal(signal.SIGCONT)
    process.send_signal(signal.SIGUSR2)
    with pause.reached(process):
        assert listed(job, process)[0]["state"] == "busy"
    job.complete(process)


def test_ps_shows_a_user_only_their_own(job):
    need_root()
    process = job.start("holder.py")
    assert listed(job, process, root=True)
    assert not listed(job, process, **{**USER, "user": USER["user"] - 1})


@pytest.mark.usefixtures("each_host")
def test_a_dry_run_lists_the_rollback_and_changes_nothing(job):
    def state():
        return {each: (each.stat().st_mtime_ns, each.is_file() and each.read_bytes()) for each in job.dir.rglob("*")}

    for name in ("input", "grown", "rewritten", "removed"):
        job.write(name, "before")
    job.overrun(job.start("holder.py", "r:input", "a:grown", "m:rewritten", "w:removed"))
    (job / "removed").unlink()
    before = state()
    process = job.ckpt("restart", "--dry-run", job.image)
    named = {name for name in ("input", "grown", "rewritten", "removed") if f"{job / name} (6 bytes)" in process.out}
    assert named == {"grown", "rewritten", "removed"} and "can be restarted here" in process.out
    assert state() == before and not job.orphans()
    job.write("input", "BEFORE")
    before = state()
    job.refused("input", options=["--dry-run"])
    assert state() == before


def test_a_core_may_have_more_segments_than_its_header_can_count(job):
    segments = [corefile.Segment(number << 16, 0, 4096, 0) for number in range(70000)]
    core = job.write("core", corefile.lay_out(NATIVE.elf_machine, b"", segments, 4096)[0])
    assert job.call(need("readelf"), "-lW", core).out.count(" LOAD ") == len(segments)
