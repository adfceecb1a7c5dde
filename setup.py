"""Lets pip build Sluice. Bazel does the compiling, and the rest is in pyproject.toml."""

import importlib.metadata
import pathlib
import sys

import setuptools
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parent))
from tools import native


class BuildWithBazel(build_ext):
    def run(self) -> None:
        if self.inplace:
            native.build_in_place()
        else:
            package = pathlib.Path(self.build_lib, "tf_sluice").resolve()
            package.mkdir(parents=True, exist_ok=True)
            native.build_into(package)


# The libraries fit only the release that they are built against, which may be tensorflow-cpu.
tensorflow = importlib.metadata.packages_distributions()["tensorflow"][0]

setuptools.setup(
    install_requires=[f"{tensorflow}=={importlib.metadata.version(tensorflow)}", "absl-py"],
    ext_modules=[setuptools.Extension("tf_sluice._native", sources=[])],
    cmdclass={"build_ext": BuildWithBazel},
)
