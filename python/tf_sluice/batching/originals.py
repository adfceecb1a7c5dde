"""Silences a construct once it has been batched.

pfor leaves the ops that it traced for one row in the graph, and TensorFlow runs every stateful op
there. Such a construct would run once more for the first row, side effects and all.
"""

import dataclasses
from collections.abc import Container

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.batching.item_types import ItemTypes
from tf_sluice.ir import emit, graphs, rows
from tf_sluice.ir.constructs import LOOP_OPS
from tf_sluice.ir.read import read_cond, read_loop


class Originals:
    def __init__(self, traced: Container[tf.Operation], item_types: ItemTypes) -> None:
        self._traced, self._item_types = traced, item_types
        self._batched: list[tf.Operation] = []
        self._silenced: set[tf.Operation] = set()

    def retire(self, op: tf.Operation) -> None:
        """Silences `op`, now or once no op that will run reads its results."""
        # An op of a called function has other callers.
        if op.graph is tf.compat.v1.get_default_graph() and op.graph.building_function:
            self._batched.append(op)
        for batched in reversed(self._batched):
            if batched not in self._silenced and not self._is_read(batched):
                self._item_types.remember()
                _silence(batched)
                self._disconnect(batched)
                self._silenced.add(batched)

    def _disconnect(self, op: tf.Operation) -> None:
        """Keeps the ops before it from running, on the results of other silenced constructs."""
        for position, tensor in enumerate(list(op.inputs)):
            if tensor.op in self._traced and tensor.dtype != tf.resource:
                # An input that was appended cannot be replaced, but has an Identity of its own.
                reader, place = (tensor.op, 0) if tensor.op._id > op._id else (op, position)
                with graphs.beside(op):
                    reader._update_input(place, _nothing_like(tensor))

    def _is_read(self, source: tf.Operation) -> bool:
        pending, seen = [source], set(self._silenced)
        while pending:
            for op in (op for t in pending.pop().outputs for op in t.consumers()):
                if op not in seen:
                    if op._is_stateful or op not in self._traced:
                        return True
                    seen.add(op)
                    pending.append(op)
        return False


def _silence(op: tf.Operation) -> None:
    if op.type in LOOP_OPS:
        loop = read_loop(op)
        with loop.graph.as_default():
            never = tf.constant(False)
        idle = tuple(dataclasses.replace(c, next=c.current) for c in loop.carries)
        emit.enlarge_loop(
            op,
            dataclasses.replace(
                loop, carries=idle, predicate=never, predicate_effects=(), effects=()
            ),
        )
    else:
        cond, branches = read_cond(op), []
        for branch in cond.branches:
            with branch.graph.as_default():
                outputs = tuple(
                    own if t.dtype == tf.resource else _nothing_like(t)
                    for own, t in zip(branch.outputs, op.outputs)
                )
            branches.append(dataclasses.replace(branch, outputs=outputs, effects=()))
        emit.enlarge_cond(op, dataclasses.replace(cond, branches=tuple(branches)))


def _nothing_like(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.dtype == tf.variant:
        # The unused ops after it must still pass shape inference when the graph is parsed again.
        entries = internals.handle_data_util.get_handle_data(tensor).shape_and_type
        item = tf.TensorShape(entries[0].shape if entries else None)
        return rows.lists.tensor_list_reserve(item, 0, rows.item_dtype(tensor))
    shape = [] if tensor.shape.rank is None else [size or 0 for size in tensor.shape]
    return tf.zeros(shape, tensor.dtype)
