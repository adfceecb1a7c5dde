"""Run two models on the same inputs and print the largest difference in each output."""

import argparse
import zipfile

import numpy as np

from tf_sluice import outline
from tf_sluice.cli import arguments
from tf_sluice.legacy import comparison, graphs, model_files, survey


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=arguments.MODEL_HELP)
    parser.add_argument("b", metavar="B", help="the model to compare with it")
    arguments.add_outputs(parser, "the tensors to compare (default: the likely outputs of both)")
    parser.add_argument(
        "--input",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=2,3",
        help="the shape in which to draw an input at random (NAME= for a scalar)",
    )
    parser.add_argument("--feed", metavar="FILE.npz", help="values of inputs, by name")
    parser.add_argument("--rtol", type=float, default=1e-4, help="relative tolerance for floats")
    parser.add_argument("--atol", type=float, default=1e-5, help="absolute tolerance for floats")


def run(args: argparse.Namespace) -> int:
    shapes = dict(map(_parse_shape, args.input))
    feeds = _read_feeds(args.feed) if args.feed else {}
    a, b = model_files.read(args.a), model_files.read(args.b)
    outputs = arguments.outputs(args) or _shared_outputs(a, b)
    differences = comparison.compare((a, b), outputs, shapes, feeds, args.rtol, args.atol)
    for name, difference in differences.items():
        detail = difference.remark or f"largest difference {difference.largest:.3g}"
        print(outline.Region(f"{name}: {detail} ({'ok' if difference.matches else 'MISMATCH'})"))
    return 0 if all(difference.matches for difference in differences.values()) else 1


def _shared_outputs(a: model_files.Model, b: model_files.Model) -> list[str]:
    shared = graphs.nodes_by_name(a.graph_def).keys() & graphs.nodes_by_name(b.graph_def).keys()
    likely = dict.fromkeys(survey.likely_outputs(b) + survey.likely_outputs(a))
    outputs = [name for name in likely if graphs.node_name(name) in shared]
    if not outputs:
        raise ValueError("the models have no likely output in common; name some with --outputs")
    return outputs


def _parse_shape(text: str) -> tuple[str, list[int]]:
    name, equals, sizes = text.rpartition("=")
    parts = [part.strip() for part in sizes.split(",") if part.strip()]
    if not equals or not all(part.isdecimal() for part in parts):
        raise ValueError(f"--input takes a name and a shape, as in x=2,3, but got '{text}'")
    return name, [int(part) for part in parts]


def _read_feeds(path: str) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except (zipfile.BadZipFile, ValueError) as error:
        raise ValueError(f"{path} is not a .npz file of plain arrays: {error}") from error
