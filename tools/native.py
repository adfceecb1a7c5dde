"""Builds the two shared libraries with Bazel, against the TensorFlow of this interpreter.

`python -m tools.native` puts them beside the Python sources.
"""

import pathlib
import shutil
import subprocess
import tempfile

import configure
from tools import pinned

PACKAGE = "python/tf_sluice"
LIBRARIES = ["libsluice.so", "_native.so"]


def _build(startup_options: list[str], links: pathlib.Path, destination: pathlib.Path) -> None:
    targets = [f"//{PACKAGE}:{library}" for library in LIBRARIES]
    bazel = [*pinned.command("bazel"), *startup_options]
    subprocess.run(
        [*bazel, "build", f"--symlink_prefix={links}/bazel-", *targets], cwd=pinned.ROOT, check=True
    )
    for library in LIBRARIES:
        # A running process may have the old file mapped, so replace it, never overwrite it.
        fresh = destination / f"new-{library}"
        shutil.copyfile(links / "bazel-bin" / PACKAGE / library, fresh)
        fresh.replace(destination / library)


def build_in_place() -> None:
    """Configures the checkout and builds incrementally."""
    configure.write_rc(configure.RC_FILE)
    _build([], pinned.ROOT, pinned.ROOT / PACKAGE)


def build_into(destination: pathlib.Path) -> None:
    """Builds afresh, and leaves no Bazel server, outputs or changed configuration behind."""
    with tempfile.TemporaryDirectory(prefix="sluice-build-") as name:
        scratch = pathlib.Path(name)
        configure.write_rc(scratch / "rc")
        options = ["--batch", f"--output_base={scratch / 'out'}", f"--bazelrc={scratch / 'rc'}"]
        _build(options, scratch, destination)


if __name__ == "__main__":
    build_in_place()
