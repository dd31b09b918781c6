"""The conditions that the other tests rely on are real."""

import os

from harness import children, status_field, wait_until


def test_commands_run_as_an_ordinary_user(job):
    assert int(job.call("id", "-u").out) != 0


def test_a_confined_host_has_no_namespaces(job):
    job.confined = True
    assert "not permitted" in job.call("unshare", "--user", "true", status=1).err


def test_a_daemon_does_not_outlive_its_test(job):
    daemon = int(job.call("sh", "-c", "setsid sleep 1000 & echo $!").out)
    wait_until(lambda: daemon in children(os.getpid()))
    job.kill_all()
    assert status_field(daemon, "State") is None
