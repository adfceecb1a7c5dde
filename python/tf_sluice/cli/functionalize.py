"""Replace a TF1 model's Switch and Merge nodes by If, Case and While."""

import argparse

from tf_sluice.cli import arguments
from tf_sluice.legacy import meta_graphs, model_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_and_copy(parser)
    arguments.add_outputs(parser, "keep only what these ops or tensors need")


def run(args: argparse.Namespace) -> int:
    model = model_files.read(args.model)
    model_files.check_destination(model, args.out)
    converted = meta_graphs.functionalize_model(model, arguments.outputs(args))
    try:
        model_files.write(converted, args.out)
    except OSError as error:
        raise OSError(f"cannot write {args.out}: {error.strerror or error}") from error
    print(f"Wrote {args.out}")
    return 0
