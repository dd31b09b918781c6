"""Images that move between this machine and Linux 6.1 under QEMU, and between CPUs."""

import pytest
from systems.debian import NATIVE
from systems.guests import FLAGS, boot, check, install, refusal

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
