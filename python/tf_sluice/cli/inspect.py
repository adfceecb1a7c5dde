"""Print a model's conds and loops as a tree, with its likely inputs and outputs."""

import argparse

from tf_sluice.cli import arguments
from tf_sluice.legacy import model_files, survey


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=arguments.MODEL_HELP)


def run(args: argparse.Namespace) -> int:
    print(survey.describe(model_files.read(args.model)))
    return 0
