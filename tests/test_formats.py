"""An image written by any release opens in this one. Never regenerate a fixture: add one for each new version."""

import json
import platform
from pathlib import Path

import pytest

from ckpt.image.header import VERSION

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(params=range(1, VERSION + 1))
def image(job, request):
    for path in FIXTURES.glob(f"format-{request.param}.ckpt*"):
        job.write(path.name, path.read_bytes()).chmod(0o600)
    return job / f"format-{request.param}.ckpt"


def test_an_old_image_is_read_whole(job, image):
    job.ckpt("verify", image)
    job.ckpt("flatten", image, "-o", "flat.ckpt")
    for path in (image, "flat.ckpt"):
        described = json.loads(job.ckpt("info", "--json", path).out)
        assert [process["name"] for process in described["processes"]] == ["tiny", "tiny"]


def test_an_old_image_restarts_on_its_own_architecture(job, each_host, image):
    job.write("go")
    if platform.machine() == "x86_64":
        job.restart(image=image).finish(42)
        assert job.read("output") == "before, after\n"
    else:
        job.refused("x86_64", image=image)
