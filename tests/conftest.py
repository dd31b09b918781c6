"""Fixtures. The environment steers them:

CKPT_TEST_COMMAND   the `ckpt` to test; by default a wheel is built from the checkout and installed
CKPT_TEST_NO_SKIP   1 makes a missing external program a failure
CKPT_TEST_PATIENCE  seconds after which a wait counts as a hang
"""

import os
import shutil

import pytest

pytest.register_assert_rewrite("harness")

from harness import Job, Tools  # noqa: E402
from harness.host import public_directory  # noqa: E402

SHARED = "CKPT_TEST_SHARED_DIRECTORY"


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers start later, and inherit the variable
        os.umask(0o022)
        directory = public_directory("ckpt-tests-")
        os.environ[SHARED] = str(directory)
        config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))


@pytest.fixture(scope="session")
def tools():
    return Tools(os.environ[SHARED])


@pytest.fixture
def job(tools):
    with Job(tools) as made:
        yield made


@pytest.fixture(params=["open", "confined"])
def each_host(request, job):
    """Runs a test twice: on this host as it is, and without namespaces."""
    job.confined = request.param == "confined"
