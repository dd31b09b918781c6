"""A limit on the job's memory, which needs a kernel whose cgroups are ours."""

import pytest
from systems.guests import boot, check, install, workplace


@pytest.fixture(scope="module")
def guest():
    with boot() as booted:
        yield booted


@pytest.mark.parametrize(("limit", "processes"), [("max", 2), ("250M", 1)], ids=["snapshot", "stopped"])
def test_no_snapshot_is_taken_that_the_cgroup_could_not_hold(guest, tools, limit, processes):
    directory, group = workplace(guest), f"/sys/fs/cgroup/limit-{limit}"
    set_up = f"""
        mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup
        echo +memory >/sys/fs/cgroup/cgroup.subtree_control
        mkdir {group}; echo {limit} >{group}/memory.max; chmod a+w /sys/fs/cgroup/cgroup.procs {group}/cgroup.procs
    """
    check(guest, set_up, directory, root=True)
    script = f"""
        echo $BASHPID >{group}/cgroup.procs; mkfifo /tmp/gate-{limit}
        CKPT_FAULT=write=wait:/tmp/gate-{limit}@20 start {install(tools, "heap.c", directory)} 96
        kill -USR2 $job
        wc -w 3>/tmp/gate-{limit} </proc/$job/task/$job/children >children
        await said 'checkpoint complete'; crash; resume; finish
    """
    check(guest, script, directory)
    assert int((directory / "children").read_text()) == processes
