"""Loads the op library, then the extension module that calls into it.

TensorFlow's C++ interface changes with each release, so the version is checked first.
"""

import importlib
import pathlib
import re
from typing import Any

import tensorflow as tf

PATH = pathlib.Path(__file__).with_name("libsluice.so")


def check_version(library: pathlib.Path, installed: str) -> None:
    """Raises ImportError unless `library` was built for TensorFlow `installed`."""
    contents = library.read_bytes() if library.exists() else b""
    stamp = re.search(rb"<built for TensorFlow ([^>]+)>", contents)
    if stamp is None:
        raise ImportError(
            f"Sluice's library {library} is missing or damaged. "
            "Run `make native` in a checkout, or install Sluice again."
        )
    built_for = stamp[1].decode()
    if built_for != installed:
        raise ImportError(
            f"Sluice was built for TensorFlow {built_for}, but {installed} is installed. "
            f"Run `pip install tensorflow=={built_for}` (or tensorflow-cpu=={built_for}), "
            "or build Sluice again with `pip install --no-build-isolation .` in its checkout."
        )


check_version(PATH, tf.__version__)
tf.load_library(str(PATH))
native: Any = importlib.import_module("tf_sluice._native")
