"""ckpt core"""

import argparse
import os

from ckpt import log
from ckpt.cli import flags
from ckpt.cli.output import command_line
from ckpt.errors import show

EXAMPLES = """\
examples:
  ckpt core solver.ckpt -o solver.core
  gdb -batch -ex 'thread apply all bt' ./solver solver.core
  ckpt core solver.ckpt -o worker.core --pid 4127"""


def configure(parser: argparse.ArgumentParser) -> None:
    path = flags.typed(flags.path)
    parser.add_argument("path", type=path, metavar="IMAGE", help="the image to read")
    parser.add_argument("-o", "--output", type=path, metavar="FILE", required=True, help="the core to write")
    parser.add_argument("--pid", type=flags.typed(flags.count), metavar="N", help="another process, from `ckpt info`")


def execute(arguments: argparse.Namespace) -> int:
    from ckpt.diagnostics.core import write_core

    executable = write_core(arguments.path, arguments.output, arguments.pid, flags.progress("writing"))
    debugger = command_line(["gdb", os.fsdecode(executable), arguments.output], 10_000)
    log.say(f"wrote {show(arguments.output)}; open it with: {debugger}")
    return 0
