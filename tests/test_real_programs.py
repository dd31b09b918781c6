"""Real programs, killed well after their checkpoint, give the result of an uninterrupted run.

Each makes the file "ready" and stays at work until there is "go"; later it makes "overran" and waits for "end".
"""

import ctypes
import os
import random
import shutil
import signal
from subprocess import DEVNULL

import pytest
from harness import COMPLETE, PROGRAMS, need, need_root, unavailable
from harness.host import build

CLONE_NEWNET = 0x40000000
SINGLE = ["numpy_threads.py", "hashes.pl", "Streams.java", "static.c", "event_loop.js", "asyncio_echo.py"]


def compare(job, *argv, prepare=lambda: None, options=(), results=("out",)):
    """Runs the command twice in a fresh directory, with its stdout in `out`, and restarts it with no options."""

    def outcome():
        return {name: (job / name).read_bytes() for name in results}

    prepare()
    job.write("go")
    job.write("end")
    job.call(*argv, stdout="out")
    expected = outcome()
    assert all(expected.values())
    shutil.rmtree(job.dir)
    job.dir.mkdir()
    job.dir.chmod(0o777)

    prepare()
    process = job.run(*argv, options=options, stdout="out")
    process.until((job / "ready").exists, "ready")
    (job / "ready").unlink()
    job.checkpoint(process)
    job.write("go")
    process.until((job / "overran").exists, "overran")
    job.crash(process)
    job.write("end")
    job.restart(stdout=DEVNULL).finish()
    assert outcome() == expected
    assert not (job / "ready").exists(), "the job started afresh"


def compare_script(job, script, **options):
    gate = " ".join(job.program("real/gate.sh"))
    compare(job, need("bash"), "-ec", f'set -o pipefail; export GATE="{gate}"; {script}', **options)


def text(lines, seed=0):
    generator = random.Random(seed)
    return "".join(f"{generator.getrandbits(40)} {generator.getrandbits(8)}\n" for _ in range(lines))


def feed(job, consumer, parts, **options):
    """Pipes three parts into a command, with the checkpoint after the first and the crash after the second."""

    def prepare():
        for number, part in enumerate(parts):
            job.write(f"part{number}", part)

    script = f"(cat part0; $GATE ready go; cat part1; $GATE overran end; cat part2) | {consumer}"
    compare_script(job, script, prepare=prepare, **options)


@pytest.mark.parametrize("program", SINGLE)
def test_runtime(job, program):
    compare(job, *job.program(f"real/{program}"))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(job, each_host, method):
    compare(job, *job.program("real/worker_pool.py"), method)


def test_go(job, each_host):
    def make(place):
        source = shutil.copy(PROGRAMS / "real/goroutines.go", place)
        environment = {**os.environ, "GOCACHE": str(place / "cache"), "GOPROXY": "off"}
        build(need("go"), "build", source, cwd=place, env=environment)

    compare(job, job.tools.once("go", make) / "goroutines")


def test_redis(job):
    need("redis-server")
    compare(job, *job.program("real/redis_client.py"))


@pytest.fixture
def loopback_only():
    """Puts the commands that this test starts in a network namespace with nothing but loopback."""
    need_root()
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as home:
        if libc.unshare(CLONE_NEWNET):
            unavailable("cannot make a network namespace")
        try:
            build(need("ip"), "link", "set", "lo", "up")
            yield
        finally:
            assert libc.setns(home.fileno(), CLONE_NEWNET) == 0


def test_mpi(loopback_only, job):  # the launcher listens on every interface that it has
    program = job.program("real/two_ranks.c", compiler="mpicc.mpich")
    compare(job, need("mpiexec.mpich"), "-launcher", "fork", "-hosts", "127.0.0.1", "-n", 2, *program)


def test_bash_pipeline(job, each_host):
    pipeline = "tr 0-4 a-e | gzip -1 | gunzip | tee copy | awk '{ print NR, sum += $2 }'"
    feed(job, pipeline, [text(30000, seed) for seed in range(3)], results=("out", "copy"))


def test_xz_in_a_pipeline(job):
    feed(job, f"{need('xz')} -T2 --block-size=200K", [text(50000, seed) for seed in range(3)])


def test_xz_on_a_file(job):
    def has_grown_past(size):
        return process.until(lambda: output.exists() and output.stat().st_size > size and output.stat().st_size)

    job.write("input", text(500000))
    command, output = [need("xz"), "-k", "-T2", "-9e", "--block-size=200K", "input"], job / "input.xz"
    job.call(*command)
    expected = output.read_bytes()
    output.unlink()
    process = job.run(*command, options=["--no-code"])
    has_grown_past(0)
    process.send_signal(signal.SIGUSR2)
    process.says(COMPLETE)
    has_grown_past(output.stat().st_size)
    job.crash(process)
    assert output.stat().st_size < len(expected)
    job.restart().finish()
    assert output.read_bytes() == expected


@pytest.mark.parametrize("sort", ["sort -T scratch", "TMPDIR=$PWD/scratch sort"])
def test_sort_with_temporary_files(job, sort):
    # The crash comes after sort has merged and deleted the files that it had closed at the checkpoint.
    def prepare():
        job.call("mkdir", "scratch")
        job.write("input", text(60000))

    script = f"(cat input; $GATE ready go; rev input) | {sort} -S 300K; $GATE overran end; ls scratch"
    compare_script(job, script, prepare=prepare)


@pytest.mark.parametrize(
    ("journal", "at_checkpoint"),
    [("delete", "BEGIN;"), ("delete", ""), ("wal", "")],
    ids=["in-a-transaction", "journal-made-later", "wal"],
)
def test_sqlite(job, journal, at_checkpoint):
    fill = "INSERT INTO t SELECT value, printf('%.200c', 'x') FROM generate_series(1, 3000);"
    change = "UPDATE t SET n = n * 3 % 1009 + 1;"
    parts = [
        f"PRAGMA journal_mode={journal}; PRAGMA cache_size=5; CREATE TABLE t(n, s); {fill} {at_checkpoint} {change}",
        f"{'COMMIT;' if at_checkpoint else ''} {fill} {change} SELECT sum(n) FROM t; BEGIN; {change}",
        f"COMMIT; {change} SELECT count(*), sum(n) FROM t; PRAGMA integrity_check;",
    ]
    padding = "\n" * 200000  # more than a pipe holds, so that a part has been carried out when it has been written
    feed(job, f"{need('sqlite3')} -bail db", [part + padding for part in parts], results=("out", "db"))


MAKEFILE = """
all: $(foreach n,1 2 3 4 5 6 7 8 9,scratch/$n)
\t@$(GATE) overran end; cat $^ | cksum
scratch/%:
\t@(seq $*000; case $* in 2) $(GATE) ready go;; 3) $(GATE) idle go;; $(LATE)) $(GATE) overran end;; esac; seq $*) >$@
"""


@pytest.mark.parametrize("tracked", [False, True], ids=["between-targets", "in-a-later-target"])
def test_make(job, tracked):
    # make takes a half-written target for done, so one that was begun after the checkpoint has to be tracked.
    def prepare():
        job.call("mkdir", "scratch")
        job.write("Makefile", MAKEFILE)

    options = ["--track", "scratch"] if tracked else []
    compare_script(job, f"exec {need('make')} -j2 LATE={8 if tracked else 0}", prepare=prepare, options=options)
