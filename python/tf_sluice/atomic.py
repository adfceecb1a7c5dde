"""Writes a file or a SavedModel directory so that it appears whole or not at all."""

import contextlib
import os
import pathlib
import subprocess
import uuid
from collections.abc import Iterator

_SAVED_MODEL_FILES = {"saved_model.pb", "saved_model.pbtxt"}
_SAVED_MODEL_EXTRAS = {"fingerprint.pb", "variables", "assets", "assets.extra", "debug"}
# Waits for a line or for the writer's death. Then puts back an old target that has no successor.
_CLEAN_UP = """read line
if [ -e "$1/old" ] && [ ! -e "$2" ]; then mv -- "$1/old" "$2" || exit; fi
rm -rf -- "$1"
"""


@contextlib.contextmanager
def replacing(target: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a path to write to, which becomes `target` if the block ends without an error."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with _scratch_beside(target) as scratch:
        draft = scratch / "new"
        yield draft
        for path in [draft, *draft.rglob("*")]:
            if path.is_symlink():
                continue
            # Some file systems report a full disk only now.
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        if draft.is_dir() and target.is_dir():
            target.rename(scratch / "old")
        draft.replace(target)


@contextlib.contextmanager
def _scratch_beside(target: pathlib.Path) -> Iterator[pathlib.Path]:
    """A directory that another process removes, so that it goes even if this one is killed."""
    scratch = target.with_name(f".sluice-{uuid.uuid4().hex}")
    cleaner = subprocess.Popen(
        ["/bin/sh", "-c", _CLEAN_UP, "sluice", scratch, target],
        stdin=subprocess.PIPE,
        env={"PATH": os.defpath},
        start_new_session=True,
    )
    try:
        scratch.mkdir(mode=0o700)
        yield scratch
    finally:
        cleaner.communicate(b"\n")


def check_room_for_saved_model(target: pathlib.Path) -> None:
    """Raises unless `target` is absent, empty, or nothing but an earlier SavedModel."""
    if not target.exists():
        return
    if target.is_dir():
        entries = {entry.name for entry in target.iterdir()}
        if not entries or (
            entries & _SAVED_MODEL_FILES and entries <= _SAVED_MODEL_FILES | _SAVED_MODEL_EXTRAS
        ):
            return
    raise FileExistsError(f"{target} exists, and holds something other than a SavedModel.")
