"""Write a copy of a model that loads without Sluice."""

import argparse

from tf_sluice import portable
from tf_sluice.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_and_copy(parser)


def run(args: argparse.Namespace) -> int:
    portable.export(args.model, args.out)
    print(f"Wrote {args.out}")
    return 0
