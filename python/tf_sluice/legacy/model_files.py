"""Reads and writes TF1 model files: GraphDefs, MetaGraphDefs and SavedModels, binary or text.

A file's kind is told from its content, since `.pb` is used for all six. Writing is atomic and
never touches the input.
"""

import contextlib
import dataclasses
import filecmp
import glob
import json
import os
import pathlib
import re
import shutil
from typing import Any

from google.protobuf import message, text_format
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tf_sluice import atomic
from tf_sluice.legacy.graphs import GraphDef, ModelError

MAX_FILE_BYTES = 2**31 - 1
"""What one protocol buffer can hold."""

_LFS_POINTER = b"version https://git-lfs"
_FIRST_TEXT_FIELD = re.compile(r"(?:\s|#[^\n]*\n)*([a-z_]+)\s*[:{<]")


@dataclasses.dataclass(frozen=True)
class Model:
    """A model file's content. `file` is the `saved_model.pb` of a SavedModel."""

    file: pathlib.Path
    proto: Any
    is_text: bool

    @property
    def meta_graphs(self) -> list[MetaGraphDef]:
        """Empty for a bare GraphDef."""
        if isinstance(self.proto, SavedModel):
            return list(self.proto.meta_graphs)
        return [self.proto] if isinstance(self.proto, MetaGraphDef) else []

    @property
    def meta_graph(self) -> MetaGraphDef:
        """The one to run: of several, the first that is tagged for serving alone."""
        serving = [each for each in self.meta_graphs if each.meta_info_def.tags == ["serve"]]
        return (serving or self.meta_graphs or [MetaGraphDef()])[0]

    @property
    def graph_def(self) -> GraphDef:
        return self.proto if isinstance(self.proto, GraphDef) else self.meta_graph.graph_def

    @property
    def checkpoint(self) -> pathlib.Path | None:
        """The prefix of the checkpoint that belongs to the model, if there is one."""
        if isinstance(self.proto, SavedModel):
            prefix = self.file.parent / "variables" / "variables"
        else:
            prefix = self.file.with_suffix("")
        return prefix if self.meta_graphs and os.path.exists(f"{prefix}.index") else None


def read(path: str | os.PathLike[str]) -> Model:
    """Reads a model file or SavedModel directory. Raises ModelError or OSError."""
    file = pathlib.Path(path)
    if file.is_dir():
        found = [
            each
            for each in sorted(file.glob("saved_model.pb*"))
            if each.suffix in (".pb", ".pbtxt")
        ]
        if not found:
            raise ModelError(f"{path} is a directory without a saved_model.pb")
        file = found[0]
    size = file.stat().st_size
    if size > MAX_FILE_BYTES:
        raise ModelError(f"{file} is larger than 2 GiB, the most that a graph file can hold")
    if not file.is_file():
        raise ModelError(f"{file} is not a regular file")
    data = file.read_bytes()
    if data.startswith(_LFS_POINTER):
        raise ModelError(f"{file} is a Git LFS pointer, not the model: run `git lfs pull`")
    encoding = json.detect_encoding(data)
    field = _FIRST_TEXT_FIELD.match(data[: 1 << 16].decode(encoding, "replace"))
    for kind in (GraphDef, MetaGraphDef, SavedModel):
        is_text = field is not None and field[1] in kind.DESCRIPTOR.fields_by_name
        try:
            proto = (
                text_format.Parse(data.decode(encoding), kind())
                if is_text
                else kind.FromString(data)
            )
        except message.DecodeError:
            continue
        except (text_format.ParseError, UnicodeError, RecursionError) as error:
            raise ModelError(f"{file} is a damaged or truncated text graph: {error}") from error
        model = Model(file, proto, is_text)
        if model.graph_def.node and model.graph_def.node[0].op:
            return model
    problem = "is truncated, or is not a TensorFlow graph, .meta file or SavedModel"
    raise ModelError(f"{file} {problem if data else 'is empty'}")


def check_destination(model: Model, path: str | os.PathLike[str]) -> pathlib.Path:
    """Returns where `write` would put `model`, or raises if it must not go there."""
    target = pathlib.Path(path).resolve()
    if isinstance(model.proto, SavedModel):
        source = model.file.parent.resolve()
        if target.is_relative_to(source) or source.is_relative_to(target):
            raise ModelError(f"{path} would overwrite the input; choose another directory")
        atomic.check_room_for_saved_model(target)
        return target
    if target.is_dir():
        raise ModelError(f"{path} is a directory; name the file to write")
    if target.exists() and not target.is_file():
        raise ModelError(f"{path} is not a regular file")
    companions = _checkpoint_copies(model, target)
    if target.exists() and any(map(target.samefile, [model.file, *companions])):
        raise ModelError(f"{path} would overwrite the input; choose another name")
    for original, copy in companions.items():
        if copy.exists() and not filecmp.cmp(original, copy, shallow=False):
            raise ModelError(f"{copy} belongs to another checkpoint; choose another name")
    return target


def write(model: Model, path: str | os.PathLike[str]) -> None:
    """Writes the same kind of model as was read, with its variables and assets."""
    target = check_destination(model, path)
    if model.is_text:
        data = text_format.MessageToBytes(model.proto, as_utf8=False)
    else:
        data = model.proto.SerializeToString(deterministic=True)
    with atomic.replacing(target) as draft:
        if isinstance(model.proto, SavedModel):
            _copy_saved_model_files(model.file.parent, draft)
            (draft / ("saved_model.pbtxt" if model.is_text else "saved_model.pb")).write_bytes(data)
            return
        draft.write_bytes(data)
        _copy_checkpoint(list(_checkpoint_copies(model, target).items()))


def _copy_saved_model_files(source: pathlib.Path, draft: pathlib.Path) -> None:
    draft.mkdir()
    for name in ("variables", "assets", "assets.extra"):
        for original in sorted((source / name).rglob("*")):
            copy = draft / original.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if original.is_symlink() or not original.is_dir():
                _copy_file(original, copy)


def _copy_file(original: pathlib.Path, copy: pathlib.Path) -> None:
    # Following a model's link could copy any file of the user's into the output.
    if original.is_symlink():
        copy.symlink_to(original.resolve())
    else:
        shutil.copyfile(original, copy)


def _checkpoint_copies(model: Model, target: pathlib.Path) -> dict[pathlib.Path, pathlib.Path]:
    if model.checkpoint is None:
        return {}
    stem = glob.escape(model.checkpoint.name)
    files = [*model.file.parent.glob(stem + ".data-*"), *model.file.parent.glob(stem + ".index")]
    return {file: target.with_name(target.stem + file.suffix) for file in files}


def _copy_checkpoint(copies: list[tuple[pathlib.Path, pathlib.Path]]) -> None:
    """No file takes its name until all have been written."""
    with contextlib.ExitStack() as drafts:
        for original, copy in copies:
            if not copy.exists():
                _copy_file(original, drafts.enter_context(atomic.replacing(copy)))
