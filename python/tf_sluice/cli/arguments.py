"""Arguments that several subcommands take."""

import argparse

MODEL_HELP = "a GraphDef (binary or text), a .meta file or a SavedModel directory"


def add_model_and_copy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "-o", "--out", required=True, help="where to write a model of the same kind"
    )


def add_outputs(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument("--outputs", nargs="+", action="extend", metavar="NAME", help=help_text)


def outputs(args: argparse.Namespace) -> list[str] | None:
    """The names given to --outputs, which spaces or commas may separate."""
    if args.outputs is None:
        return None
    names = " ".join(args.outputs).replace(",", " ").split()
    if not names:
        raise ValueError("--outputs names nothing")
    return names
