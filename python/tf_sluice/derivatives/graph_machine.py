"""Runs a checkpoint schedule's arithmetic as ops of the current graph, on int64 tensors."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from tf_sluice import stage
from tf_sluice.ir.builder import LoopBuilder
from tf_sluice.ir.constructs import Options

S = TypeVar("S")

# XLA fuses selects, where each scatter is several kernels to compile.
_LONGEST_SELECTED_TABLE = 256


def as_integer(value: int | tf.Tensor) -> tf.Tensor:
    return tf.cast(value, tf.int64) if tf.is_tensor(value) else tf.constant(value, tf.int64)


def as_tensors(state: S) -> S:
    """`state`, with tensors in place of its Python integers."""
    return tf.nest.map_structure(lambda v: v if tf.is_tensor(v) else as_integer(v), state)


def with_row(table: tf.Tensor, index: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    indices = tf.raw_ops.Reshape(tensor=index, shape=[1, 1])
    updates = tf.raw_ops.ExpandDims(input=row, axis=0)
    return tf.raw_ops.TensorScatterUpdate(tensor=table, indices=indices, updates=updates)


class GraphMachine:
    def __init__(self, options: Options) -> None:
        self._options = options

    def select(self, test: Any, if_true: Any, if_false: Any) -> tf.Tensor:
        return tf.raw_ops.SelectV2(condition=test, t=as_integer(if_true), e=as_integer(if_false))

    def table(self, size: int, first: int = 0, stride: int = 0) -> tf.Tensor:
        if not stride:
            return tf.fill([size], as_integer(first))
        return tf.range(first, first + size * stride, stride, tf.int64)

    def get(self, table: tf.Tensor, index: Any) -> tf.Tensor:
        return tf.raw_ops.GatherV2(params=table, indices=as_integer(index), axis=0)

    def put(self, table: tf.Tensor, index: Any, value: Any) -> tf.Tensor:
        size = table.shape[0]
        if self._options.for_xla and size is not None and size <= _LONGEST_SELECTED_TABLE:
            return self.select(
                tf.equal(self.table(size, stride=1), as_integer(index)), value, table
            )
        return with_row(table, as_integer(index), as_integer(value))

    def repeat(self, test: Callable[[S], Any], step: Callable[[S], S], state: S) -> S:
        initials = tf.nest.flatten(as_tensors(state))
        builder = LoopBuilder(self._options, order_effects=False)
        currents = list(map(builder.carry, initials))
        builder.only_while(lambda *ts: test(tf.nest.pack_sequence_as(state, ts)), *currents)
        with builder:
            results = step(tf.nest.pack_sequence_as(state, currents))
            for current, result in zip(currents, tf.nest.flatten(results), strict=True):
                builder.update(current, result)
        finals = stage.run_loop(builder.loop())
        return tf.nest.pack_sequence_as(state, [finals[current] for current in currents])
