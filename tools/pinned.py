"""Runs the pinned Bazel or buildifier: `python -m tools.pinned bazel test //...`.

Uses the program on PATH if it has the pinned version. Otherwise installs it from conda-forge into
the user's cache folder, once.
"""

import asyncio
import fcntl
import os
import pathlib
import re
import shutil
import subprocess
import sys

ROOT = pathlib.Path(__file__).resolve().parent.parent
VERSIONS = {"bazel": (ROOT / ".bazelversion").read_text().strip(), "buildifier": "8.5.1"}


def _is_pinned(program: str, version: str) -> bool:
    # Bazelisk answers for the workspace that it runs in.
    answer = subprocess.run([program, "--version"], cwd=ROOT, capture_output=True, text=True)
    return re.search(rf"\s{re.escape(version)}(-?\s|$)", answer.stdout) is not None


async def _install(spec: str, prefix: pathlib.Path) -> None:
    import rattler

    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)


def _installed_prefix(name: str) -> pathlib.Path:
    cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
    prefix = cache / "tf-sluice" / f"{name}-{VERSIONS[name]}"
    prefix.mkdir(parents=True, exist_ok=True)
    complete = prefix / ".complete"
    with open(prefix / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            print(f"Installing {name} {VERSIONS[name]} in {prefix}", file=sys.stderr)
            asyncio.run(_install(f"{name}=={VERSIONS[name]}", prefix))
            complete.touch()
    return prefix


def command(name: str) -> list[str]:
    """The start of a command line that runs the pinned program."""
    on_path = shutil.which(name)
    if on_path and _is_pinned(on_path, VERSIONS[name]):
        return [on_path]
    prefix = _installed_prefix(name)
    if name != "bazel":
        return [str(prefix / "bin" / name)]
    # conda-forge's wrapper script splits arguments at spaces. Its Bazel unpacks tools that find
    # their libraries by a relative path, so they must stay at this depth in the prefix.
    return [
        str(prefix / "bin" / "bazel-real"),
        f"--server_javabase={prefix / 'lib' / 'jvm'}",
        f"--output_user_root={prefix / 'share' / 'bazel'}",
    ]


if __name__ == "__main__":
    arguments = command(sys.argv[1]) + sys.argv[2:]
    os.execv(arguments[0], arguments)
