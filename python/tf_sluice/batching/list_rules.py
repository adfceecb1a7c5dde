"""How each op on TensorLists is batched."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.batching import lists as batched
from tf_sluice.batching.lanes import Kind, Lanes, Value
from tf_sluice.ir import rows, static
from tf_sluice.ir.replay import copy_op
from tf_sluice.ir.rows import lists

if TYPE_CHECKING:
    from tf_sluice.batching.batcher import Batcher

Rule = Callable[["Batcher", tf.Operation, Sequence[Value]], Sequence[Value]]


def rule_for(op: tf.Operation) -> Rule | None:
    is_on_lists = any(t.dtype == tf.variant for t in (*op.inputs, *op.outputs))
    return _RULES.get(op.type) if is_on_lists else None


def _shape(batcher: "Batcher", value: Value) -> tf.Tensor:
    """An element shape. Rows must agree on it, even where each has computed it for itself."""
    return tf.gather(value.tensor, batcher.lanes.donor) if value.is_batched else value.tensor


def _create(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    lanes, size = batcher.lanes, batcher.lanes.mirrored(inputs[1])
    most = tf.maximum(tf.reduce_max(size.tensor), -1) if size.is_batched else size.tensor
    items = copy_op(op, [_shape(batcher, inputs[0]), most]).outputs[0]
    is_ragged = size.is_batched and op.type == "TensorListReserve"
    return [Value(items, lengths=size.tensor if is_ragged else None, lanes=lanes)]


def _from_tensor(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    dense = batched.swap_leading_axes(batcher.lanes.rows_of(inputs[0]))
    return [Value(rows.as_list(dense), True, lanes=batcher.lanes)]


def _get(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    items, index, shape = inputs
    typed = batcher.typed(op.inputs[0])
    item = batched.read(batcher.lanes, items, index, op.outputs[0], _shape(batcher, shape), typed)
    return [_flip_stack(batcher, item, op.outputs[0])]


def _flip_stack(batcher: "Batcher", item: Value, original: tf.Tensor) -> Value:
    """Converts an item to or from the form that it has in a batched list."""
    if not item.is_batched or batcher.lanes.options.for_xla:
        return item
    if not batcher.shared.item_types.is_stack(original):
        return item
    return batched.flipped(batcher.lanes, item, batcher.typed(original)())


def _as_item(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> Value:
    """The last input of a write, in the form that it has in the list."""
    item, original = inputs[-1], op.inputs[-1]
    batcher.shared.has_dropped_lengths |= item.lengths is not None
    if batcher.shared.item_types.is_stack(original) and any(value.kind for value in inputs):
        item = _flip_stack(batcher, batcher.widened(item, Kind.BATCHED, original), original)
    return item


def _set(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    items, index, item = inputs[0], inputs[1], _as_item(batcher, op, inputs)
    if op.get_attr("resize_if_index_out_of_bounds"):
        if (
            not index.is_batched
            and items.lengths is None
            and (items.is_blank or batcher.lanes.active is None or items.lanes is batcher.lanes)
        ):
            return [_set_at_end(batcher, op, items, index, item)]
        items = _grown(batcher.lanes, items, batcher.lanes.mirrored(index))
    return [_stored(batcher, op, items, index, item)]


def _set_at_end(
    batcher: "Batcher", op: tf.Operation, items: Value, index: Value, item: Value
) -> Value:
    """A growing write that need not read the old item, and which XLA can therefore compile."""
    lanes = batcher.lanes
    items = batcher.widened(items, Kind.BATCHED, op.outputs[0])
    new = batcher.widened(item, Kind.BATCHED, op.inputs[2]).tensor
    if lanes.active is not None and items.lanes is not lanes:
        new = batched.select(lanes.active, new, tf.zeros_like(new))
    written = lists.tensor_list_set_item(items.tensor, index.tensor, new, True)
    return dataclasses.replace(items, tensor=written, is_blank=False)


def _grown(lanes: Lanes, items: Value, index: Value) -> Value:
    """The list with room for an item at `index`."""
    size = tf.maximum(lists.tensor_list_length(items.tensor), tf.reduce_max(index.tensor) + 1)
    lengths = None
    if index.is_batched or items.lengths is not None:
        lengths = tf.maximum(batched.lengths_of(lanes, items), index.tensor + 1)
    resized = lists.tensor_list_resize(items.tensor, size)
    return dataclasses.replace(items, tensor=resized, lengths=lengths)


def _stored(batcher: "Batcher", op: tf.Operation, items: Value, index: Value, item: Value) -> Value:
    return batched.write(batcher.lanes, items, index, item, batcher.typed(op.outputs[0]))


def _push(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    items, item = inputs[0], _as_item(batcher, op, inputs)
    if items.lengths is not None:
        index = batcher.lanes.mirrored(Value(items.lengths, True))
        return [_stored(batcher, op, _grown(batcher.lanes, items, index), index, item)]
    kind = (items.kind | item.kind) & Kind.BATCHED
    items = batcher.widened(items, kind, op.outputs[0])
    pushed = lists.tensor_list_push_back(
        items.tensor, batcher.widened(item, kind, op.inputs[1]).tensor
    )
    return [dataclasses.replace(items, tensor=pushed)]


def _pop(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    items, shape = inputs[0], _shape(batcher, inputs[1])
    if batcher.shared.has_dropped_lengths and batcher.lanes.options.for_xla:
        raise NotImplementedError(
            f"Under XLA, vectorized_map cannot batch {op.name}, which pops a nested list with a "
            "length for each row. Trace the loops with Sluice, whose gradients do not pop."
        )
    if items.lengths is not None:
        last = Value(items.lengths - 1, True)
        typed = batcher.typed(op.inputs[0])
        item = batched.read(batcher.lanes, items, last, op.outputs[1], shape, typed)
        return [
            dataclasses.replace(items, lengths=last.tensor),
            _flip_stack(batcher, item, op.outputs[1]),
        ]
    dtype = op.outputs[1].dtype
    known = None if dtype == tf.variant else batched.item_shape(batcher.lanes, shape)
    rest, last_item = tf.raw_ops.TensorListPopBack(
        input_handle=items.tensor,
        element_shape=lists._build_element_shape(known),
        element_dtype=dtype,
    )
    return [
        dataclasses.replace(items, tensor=rest),
        _flip_stack(batcher, Value(last_item, True), op.outputs[1]),
    ]


def _length(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    (items,) = inputs
    if items.lengths is not None:
        return [Value(items.lengths, True)]
    return [Value(lists.tensor_list_length(items.tensor))]


def _element_shape(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    shape, dtype = batcher.typed(op.inputs[0])().shape, op.outputs[0].dtype
    if not inputs[0].is_batched:
        return [Value(lists.tensor_list_element_shape(inputs[0].tensor, dtype))]
    if shape.rank is None and batcher.lanes.options.for_xla:
        return [Value(lists.tensor_list_element_shape(inputs[0].tensor, dtype)[1:])]
    return [Value(tf.cast(lists._build_element_shape(shape), dtype))]


def _resize(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    lanes = batcher.lanes
    items, size = inputs[0], lanes.mirrored(inputs[1])
    resized = lists.tensor_list_resize(items.tensor, tf.reduce_max(size.tensor))
    lengths = lanes.rows_of(size) if size.is_batched else None
    return [dataclasses.replace(items, tensor=resized, lengths=lengths)]


def _rows_first(batcher: "Batcher", op: tf.Operation, items: Value, shape: object) -> tf.Tensor:
    """All items as one tensor, padded to the longest list, with the axis of rows first."""
    dtype = op.get_attr("element_dtype")
    if not items.is_batched:
        return batcher.lanes.repeated(batched.to_dense(items.tensor, dtype, shape))
    dense = batched.to_dense(items.tensor, dtype, batched.item_shape(batcher.lanes, shape))
    return batched.swap_leading_axes(dense)


def _stack(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    items, row = inputs[0], op.outputs[0].shape[1:]
    shape = row if row.is_fully_defined() else _shape(batcher, inputs[1])
    dense = _rows_first(batcher, op, items, shape)
    return [Value(_trimmed(batcher.lanes, op, dense, items), True)]


def _trimmed(lanes: Lanes, op: tf.Operation, dense: tf.Tensor, items: Value) -> tf.Tensor:
    """Cuts the padding off lists whose rows must by now agree on a length."""
    if items.lengths is None or rows.may_be_padded(op.outputs[0]):
        return dense
    problem = (
        f"Under vectorized_map, {op.name} stacks a TensorArray whose size may differ from row to "
        "row. Give it one size that is enough for every row."
    )
    if lanes.options.for_xla:
        raise ValueError(problem)
    lengths = lanes.mirrored(Value(items.lengths, True)).tensor
    length = tf.maximum(tf.reduce_max(lengths), 0)
    check = tf.raw_ops.Assert(condition=tf.reduce_all(lengths == length), data=[problem, lengths])
    with tf.control_dependencies([check]):
        return dense[:, :length]


def _concat(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    lanes = batcher.lanes
    items = batcher.widened(inputs[0], Kind.BATCHED, op.inputs[0])
    if items.lengths is not None and not rows.may_be_padded(op.outputs[0]):
        empty = tf.zeros([lanes.size, lists.tensor_list_length(items.tensor)])
        length = tf.shape(_trimmed(lanes, op, empty, items))[1]
        items = Value(lists.tensor_list_resize(items.tensor, length), True)
    dtype, rest = op.outputs[0].dtype, op.outputs[0].shape[1:]
    shape = tf.TensorShape([None]).concatenate(lanes.shape_for(rest))
    swapped = batched.with_swapped_axes(items.tensor, dtype, lanes.options)
    joined, sizes = tf.raw_ops.TensorListConcatV2(
        input_handle=swapped,
        element_shape=lists._build_element_shape(shape),
        leading_dims=_shape(batcher, inputs[2]) if len(inputs) > 2 else tf.zeros([0], tf.int64),
        element_dtype=dtype,
    )
    return [Value(batched.swap_leading_axes(joined), True), Value(sizes)]


def _split(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    lanes = batcher.lanes
    dense = batched.swap_leading_axes(lanes.rows_of(inputs[0]))
    shape = tf.TensorShape([None]).concatenate(dense.shape[1:])
    pieces = lists.tensor_list_split(dense, shape, _shape(batcher, inputs[2]))
    return [Value(batched.with_swapped_axes(pieces, dense.dtype, lanes.options), True, lanes=lanes)]


def _gather(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    lanes, (items, indices, shape) = batcher.lanes, inputs
    if indices.is_batched:
        dense = _rows_first(batcher, op, items, _shape(batcher, shape))
        return [Value(tf.gather(dense, lanes.mirrored(indices).tensor, batch_dims=1), True)]
    items = batcher.widened(items, Kind.BATCHED, op.inputs[0])
    known = batched.item_shape(lanes, _shape(batcher, shape))
    found = lists.tensor_list_gather(items.tensor, indices.tensor, op.outputs[0].dtype, known)
    return [Value(batched.swap_leading_axes(found), True)]


def _scatter(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    lanes = batcher.lanes
    is_new = op.type != "TensorListScatterIntoExistingList"
    values, indices = inputs[:2] if is_new else inputs[1:]
    dense = lanes.rows_of(values)
    if is_new:
        size = tf.reduce_max(lanes.mirrored(indices).tensor) + 1
        size = tf.maximum(size, _shape(batcher, inputs[3]) if len(inputs) > 3 else 0)
        shape = dense.shape[:1].concatenate(dense.shape[2:])
        items = Value(lists.tensor_list_reserve(shape, size, dense.dtype), True, lanes=lanes)
    else:
        items = batcher.widened(inputs[0], Kind.BATCHED, op.outputs[0])
    if not indices.is_batched:
        swapped = batched.swap_leading_axes(dense)
        written = lists.tensor_list_scatter(swapped, indices.tensor, input_handle=items.tensor)
    else:
        places = lanes.mirrored(indices).tensor
        numbers = tf.broadcast_to(tf.range(lanes.size)[:, None], tf.shape(places))
        shape = tf.concat([tf.shape(dense)[:1], tf.shape(dense)[2:]], 0)
        whole = batched.to_dense(items.tensor, dense.dtype, shape)
        written = rows.as_list(
            tf.tensor_scatter_nd_update(whole, tf.stack([places, numbers], 2), dense)
        )
    return [dataclasses.replace(items, tensor=written)]


def _same_layout(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    """Ops that treat a list as a whole, whatever the shape of its items."""
    kind = Kind.BATCHED if any(value.is_batched for value in inputs) else Kind.UNIFORM
    operands = [batcher.widened(value, kind, op.outputs[0]) for value in inputs]
    tensors = [value.tensor for value in operands]
    lengths = next((value.lengths for value in operands if value.lengths is not None), None)
    if len(tensors) > 1 and lengths is not None:
        most = tf.reduce_max([lists.tensor_list_length(t) for t in tensors])
        tensors = [lists.tensor_list_resize(t, most) for t in tensors]
    result = copy_op(op, tensors).outputs[0]
    internals.handle_data_util.copy_handle_data(tensors[0], result)
    if len(tensors) == 1 and op.type != "ZerosLike":
        return [dataclasses.replace(operands[0], tensor=result)]
    return [Value(result, bool(kind), lengths, batcher.lanes)]


def _scalar_shape(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    return [Value(t) for t in copy_op(op, [value.tensor for value in inputs]).outputs]


_RULES: dict[str, Rule] = {
    "EmptyTensorList": _create,
    "TensorListReserve": _create,
    "TensorListFromTensor": _from_tensor,
    "TensorListGetItem": _get,
    "TensorListSetItem": _set,
    "TensorListPushBack": _push,
    "TensorListPopBack": _pop,
    "TensorListLength": _length,
    "TensorListElementShape": _element_shape,
    "TensorListResize": _resize,
    "TensorListStack": _stack,
    "TensorListConcat": _concat,
    "TensorListConcatV2": _concat,
    "TensorListSplit": _split,
    "TensorListGather": _gather,
    "TensorListScatter": _scatter,
    "TensorListScatterV2": _scatter,
    "TensorListScatterIntoExistingList": _scatter,
    **dict.fromkeys(["AddN", "Identity", "StopGradient", "ZerosLike"], _same_layout),
    **dict.fromkeys(static.SHAPE_OPS, _scalar_shape),
}
