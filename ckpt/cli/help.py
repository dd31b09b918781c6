"""ckpt help"""

import argparse

from ckpt.cli import COMMANDS, main_parser, parser_for
from ckpt.errors import CkptError, show

EXAMPLES = "examples:\n  ckpt help\n  ckpt help restart"

_OTHER_NAMES = {
    **dict.fromkeys(("start", "launch", "exec"), "run"),
    **dict.fromkeys(("dump", "save", "snapshot"), "checkpoint"),
    **dict.fromkeys(("resume", "restore", "continue"), "restart"),
    **dict.fromkeys(("list", "ls", "jobs", "status"), "ps"),
    **dict.fromkeys(("show", "inspect"), "info"),
    "check": "doctor",
    "version": "--version",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("topic", nargs="?", metavar="COMMAND", help="the command to describe")


def execute(arguments: argparse.Namespace) -> int:
    if arguments.topic is not None and arguments.topic not in COMMANDS:
        raise unknown([arguments.topic])
    (parser_for(arguments.topic) if arguments.topic else main_parser()).print_help()
    return 0


def unknown(words: list[str]) -> CkptError:
    """The error for a command line that starts with no command, with a guess at what was meant."""
    import difflib
    import os
    import shutil

    from ckpt.cli.output import command_line

    listing = f"the commands are {', '.join(COMMANDS)}; see `ckpt --help`"
    if not words:
        return CkptError("no command was given", listing)
    word = words[0]
    if word.startswith("-"):
        return CkptError(f"a command must come before the option {show(word)}", listing)
    close = [_OTHER_NAMES[word]] if word in _OTHER_NAMES else difflib.get_close_matches(word.lower(), COMMANDS, 1, 0.65)
    if word.endswith(".ckpt") and os.path.isfile(word):
        guess = command_line(["restart", *words])
    elif word.isdecimal():
        guess = command_line(["checkpoint", *words])
    elif shutil.which(word) and word not in _OTHER_NAMES:
        guess = command_line(["run", *words])
    else:
        guess = close[0] if close else ""
    return CkptError(f"`{show(word)}` is not a command", f"did you mean `ckpt {guess}`?" if guess else listing)
