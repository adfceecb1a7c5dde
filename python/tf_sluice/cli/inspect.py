"""Print a model's conds and loops as a tree, with its likely inputs and outputs."""

import argparse
import pathlib

from tf_sluice import atomic
from tf_sluice.cli import arguments
from tf_sluice.legacy import model_files, survey


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=arguments.MODEL_HELP)
    parser.add_argument("--svg", metavar="OUT", type=pathlib.Path, help="also draw the tree here")


def run(args: argparse.Namespace) -> int:
    model = model_files.read(args.model)
    tree = survey.describe(model)
    if args.svg is not None:
        target = args.svg.resolve()
        if target.exists() and not (target.is_file() and target.suffix == ".svg"):
            raise FileExistsError(f"{args.svg} exists, and is not an .svg file")
        if target == model.file.resolve():
            raise ValueError(f"{args.svg} would overwrite the input; choose another name")
        drawing = tree.to_svg()
        with atomic.replacing(target) as draft:
            draft.write_text(drawing, encoding="utf-8")
    print(tree)
    return 0
