"""Writes a file or a SavedModel directory so that it appears whole or not at all."""

import contextlib
import os
import pathlib
import tempfile
from collections.abc import Iterator

_SAVED_MODEL_FILES = {"saved_model.pb", "saved_model.pbtxt"}
_SAVED_MODEL_EXTRAS = {"fingerprint.pb", "variables", "assets", "assets.extra", "debug"}


@contextlib.contextmanager
def replacing(target: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a path to write to, which becomes `target` if the block ends without an error."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".sluice-", dir=target.parent) as scratch:
        draft = pathlib.Path(scratch, "new")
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
            target.rename(pathlib.Path(scratch, "old"))
        draft.replace(target)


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
