"""Computes, outside a loop, the values that a tensor of its body takes in all iterations.

That is possible for tensors that depend only on invariants and on rows read at a known index.
"""

import tensorflow as tf

from tf_sluice.ir import op_kinds, recording, rows, static
from tf_sluice.ir.block import is_plain
from tf_sluice.ir.counting import Progression
from tf_sluice.ir.effects import Effect, strongest
from tf_sluice.ir.replay import Replay, copy_op
from tf_sluice.ir.tensor_map import TensorMap, TensorSet
from tf_sluice.rewrites.outcome import Facts

_RESHAPES = frozenset(["ExpandDims", "Reshape", "Squeeze"])


class Sequences:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._outer = facts.loop.outer_values()
        self.fixed = TensorSet(self._outer)
        self.scanned = TensorSet()
        self._reads: TensorMap[tuple[rows.RowRead, Progression]] = TensorMap()
        self._built: TensorMap[tf.Tensor] = TensorMap()
        self._replay = Replay(self._outer.items(), recorded=True)
        self._has_writes = strongest(facts.operations) == Effect.WRITES
        for op in facts.operations:
            if op._is_stateful or not is_plain(op):
                continue
            if op.type == "Const" or (op.type == "Identity" and op.inputs[0] in self.fixed):
                self.fixed.update(op.outputs)
            elif self._is_scanned_read(op) or self._is_batchable(op):
                self.scanned.add(op.outputs[0])

    def outer_value(self, tensor: tf.Tensor) -> tf.Tensor:
        """Builds the value of a tensor in `fixed`."""
        return self._replay(tensor)

    def of(self, tensor: tf.Tensor) -> tf.Tensor:
        """Builds the values of a tensor in `scanned`, along a new first axis."""
        if tensor not in self._built:
            values = self._read(tensor) if tensor in self._reads else self._compute(tensor.op)
            count = self._facts.counting.static_count()
            values.set_shape(tf.TensorShape([count]).concatenate(tensor.shape))
            self._built[tensor] = values
        return self._built[tensor]

    def ancestry(self, tensors: list[tf.Tensor]) -> TensorSet:
        """The tensors that `of` computes for these."""
        found, pending = TensorSet(), list(tensors)
        while pending:
            tensor = pending.pop()
            if tensor in self.scanned and tensor not in found and not self._is_whole(tensor):
                found.add(tensor)
                pending += tensor.op.inputs
        return found

    def _is_scanned_read(self, op: tf.Operation) -> bool:
        read = rows.row_read(op)
        if read is None or read.source not in self.fixed or not read.source.shape.rank:
            return False
        progression = self._facts.counting.progression(read.index)
        if read.source.dtype == tf.variant or progression is None or not progression.step:
            return False
        # An index out of range must not raise before the writes of earlier iterations.
        if self._has_writes and not self._is_in_range(read, progression):
            return False
        self._reads[op.outputs[0]] = (read, progression)
        return True

    def _is_in_range(self, read: rows.RowRead, progression: Progression) -> bool:
        count, size = self._facts.counting.static_count(), read.source.shape[read.axis]
        if count is None or size is None or progression.terms:
            return False
        ends = (progression.constant, progression.constant + (count - 1) * progression.step)
        return all(0 <= end < size for end in ends)

    def _is_whole(self, tensor: tf.Tensor) -> bool:
        """Whether iteration k reads row k of a tensor with no further rows."""
        if tensor not in self._reads:
            return False
        read, progression = self._reads[tensor]
        count = self._facts.counting.static_count()
        is_in_order = progression.is_counter and read.axis == 0
        return is_in_order and count is not None and count == read.source.shape[0]

    def _is_batchable(self, op: tf.Operation) -> bool:
        if not any(t in self.scanned for t in op.inputs):
            return False
        if not all(t in self.scanned or t in self.fixed for t in op.inputs):
            return False
        if any(t.shape.rank is None or t.dtype == tf.string for t in (*op.inputs, *op.outputs)):
            return False
        if op.type == "MatMul":
            return op.inputs[1] in self.fixed and not op.get_attr("transpose_a")
        if op.type in _RESHAPES:
            return op.inputs[0] in self.scanned and op.outputs[0].shape.is_fully_defined()
        if op.type == "BiasAdd":
            return op.inputs[1] in self.fixed and op.get_attr("data_format") == b"NHWC"
        if self._has_writes and not op.outputs[0].dtype.is_floating:
            return False
        if op.type == "GatherV2":  # An embedding of scanned ids.
            is_plain = static.integer_of(op.inputs[2]) == 0 and not op.get_attr("batch_dims")
            return is_plain and op.inputs[0] in self.fixed and not self._has_writes
        # The gradient ops among the elementwise ones do not broadcast.
        return op.type in op_kinds.ELEMENTWISE and not op.type.endswith("Grad")

    def _read(self, tensor: tf.Tensor) -> tf.Tensor:
        read, progression = self._reads[tensor]
        source = self.outer_value(read.source)
        if self._is_whole(tensor):
            return source
        steps = tf.range(self._facts.capacity)
        if not isinstance(self._facts.count, int):
            steps = tf.minimum(steps, self._facts.count - 1)
        indices = progression.at(steps, read.index.dtype)
        indices = read.checked_index(indices, source)
        if tensor.op.type == "GatherV2" and read.axis == 0 and not rows.is_scanned(tensor.op):
            return tf.gather(source, indices)
        if self._facts.loop.options.tier == "whole":
            source = tf.reshape(source, tf.shape(source))  # Its gradient makes slices dense.
        return rows.read_rows(source, indices, read.axis)

    def _compute(self, op: tf.Operation) -> tf.Tensor:
        result = op.outputs[0]
        if op.type == "MatMul":
            matrix = self.outer_value(op.inputs[1])
            return times_matrix(self.of(op.inputs[0]), matrix, op.get_attr("transpose_b"))
        if op.type in _RESHAPES:
            values = self.of(op.inputs[0])
            return tf.reshape(values, [static.dimension(values, 0), *result.shape])
        if op.type == "GatherV2":
            return tf.gather(self.outer_value(op.inputs[0]), self.of(op.inputs[1]))
        inputs = [
            self._aligned(t, result.shape.rank) if t in self.scanned else self.outer_value(t)
            for t in op.inputs
        ]
        copy = copy_op(op, inputs)
        recording.record_copy(copy)
        return copy.outputs[0]

    def _aligned(self, tensor: tf.Tensor, rank: int) -> tf.Tensor:
        """The values of `tensor`, with axes added so that rows broadcast as they did."""
        values = self.of(tensor)
        for _ in range(rank - tensor.shape.rank):
            values = tf.expand_dims(values, 1)
        return values


def as_matrix(values: tf.Tensor) -> tf.Tensor:
    """Joins the first two of three axes."""
    steps, height, width = (static.dimension(values, axis) for axis in range(3))
    return tf.reshape(values, [steps * height, width])


def times_matrix(values: tf.Tensor, matrix: tf.Tensor, transpose: bool) -> tf.Tensor:
    """Multiplies a stack of matrices by one matrix, as a single product."""
    product = tf.raw_ops.MatMul(a=as_matrix(values), b=matrix, transpose_b=transpose)
    sizes = [static.dimension(values, 0), static.dimension(values, 1), static.dimension(product, 1)]
    return tf.reshape(product, sizes)
