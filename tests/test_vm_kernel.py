"""Images that move between this machine and Linux 6.1 under QEMU, and between CPUs."""

import shutil

import pytest
from harness import PROGRAMS
from systems.debian import NATIVE
from systems.guests import FLAGS, boot, check, install, refusal, workplace

# QEMU emulates no CPU with all that a recent x86-64 has, so the job keeps to a baseline.
BASELINE = ["--cpu", "x86-64-v3"] if NATIVE == "x86_64" else []


def test_a_job_goes_from_this_kernel_to_an_older_one(job, tools):
    process = job.run(install(tools, "clocks.c", job.dir), options=BASELINE)
    process.until((job / "ready").exists, "hold()")
    job.checkpoint(process)
    job.crash(process)
    with boot(shared=job.base) as guest:
        # The second generation has to carry the redirected vDSO along.
        assert check(guest, "uname -r; resume; checkpoint; crash; resume; finish", job.dir).startswith("6.1.")


def test_a_job_goes_from_an_older_kernel_to_this_one(job, tools):
    # The poor CPU has nothing that this one lacks. On x86-64 it has no XSAVE either.
    with boot(cpu="poor", shared=job.base) as guest:
        check(guest, f"start {install(tools, 'clocks.c', job.dir)}; checkpoint; crash", job.dir)
    job.complete(job.ping(job.ready(job.restart())))


@pytest.mark.parametrize(("arch", "feature"), [("x86_64", "avx2"), ("aarch64", "sve")])
def test_a_cpu_that_lacks_a_feature_refuses_it_by_name(job, tools, arch, feature):
    program = install(tools, {"x86_64": "process/registers.c", "aarch64": "sve.c"}[arch], job.dir, arch, FLAGS[arch])
    with boot(arch, "rich", job.base) as guest:
        check(guest, f"start {program}; checkpoint; crash", job.dir)
    ping = job.write("ping")
    with boot(arch, "poor", job.base) as guest:
        assert feature in refusal(guest, "ckpt restart job.ckpt", job.dir).lower()
    assert ping.exists(), "the program ran"


def test_lazy_binding_has_room_for_the_registers_of_a_richer_cpu(job, tools):
    program = install(tools, "lazy_binding.c", job.dir, "x86_64", ["-Wl,-z,lazy"])
    with boot("x86_64", "Haswell", job.base) as guest:
        check(guest, f"start {program}; checkpoint; crash", job.dir)
    with boot("x86_64", "Haswell,+mpx", job.base) as guest:  # all that QEMU has beyond AVX in the XSAVE area
        check(guest, "resume; finish", job.dir)


def test_aarch64_jobs_move_between_cpus_with_and_without_sve_and_pointer_authentication(job, tools):
    down, up = job.dir, job.own(shutil.copytree(job.dir, job.base / "up"))
    flags = ["-mbranch-protection=pac-ret"]
    programs = {place: install(tools, "chosen_instructions.c", place, "aarch64", flags) for place in (down, up)}
    with boot("aarch64", "rich", job.base) as rich, boot("aarch64", "poor", job.base) as poor:
        check(rich, f"start --cpu armv8-a {programs[down]}; checkpoint; crash", down)
        check(poor, f"start {programs[up]}; checkpoint; crash", up)
        check(poor, "resume; finish", down)
        check(rich, "resume; finish", up)


def test_event_descriptors_come_through_where_the_kernel_shows_less(job, tools):
    """Linux 6.1 hides an eventfd's semaphore mode, and keeps an io_uring's memory from other processes."""
    for name in ("events/eventfd.py", "check.py"):
        shutil.copy(PROGRAMS / name, job.dir)
    with boot(shared=job.base) as guest:
        for program in (f"python3 -B {job / 'eventfd.py'}", install(tools, "events/ring.c", job.dir)):
            check(guest, f"round_trip {program}", workplace(guest))
