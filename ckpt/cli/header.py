"""ckpt header"""

import argparse
import os
from pathlib import Path

EXAMPLES = """\
ckpt.h lets a C or C++ program checkpoint itself. There is nothing to link.

examples:
  ckpt header > ckpt.h
  cc -I"$(ckpt header --directory)" solver.c -o solver"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--directory", action="store_true", help="print the directory that holds it instead")


def execute(arguments: argparse.Namespace) -> int:
    home = Path(os.path.abspath(__file__)).parents[1]
    print(home if arguments.directory else (home / "ckpt.h").read_text().rstrip("\n"))
    return 0
