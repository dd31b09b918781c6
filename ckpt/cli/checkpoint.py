"""ckpt checkpoint"""

import argparse

from ckpt import log
from ckpt.cli import flags
from ckpt.supervisor import client

EXAMPLES = """\
PID is a `ckpt run` or `ckpt restart`, a process of its job, or any other process of yours.
The command returns once the image is durable.

examples:
  ckpt checkpoint 4121
  ckpt checkpoint 4121 --image before-phase-2.ckpt
  ckpt checkpoint 4121 --exit"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ckpt checkpoint PID [OPTIONS]"
    parser.add_argument("pid", type=flags.typed(flags.count), metavar="PID", help="the job or process")
    parser.add_argument("--image", type=flags.typed(flags.path), metavar="PATH", help="write this checkpoint here")
    parser.add_argument("--exit", action="store_true", help="end the job once the image is durable")
    flags.add_verbosity(parser)
    flags.add_saving(parser, "what is saved, for a process that ckpt did not start")


def execute(arguments: argparse.Namespace) -> int:
    saved = client.checkpoint(arguments.pid, flags.options_from(arguments), exit=arguments.exit)
    for warning in saved.warnings:
        log.warn(warning)
    log.say(str(saved))
    return 0
