"""Scanned inputs and stacked outputs: how a loop reads and writes one row per iteration.

Rows are written to TensorLists, which grow in constant time on every engine. They are read from
dense tensors where those are at hand, and from lists otherwise.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.ir import graphs, recording, static
from tf_sluice.ir.block import skip_identities
from tf_sluice.ir.constructs import Carry, Loop
from tf_sluice.ir.counting import Counting, Progression
from tf_sluice.ir.tensor_map import TensorMap

lists = internals.list_ops

_SCANNED = "scanned_row"
_CAPACITY = "row_capacity"
_PADDABLE = "paddable_rows"
_WRAPPED = "wrapped_index"


@dataclasses.dataclass(frozen=True, eq=False)
class RowRead:
    """`source[index]` along `axis`, for a scalar index."""

    source: tf.Tensor
    index: tf.Tensor
    axis: int = 0
    wraps: bool = False  # Negative indices count from the end.

    def checked_index(self, index: tf.Tensor, source: tf.Tensor) -> tf.Tensor:
        """Builds the index as Gather takes it."""
        if not self.wraps:
            return index
        size = tf.cast(static.dimension(source, self.axis), index.dtype)
        return tf.where(index < 0, index + size, index, name=_WRAPPED)


def unwrapped_index(index: tf.Tensor) -> tf.Tensor:
    """Undoes `RowRead.checked_index`."""
    return index.op.inputs[2] if _is_named(index.op, _WRAPPED) else index


def is_scanned(op: tf.Operation) -> bool:
    """Whether `op` comes from `read_row` or `read_rows`, and not from a user's `tf.gather`."""
    return _is_named(op, _SCANNED)


def capacity(count: int | tf.Tensor) -> int | tf.Tensor:
    """`count` as the size of a buffer. Batching raises it to the most that any example needs."""
    if isinstance(count, int):
        return count
    return tf.raw_ops.Max(
        input=count, axis=np.arange(count.shape.rank or 0, dtype=np.int32), name=_CAPACITY
    )


def is_capacity(op: tf.Operation) -> bool:
    return op.type == "Max" and _is_named(op, _CAPACITY)


def paddable(tensor: tf.Tensor) -> tf.Tensor:
    """Marks the indices or values of a sparse cotangent, to which batching may append zeros."""
    return tf.raw_ops.Identity(input=tensor, name=_PADDABLE)


def may_be_padded(tensor: tf.Tensor) -> bool:
    """Whether `tensor` went into `paddable` or came out of it."""
    return any(_is_named(op, _PADDABLE) for op in (tensor.op, *tensor.consumers()))


def _is_named(op: tf.Operation, name: str) -> bool:
    return op.name.rsplit("/", 1)[-1].startswith(name)


def row_read(op: tf.Operation) -> RowRead | None:
    if op.type == "TensorListGetItem":
        return RowRead(op.inputs[0], op.inputs[1])
    if op.type == "GatherV2" and op.inputs[1].shape.rank == 0:
        axis, rank = static.integer_of(op.inputs[2]), op.inputs[0].shape.rank
        if axis == 0 or (axis is not None and rank):
            return RowRead(op.inputs[0], op.inputs[1], axis and axis % rank)
    return _subscript(op) if op.type == "StridedSlice" else None


def _subscript(op: tf.Operation) -> RowRead | None:
    """`x[i]`, `x[:, i]`, `x[..., i, :]` and the like."""
    source, begin, _, strides = op.inputs
    shrunk, ellipsis = op.get_attr("shrink_axis_mask"), op.get_attr("ellipsis_mask")
    steps = static.value_of(strides)
    if begin.op.type != "Pack" or steps is None or np.any(steps != 1) or not source.shape.rank:
        return None
    if shrunk.bit_count() != 1 or op.get_attr("new_axis_mask"):
        return None
    whole = op.get_attr("begin_mask") & op.get_attr("end_mask")
    if whole | shrunk | ellipsis != (1 << len(steps)) - 1:
        return None
    place = shrunk.bit_length() - 1
    axis = source.shape.rank - len(steps) + place if 0 < ellipsis < shrunk else place
    return RowRead(source, begin.op.inputs[place], axis, wraps=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Stack:
    """A list carry to which each iteration writes a row of its own, and which nothing reads."""

    carry: Carry
    value: tf.Tensor
    index: tf.Tensor
    progression: Progression


def stacks_of(loop: Loop, counting: Counting) -> list[Stack]:
    candidates = [c for c in loop.carries if c.current.dtype == tf.variant]
    if not candidates:
        return []
    uses = use_counts(loop)
    stacks = []
    for carry in candidates:
        write, links = carry.next.op, [carry.current, carry.next]
        while write.type == "Identity" and not write.control_inputs:
            links.append(write.inputs[0])
            write = write.inputs[0].op
        if write.type not in ("TensorListSetItem", "TensorListPushBack"):
            continue
        if write.inputs[0] is not carry.current or any(uses[t] != 1 for t in links):
            continue
        if write.type == "TensorListSetItem":
            _, index, value = write.inputs
        elif _producer(carry.initial) == "EmptyTensorList":
            index, value = loop.counter.current, write.inputs[1]
        else:
            continue
        progression = counting.progression(index)
        if progression and progression.step:
            stacks.append(Stack(carry, value, index, progression))
    return stacks


def use_counts(loop: Loop, operations: Iterable[tf.Operation] | None = None) -> TensorMap[int]:
    """How often each inner tensor is an input of an op, the predicate or a carry's next value."""
    uses: TensorMap[int] = TensorMap()
    operations = loop.operations() if operations is None else operations
    inputs = (t for op in operations for t in op.inputs)
    for tensor in (*inputs, loop.predicate, *(c.next for c in loop.all_carries)):
        uses[tensor] = uses.get(tensor, 0) + 1
    return uses


def _producer(tensor: tf.Tensor) -> str | None:
    if tensor.dtype != tf.variant:
        return None
    tensor = skip_identities(static.source_of(tensor))
    return tensor.op.type if tf.is_symbolic_tensor(tensor) else None


def is_unwritten(rows: tf.Tensor) -> bool:
    return _producer(rows) in ("TensorListReserve", "EmptyTensorList")


def reserved_size(rows: tf.Tensor) -> int | None:
    """The constant number of rows that a new list has room for, if it is one."""
    if _producer(rows) != "TensorListReserve":
        return None
    return static.integer_of(skip_identities(static.source_of(rows)).op.inputs[1])


def new_stack(value: tf.Tensor, index: tf.Tensor | None, size: int | tf.Tensor | None) -> Carry:
    """A carry that collects the inner tensor `value`. Call it in the graph around the loop.

    With an `index`, the list has `size` rows from the start. Without, it grows up to `size`.
    """
    if index is None:
        initial = lists.empty_tensor_list(value.shape, value.dtype, size)
    else:
        initial = lists.tensor_list_reserve(value.shape, size, value.dtype)
    with value.graph.as_default():
        current = graphs.placeholder(initial)
        if index is None:
            return Carry(initial, current, lists.tensor_list_push_back(current, value))
        return Carry(initial, current, lists.tensor_list_set_item(current, index, value))


def item_dtype(items: tf.Tensor) -> tf.DType:
    """The dtype of the items of a list, or any dtype if its handle data does not tell."""
    return element_spec(items).dtype


def is_list(tensor: tf.Tensor) -> bool:
    """Other variants encode ragged tensors, datasets and optionals."""
    if tensor.dtype != tf.variant:
        return False
    entries = internals.handle_data_util.get_handle_data(tensor).shape_and_type
    return bool(entries) and entries[0].type.type_id == internals.full_type_pb2.TFT_ARRAY


def element_spec(items: tf.Tensor) -> tf.TensorSpec:
    entries = internals.handle_data_util.get_handle_data(items).shape_and_type
    if not entries or not entries[0].dtype:
        return tf.TensorSpec(None, tf.float32)
    return tf.TensorSpec(tf.TensorShape(entries[0].shape), entries[0].dtype)


def empty_list_like(items: tf.Tensor) -> tf.Tensor:
    element = element_spec(items)
    return lists.empty_tensor_list(element.shape, element.dtype)


def stacked(items: tf.Tensor, like: tf.Tensor | None = None) -> tf.Tensor:
    """A list as one tensor. `like` is a list that knows more about the rows."""
    element = element_spec(items if like is None else like)
    return lists.tensor_list_stack(items, element.dtype, element_shape=element.shape)


def stacked_beside(items: tf.Tensor, build: Callable[[], tf.Tensor] | None = None) -> tf.Tensor:
    """A list as one tensor of its own graph, the same however often gradients ask for it."""
    for consumer in items.consumers():
        if hasattr(consumer, "_sluice_residual"):
            recording.record_copy(consumer)
            return consumer.outputs[0]
    with graphs.beside(items.op):
        dense = stacked(items) if build is None else build()
    dense.op._sluice_residual = True
    return dense


def dense_source(rows: tf.Tensor) -> tf.Tensor | None:
    """The dense tensor that the list `rows` was made from, if any."""
    if _producer(rows) != "TensorListFromTensor":
        return None
    dense = skip_identities(static.source_of(rows)).op.inputs[0]
    return None if dense.dtype == tf.variant else dense


def as_dense(
    rows: tf.Tensor,
    like: tf.Tensor,
    count: int | tf.Tensor | None = None,
    row_shape: Sequence[int] | tf.Tensor | None = None,
) -> tf.Tensor:
    """The `count` rows of a list, each with the type of `like`, as one tensor."""
    dense = dense_source(rows)
    if dense is None:
        known = count if isinstance(count, int) else -1
        shape = like.shape if row_shape is None else row_shape
        dense = lists.tensor_list_stack(rows, like.dtype, known, shape)
        dense.set_shape(tf.TensorShape([None if known < 0 else known]).concatenate(like.shape))
    return dense


def concatenated(rows: tf.Tensor, like: tf.Tensor, row_shape: tf.Tensor | None = None) -> tf.Tensor:
    """The rows of a list, whose first dimensions may differ, joined along that dimension."""
    shape = tf.TensorShape([None]).concatenate(like.shape[1:])
    joined = lists.tensor_list_concat(rows, like.dtype, shape if row_shape is None else row_shape)
    joined.set_shape(shape)
    return joined


def read_rows(source: tf.Tensor, indices: tf.Tensor, axis: int) -> tf.Tensor:
    """Several rows of a dense tensor along `axis`, stacked along the first axis."""
    picked = tf.raw_ops.GatherV2(params=source, indices=indices, axis=axis, name=_SCANNED)
    return to_first_axis(picked, axis)


def to_first_axis(tensor: tf.Tensor, axis: int) -> tf.Tensor:
    if axis == 0:
        return tensor
    return tf.transpose(tensor, [axis, *range(axis), *range(axis + 1, tensor.shape.rank)])


def as_list(dense: tf.Tensor) -> tf.Tensor:
    return lists.tensor_list_from_tensor(dense, dense.shape[1:])


def read_row(
    rows: tf.Tensor,
    index: tf.Tensor,
    like: tf.Tensor | None = None,
    row_shape: tf.Tensor | None = None,
    axis: int = 0,
) -> tf.Tensor:
    """A row of a dense tensor, or of a list whose rows have the type of `like`.

    With a full shape, from `like` or `row_shape`, a row that was never written reads as zeros.
    """
    if rows.dtype != tf.variant or like is None:
        row = tf.raw_ops.GatherV2(params=rows, indices=index, axis=axis, name=_SCANNED)
    else:
        shape = like.shape if row_shape is None else row_shape
        row = lists.tensor_list_get_item(rows, index, like.dtype, shape)
    if like is not None:
        row.set_shape(like.shape)
        internals.handle_data_util.copy_handle_data(like, row)
    return row
