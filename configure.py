#!/usr/bin/env python3
"""Points Bazel at the TensorFlow, pybind11 and Python of the interpreter that runs this."""

import os
import pathlib
import shlex
import sys
import sysconfig

RC_FILE = pathlib.Path(__file__).resolve().parent / ".sluice.bazelrc"


def bazel_options() -> list[str]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import pybind11
    import tensorflow as tf

    settings = {
        "SLUICE_TF_INCLUDE": tf.sysconfig.get_include(),
        "SLUICE_TF_LIB": tf.sysconfig.get_lib(),
        "SLUICE_TF_VERSION": tf.__version__,
        "SLUICE_PYBIND11_INCLUDE": pybind11.get_include(),
        "SLUICE_PYTHON_INCLUDE": sysconfig.get_path("include"),
    }
    flags = [flag for flag in tf.sysconfig.get_compile_flags() if not flag.startswith("-I")]
    return [
        *(f"--repo_env={name}={value}" for name, value in settings.items()),
        *(f"--cxxopt={flag}" for flag in flags),
        f"--python_path={sys.executable}",
        "--noincompatible_use_python_toolchains",
    ]


def write_rc(path: pathlib.Path) -> None:
    path.write_text("".join(f"build {shlex.quote(option)}\n" for option in bazel_options()))


if __name__ == "__main__":
    write_rc(RC_FILE)
