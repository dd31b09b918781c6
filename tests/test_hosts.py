"""A restart on another sort of host, after an upgrade, in another directory, or with another clock."""

import os
import shutil
import signal

import pytest
from harness import COMPLETE, children, need, need_namespaces, need_root, unavailable

# What may happen to a file of code; `new` is another version of it.
UPGRADES = {"replaced": "mv new {}", "rebuilt-in-place": "cat new >{}", "missing": "rm {}"}


@pytest.mark.parametrize("program", ["process/threads.c", "process/owned_locks.c", "tree/family.py"])
@pytest.mark.parametrize("first", [False, True], ids=["open-first", "confined-first"])
def test_an_image_moves_between_sorts_of_host(job, program, first):
    job.confined = first
    job.save(program)
    for job.confined in (not first, first):
        job.overrun(job.ping(job.restart()))
    job.confined = not first
    job.complete(job.restart())


def test_paths_in_proc_follow_translated_ids_on_request(job):
    job.confined = True
    job.save("proc_paths.py")
    job.overrun(job.ping(job.restart("--proc-paths")))
    job.complete(job.restart("--proc-paths"))


def test_psutil_finds_its_own_process(job, each_host):
    job.round_trip("proc_paths.py", "psutil")


def save_with_library(job, *options):
    """Leaves the image of ./program, which has loaded ./library.so."""
    job.call("cp", *job.program("uses_library.c"), "program")
    job.call("cp", *job.program("library.c", "-DVERSION=1"), "library.so")
    job.overrun(job.ready(job.run("./program", options=options)))


def upgrade(job, name, how):
    job.call("cp", *(job.program("library.c", "-DVERSION=2") if name == "library.so" else [need("false")]), "new")
    job.call("sh", "-c", UPGRADES[how].format(name))
    return (job / name).read_bytes() if (job / name).exists() else None


@pytest.mark.parametrize("how", UPGRADES)
@pytest.mark.parametrize("name", ["library.so", "program"])
def test_the_job_keeps_its_code_and_the_host_its_upgrade(job, each_host, name, how):
    save_with_library(job)
    content = upgrade(job, name, how)
    job.overrun(job.ping(job.restart()))
    job.complete(job.restart())
    assert content == ((job / name).read_bytes() if (job / name).exists() else None)


def test_code_that_was_upgraded_before_the_checkpoint_is_saved_as_mapped(job):
    save_with_library(job)
    process = job.ping(job.restart())
    for name in ("library.so", "program"):
        upgrade(job, name, "replaced")
    job.overrun(process)
    job.complete(job.restart())


def test_identical_code_is_mapped_from_the_hosts_files(job):
    save_with_library(job)
    job.call("sh", "-c", "cp library.so copy; mv copy library.so")
    process = job.ping(job.restart())
    with open(f"/proc/{process.find('program')}/maps") as maps:
        assert f"{job / 'library.so'}\n" in maps.read()
    job.complete(process)


@pytest.mark.parametrize("name", ["library.so", "program"])
def test_without_code_the_image_is_smaller_and_an_upgrade_is_refused(job, name):
    save_with_library(job)
    size = job.image.stat().st_size
    save_with_library(job, "--no-code")
    assert job.image.stat().st_size < size / 2
    job.complete(job.restart())
    upgrade(job, name, "replaced")
    job.refused(job / name)


@pytest.mark.parametrize("old_one", ["removed", "left"])
def test_paths_follow_a_directory_that_moved_with_its_image(job, each_host, old_one):
    job.write("input", "0123456789")
    job.write("output", "before ")
    job.overrun(job.start("holder.py", "r:input", "a:output"))
    old, job.dir = job.dir, job.base / "moved"
    job.call("cp", "-r", old, job.dir, cwd=job.base)
    job.dir.chmod(0o777)
    job.write(old / "output", "not the job's any more")
    if old_one == "removed":
        shutil.rmtree(old)
    job.overrun(job.ping(job.restart(cwd="/")))
    assert job.complete(job.restart(cwd="/")).out == "23456789"
    assert job.read("output") == "before after"
    assert not old.exists() or (old / "output").read_text() == "not the job's any more"


def test_map_covers_other_paths(job):
    job.call("sh", "-ec", "mkdir ../data ../data2; seq 10000 >../data/input; : >../data/output; : >../data2/output")
    files = "r:../data/input", "a:../data/output", "a:../data2/output"
    job.save("holder.py", *files, options=["--file-limit", "4K"])
    (job.base / "data").rename(job.base / "renamed")
    job.refused(job.base / "data/input")
    assert job.complete(job.restart("--map", f"{job.base}/data={job.base}/renamed")).out.startswith("2\n3\n")
    assert job.read("../renamed/output") == job.read("../data2/output") == "after"
    assert not (job.base / "data").exists()


@pytest.mark.parametrize("host", ["open", "confined"])
@pytest.mark.parametrize("ahead", ["first", "second"])
def test_the_monotonic_clock_continues(job, ahead, host):
    def ckpt_on(which, *arguments):
        offset = 10**6 if which == ahead else 0
        shift = ["unshare", "--time", f"--monotonic={offset}", f"--boottime={offset}", "--fork"]
        user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        confine = job.program("confine.c") if host == "confined" else []
        return job.spawn(*shift, *user, *confine, job.command, *arguments, root=True)

    need_root()
    need_namespaces()
    if job.call("unshare", "--time", "true", root=True, status=None).returncode:
        unavailable("this kernel has no time namespaces")
    process = job.ready(ckpt_on("first", "run", "--image", job.image, *job.program("steady_clock.c")))
    job.checkpoint(children(process.pid)[0])
    job.kill(process)
    process = job.ping(ckpt_on("second", "restart", job.image))
    if host == "confined" and "clock" in process.err:
        assert "warning" in process.err
        return
    job.checkpoint(children(process.pid)[0])
    job.kill(job.verify(process))
    job.complete(ckpt_on("second", "restart", job.image))


def test_a_job_restarts_without_its_elf_interpreter(job, each_host):
    loader = next(line.split()[0] for line in job.call("ldd", need("true")).out.splitlines() if "/ld-" in line)
    job.call("cp", loader, "loader")
    job.overrun(job.ready(job.run(*job.program("heap.c", f"-Wl,--dynamic-linker={job / 'loader'}"))))
    (job / "loader").unlink()
    job.overrun(job.ping(job.restart()))
    job.complete(job.restart())


def test_translated_ids_do_not_collide_with_new_ones(job):
    def in_a_container(*arguments):
        """Its pids start from 1, so the second life is given those that the first one had."""
        container = ["unshare", "--pid", "--fork", "--mount-proc", "setpriv", "--reuid=65534", "--regid=65534"]
        return job.spawn(*container, "--clear-groups", *job.program("confine.c"), job.command, *arguments, root=True)

    need_root()
    need_namespaces()
    process = job.ready(in_a_container("run", "--image", job.image, *job.program("new_ids.c")))
    os.kill(children(process.pid)[0], signal.SIGUSR2)
    process.says(COMPLETE)
    job.kill(process)
    job.complete(in_a_container("restart", job.image))
