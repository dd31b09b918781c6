"""Measure ckpt, and print the figures as Markdown.

  compare      pause, time to disk and restart, beside CRIU (which needs root and Debian)
  overhead     what supervision costs between checkpoints
  incremental  a checkpoint with 1 % of the pages changed
  scale        12 GiB, 50,000 mappings and 10,000 descriptors, and ckpt's own memory
  snapshot     an idle job's memory while its snapshot is read

For example: python -m benchmarks compare -w small random -t ckpt -n 3 --options='-v --compress none'
"""

import argparse
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.harness import Tools
from tests.harness.host import public_directory

from .checkpointers import TOOLS, Criu
from .measure import BUSY, SCALES, WORKLOADS, Bench
from .report import TABLES, markdown


def parse():
    parser = argparse.ArgumentParser("benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="by default, all")
    parser.add_argument("-w", "--workloads", nargs="+", choices=[*WORKLOADS, *BUSY, *SCALES])
    parser.add_argument("-t", "--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("-n", "--repeats", type=int, default=5)
    parser.add_argument("--ckpt", type=Path, help="the command; by default the checkout's, installed from a wheel")
    parser.add_argument("--options", type=shlex.split, default=[], help="more options for `ckpt run`")
    parser.add_argument("--dir", type=Path, default="/var/tmp", help="where images go (%(default)s)")
    parser.add_argument("--json", type=Path, default="build/bench.json", help="where results go (%(default)s)")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(TABLES):
        parser.error(f"no such section: {', '.join(unknown)}")
    options.sections = options.sections or list(TABLES)
    if "criu" in options.tools and (os.geteuid() != 0 or not shutil.which("patchelf")):
        print("leaving out CRIU, which needs root and the packages in .ci/packages", file=sys.stderr)
        options.tools.remove("criu")
    return options


def describe_machine(options):
    lscpu = subprocess.check_output(["lscpu"], text=True, env={**os.environ, "LC_ALL": "C"}).splitlines()
    models = [line.partition(":")[2].strip() for line in lscpu if line.startswith("Model name")]
    file_system = subprocess.check_output(["findmnt", "-no", "FSTYPE", "-T", options.dir], text=True).split()[-1]
    parts = [*models[:1], f"{os.cpu_count()} cores", f"{psutil.virtual_memory().total / 2**30:.0f} GiB"]
    parts += [f"Linux {platform.release()}", file_system]
    if "criu" in options.tools and "compare" in options.sections:
        parts.append("CRIU " + subprocess.check_output([Criu.command(), "--version"], text=True).split()[1])
    return ", ".join(parts)


def main():
    options = parse()
    os.umask(0o022)
    options.json.parent.mkdir(parents=True, exist_ok=True)
    results = {"machine": describe_machine(options), "repeats": options.repeats}
    tools = Tools(public_directory("ckpt-bench-"))
    if options.ckpt:
        tools.ckpt = options.ckpt.absolute()
    bench = Bench(tools, options)
    try:
        for section in options.sections:
            for _ in range(options.repeats):
                for case, variant, figures in getattr(bench, section)():
                    shown = (f"{name}={value:.4g}" for name, value in figures.items())
                    print(section, case, variant, *shown, file=sys.stderr)
                    series = results.setdefault(section, {}).setdefault(case, {}).setdefault(variant, {})
                    for name, value in figures.items():
                        series.setdefault(name, []).append(value)
                    options.json.write_text(json.dumps(results, indent=1) + "\n")
    finally:
        shutil.rmtree(tools.dir)
    print(markdown(results))


main()
