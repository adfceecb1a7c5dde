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
providers = importlib.metadata.packages_distributions().get("tensorflow")
if not providers:
    sys.exit("Install TensorFlow 2.22 first, or leave out --no-build-isolation.")
tensorflow = f"{providers[0]}=={importlib.metadata.version(providers[0])}"

setuptools.setup(
    install_requires=[tensorflow, "numpy<2.6", "absl-py"],
    ext_modules=[setuptools.Extension("tf_sluice._native", sources=[])],
    cmdclass={"build_ext": BuildWithBazel},
)
