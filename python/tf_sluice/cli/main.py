"""Parses the command line, runs a subcommand, and turns its failures into one line each.

A subcommand is a module with a docstring, `add_arguments(parser)` and `run(args) -> exit status`.
"""

import argparse
import signal
import sys
from collections.abc import Sequence

import tensorflow as tf
from absl import app
from absl.flags import argparse_flags
from google.protobuf import message

from tf_sluice.cli import export, functionalize, inspect, verify
from tf_sluice.legacy.comparison import cause_of

COMMANDS = {"functionalize": functionalize, "verify": verify, "inspect": inspect, "export": export}

FAILURE = 2
"""The exit status for bad input. Status 1 means that `verify` found a mismatch."""

_LONGEST_MESSAGE = 1000


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse_flags.ArgumentParser(
        prog="sluice",
        description="Converts, checks and shows the control flow of TensorFlow models.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, inherited_absl_flags=None
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser.parse_args(argv[1:])


def main(args: argparse.Namespace) -> int:
    try:
        return args.run(args)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else cause_of(error)
    except (ValueError, ImportError, MemoryError, message.Error, tf.errors.OpError) as error:
        cause = cause_of(error) or type(error).__name__
    printable = "".join(c if c.isprintable() else "?" for c in cause[:_LONGEST_MESSAGE])
    print(f"sluice: {printable}", file=sys.stderr)
    return FAILURE


def run() -> None:
    # Unwinding removes a half-written draft.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    app.run(main, flags_parser=parse)
