"""Gathers the active rows, so that costly code does not run on the others. Not for XLA.

The working set may hold inactive rows as well, since the code that runs on it still masks them.
That is how an enclosing `vectorized_map` can give all its rows one size.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_sluice.batching.lanes import Lanes, Value
from tf_sluice.batching.op_rules import active_first
from tf_sluice.ir import op_kinds, rows
from tf_sluice.ir.constructs import CONSTRUCT_OPS, LOOP_OPS
from tf_sluice.ir.effects import inner_operations

# Gathering and scattering take about as long as this many elementwise steps on single numbers.
_WORTH_GATHERING = 100_000
_GUESSED_SIZE = 256
_GUESSED_TRIPS = 16
_TRANSCENDENTAL_COST = 8
_PRODUCTS_PER_STEP = 8


class WorkingSet:
    def __init__(self, lanes: Lanes, active: tf.Tensor) -> None:
        count = rows.capacity(tf.reduce_sum(tf.cast(active, tf.int32)))
        self._active, self._numbers = active, active_first(active)[:count]
        self.lanes = Lanes(count, lanes.options)
        self.lanes.narrowed = self.narrowed

    def gather(self, batch: tf.Tensor) -> tf.Tensor:
        return rows.read_rows(batch, self._numbers, 0)

    def narrowed(self, value: Value) -> Value:
        if value.lengths is not None:
            return dataclasses.replace(value, lengths=self.gather(value.lengths))
        return Value(self.gather(value.tensor), True) if value.is_batched else value

    def spread(self, gathered: tf.Tensor) -> tf.Tensor:
        """A whole batch, whose inactive rows hold any of the results."""
        places = tf.cumsum(tf.cast(self._active, tf.int32)) - 1
        return rows.read_rows(gathered, tf.maximum(places, 0), 0)

    def scatter(self, batch: tf.Tensor, gathered: tf.Tensor) -> tf.Tensor:
        return tf.tensor_scatter_nd_update(batch, self._numbers[:, None], gathered)


def pays(
    lanes: Lanes, operations: Iterable[tf.Operation], moved: Sequence[tf.Tensor], runs: int
) -> bool:
    """Whether to gather the rows of `moved` for `operations`, which run about `runs` times."""
    is_regular = all(t.dtype != tf.variant and t.shape.is_fully_defined() for t in moved)
    if lanes.options.for_xla or not is_regular:
        return False
    size = lanes.size if isinstance(lanes.size, int) else _GUESSED_SIZE
    saved = runs * _cost(operations) / 2 - 4 * sum(map(_elements, moved))
    return size * saved > runs * _WORTH_GATHERING / 4


def _cost(operations: Iterable[tf.Operation]) -> float:
    """Roughly the work for one row, in elementwise steps."""
    total = 0.0
    for op in operations:
        if op.type in CONSTRUCT_OPS or op.type.endswith("Call"):
            total += _cost(inner_operations(op)) * (_GUESSED_TRIPS if op.type in LOOP_OPS else 1)
        elif op.outputs and op.inputs:
            size = _elements(op.outputs[0])
            if op.type in op_kinds.PRODUCTS or op.type.startswith("Conv"):
                size = math.sqrt(size * math.prod(map(_elements, op.inputs))) / _PRODUCTS_PER_STEP
            total += size * (_TRANSCENDENTAL_COST if op.type in op_kinds.TRANSCENDENTAL else 1)
    return total


def _elements(tensor: tf.Tensor) -> float:
    sizes = [None] if tensor.shape.rank is None else tensor.shape
    return math.prod(_GUESSED_SIZE if size is None else size for size in sizes)
