"""Batched TensorLists: one list whose every item holds all the rows.

A write leaves inactive rows as they were, so a list can be passed from one set of rows to the next
without being copied.
"""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from tf_sluice import stage
from tf_sluice.batching.item_types import ItemType
from tf_sluice.batching.lanes import Kind, Lanes, Value, select
from tf_sluice.ir import rows, static
from tf_sluice.ir.block import skip_identities
from tf_sluice.ir.builder import LoopBuilder, build_cond
from tf_sluice.ir.constructs import Options
from tf_sluice.ir.rows import lists

# Finding a type may mean searching the whole graph, and few lists need it.
Typed = Callable[[], ItemType]


def widened(lanes: Lanes, value: Value, kind: Kind, typed: Typed) -> Value:
    """`value`, dense or a list, in the more general form `kind`."""
    if Kind.RAGGED in kind and value.lengths is None:
        value = dataclasses.replace(value, lengths=lengths_of(lanes, value))
    if Kind.BATCHED not in kind or value.is_batched:
        return value
    if not value.is_list:
        return Value(lanes.repeated(value.tensor), True, lanes=lanes)
    return dataclasses.replace(
        value, tensor=_repeated(lanes, value.tensor, typed()), is_batched=True
    )


def lengths_of(lanes: Lanes, items: Value) -> tf.Tensor:
    if items.lengths is not None:
        return items.lengths
    return lanes.repeated(lists.tensor_list_length(items.tensor))


def item_shape(lanes: Lanes, shape: tf.Tensor | tf.TensorShape) -> tf.Tensor | tf.TensorShape:
    """The `element_shape` of a batched list, from that of one row's list."""
    if isinstance(shape, tf.TensorShape):
        if shape.rank is None or isinstance(lanes.size, int):
            return lanes.shape_for(shape) if shape.rank is not None else shape
        return lanes.sized([-1 if size is None else size for size in shape])
    if shape.shape.rank != 1:
        return tf.TensorShape(None)
    known = static.value_of(shape)
    if known is None:
        return lanes.sized(shape)
    return item_shape(lanes, tf.TensorShape([None if size < 0 else size for size in known]))


def _repeated(lanes: Lanes, items: tf.Tensor, item: ItemType) -> tf.Tensor:
    source = skip_identities(static.source_of(items))
    maker = source.op.type if tf.is_symbolic_tensor(source) else None
    if maker in ("TensorListReserve", "EmptyTensorList"):
        make = lists.empty_tensor_list if maker == "EmptyTensorList" else lists.tensor_list_reserve
        declared, size = source.op.inputs
        shape = tf.TensorShape(None) if item.inner else item_shape(lanes, declared)
        if maker == "EmptyTensorList":
            return make(shape, item.dtype, size)
        return make(shape, size, item.dtype)
    if _is_dense(item, lanes.options):
        if maker == "ZerosLike" and item.shape.is_fully_defined():
            length = lists.tensor_list_length(items)
            return lists.tensor_list_reserve(item_shape(lanes, item.shape), length, item.dtype)
        dense = rows.dense_source(items)
        dense = to_dense(items, item.dtype, item.shape) if dense is None else dense
        return rows.as_list(swap_leading_axes(lanes.repeated(dense)))
    length = lists.tensor_list_length(items)

    def repeat(index: tf.Tensor) -> tf.Tensor:
        row = lists.tensor_list_get_item(items, index, item.dtype)
        if item.inner is None:
            return lanes.repeated(row)
        batch = Value(_repeated(lanes, row, item.inner), True)
        return (flipped(lanes, batch, item.inner) if item.is_stack else batch).tensor

    return _filled(
        lists.tensor_list_reserve(None, length, item.dtype), length, repeat, lanes.options
    )


def flipped(lanes: Lanes, items: Value, item: ItemType) -> Value:
    """The batched list with each row's items in the opposite order, and without its lengths.

    That is how a list that will be popped is kept as an item of another. Flipped back, all its rows
    end at the same place, so popping needs no lengths.
    """
    length = lists.tensor_list_length(items.tensor)
    is_ragged = items.lengths is not None
    last = (length if items.lengths is None else items.lengths) - 1

    def opposite(index: tf.Tensor) -> tf.Tensor:
        place = Value(tf.maximum(last - index, 0), is_ragged)
        like = tf.TensorSpec(item.shape, item.dtype)
        return read(lanes, items, place, like, tf.TensorShape(None), lambda: item).tensor

    blank = lists.tensor_list_reserve(None, length, item.dtype)
    return Value(_filled(blank, length, opposite, lanes.options), True)


def selected(
    mask: tf.Tensor, new: tf.Tensor, old: tf.Tensor, item: ItemType, options: Options
) -> tf.Tensor:
    """The rows of the list `new` where `mask` holds, and those of `old` elsewhere."""
    if options.for_xla:
        sides = [swap_leading_axes(to_dense(t, item.dtype, None)) for t in (new, old)]
        return rows.as_list(swap_leading_axes(select(mask, *sides)))
    sizes = [lists.tensor_list_length(t) for t in (new, old)]
    pick = build_cond(sizes[0] > sizes[1], False, [lambda: [new], lambda: [old]], options)

    def choose(index: tf.Tensor) -> tf.Tensor:
        first, second = (lists.tensor_list_get_item(t, index, item.dtype) for t in (new, old))
        return _selected_item(mask, first, second, lambda: item, options)

    return _filled(stage.run_cond(pick)[0], tf.minimum(*sizes), choose, options)


def _selected_item(
    mask: tf.Tensor, new: tf.Tensor, old: tf.Tensor, typed: Typed, options: Options
) -> tf.Tensor:
    if new.dtype != tf.variant:
        return select(mask, new, old)
    inner = typed().inner
    assert inner is not None
    return selected(mask, new, old, inner, options)


def _filled(
    items: tf.Tensor, count: tf.Tensor, make: Callable[[tf.Tensor], tf.Tensor], options: Options
) -> tf.Tensor:
    with LoopBuilder(options.named("items"), count) as builder:
        current = builder.carry(items)
        item = make(builder.counter)
        builder.update(current, lists.tensor_list_set_item(current, builder.counter, item))
    return stage.run_loop(builder.loop())[current]


def _is_dense(item: ItemType, options: Options) -> bool:
    return options.for_xla or (item.inner is None and item.shape.is_fully_defined())


def to_dense(items: tf.Tensor, dtype: tf.DType, shape: object) -> tf.Tensor:
    return lists.tensor_list_stack(items, dtype, element_shape=shape)


def swap_leading_axes(tensor: tf.Tensor) -> tf.Tensor:
    rank = tensor.shape.rank
    if rank is None:
        return tf.transpose(tensor, tf.concat([[1, 0], tf.range(2, tf.rank(tensor))], 0))
    return tf.transpose(tensor, [1, 0, *range(2, rank)])


def with_swapped_axes(items: tf.Tensor, dtype: tf.DType, options: Options) -> tf.Tensor:
    """The list with the first two axes of each item swapped."""
    length = lists.tensor_list_length(items)
    swap = lambda index: swap_leading_axes(lists.tensor_list_get_item(items, index, dtype))
    return _filled(lists.tensor_list_reserve(None, length, dtype), length, swap, options)


def read(
    lanes: Lanes, items: Value, index: Value, like: tf.Tensor, shape: tf.Tensor, typed: Typed
) -> Value:
    """The item at `index`, whose rows have the type of `like` and the run-time `shape`."""
    known = like.shape if like.shape.is_fully_defined() else shape
    if like.dtype == tf.variant:
        known = tf.TensorShape(None)
    elif items.is_batched:
        known = item_shape(lanes, known)

    def at(position: tf.Tensor) -> Value:
        item = lists.tensor_list_get_item(items.tensor, position, like.dtype, known)
        if like.dtype == tf.variant:
            item.set_shape([])
        return Value(item, items.is_batched)

    if not index.is_batched:
        return at(index.tensor)
    indices = lanes.mirrored(index).tensor
    is_invariant = getattr(items.tensor, "graph", None) is not tf.compat.v1.get_default_graph()
    is_regular = like.dtype != tf.variant and like.shape.is_fully_defined()
    if lanes.options.for_xla or (is_regular and is_invariant):
        if is_regular:
            with lanes.root.earliest_for(items.tensor):
                whole = item_shape(lanes, like.shape) if items.is_batched else like.shape
                dense = to_dense(items.tensor, like.dtype, whole)
        else:
            dense = to_dense(items.tensor, like.dtype, known)
        if items.is_batched:
            return Value(tf.gather_nd(dense, _with_row_numbers(lanes, indices)), True)
        return Value(tf.gather(dense, indices), True)

    def batched_at(position: tf.Tensor) -> tf.Tensor:
        return widened(lanes, at(position), Kind.BATCHED, lambda: _inner(typed)).tensor

    def fill(result: tf.Tensor, position: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        return _selected_item(mask, batched_at(position), result, typed, lanes.options)

    first = indices[lanes.donor]
    pending = lanes.among_active(tf.not_equal(indices, first))
    return Value(_for_each_index(lanes, indices, pending, batched_at(first), fill), True)


def write(lanes: Lanes, items: Value, index: Value, item: Value, typed: Typed) -> Value:
    """The list after each active row has set the item at its `index`."""
    if not (items.is_batched or index.is_batched or item.is_batched):
        written = lists.tensor_list_set_item(items.tensor, index.tensor, item.tensor)
        return dataclasses.replace(items, tensor=written)
    items = widened(lanes, items, Kind.BATCHED, typed)
    new = widened(lanes, item, Kind.BATCHED, lambda: _inner(typed)).tensor
    shape = None if new.dtype == tf.variant else static.shape_of(new)

    def put(target: tf.Tensor, position: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        value = new
        if mask is not None:
            if items.is_blank and shape is not None and not index.is_batched:
                old = tf.zeros(shape, new.dtype)
            else:
                old = lists.tensor_list_get_item(target, position, new.dtype, shape)
            old.set_shape(new.shape)
            value = _selected_item(mask, new, old, typed, lanes.options)
        return lists.tensor_list_set_item(target, position, value)

    if not index.is_batched:
        written = put(items.tensor, index.tensor, None if items.lanes is lanes else lanes.active)
    elif lanes.options.for_xla:
        dense = to_dense(items.tensor, new.dtype, shape)
        places = _with_row_numbers(lanes, lanes.mirrored(index).tensor)
        value = (
            new if lanes.active is None else select(lanes.active, new, tf.gather_nd(dense, places))
        )
        written = rows.as_list(tf.tensor_scatter_nd_update(dense, places, value))
    else:
        written = _for_each_index(lanes, index.tensor, lanes.mask(), items.tensor, put)
    return dataclasses.replace(items, tensor=written, is_blank=False)


def _inner(typed: Typed) -> ItemType:
    inner = typed().inner
    assert inner is not None
    return inner


def _with_row_numbers(lanes: Lanes, indices: tf.Tensor) -> tf.Tensor:
    return tf.stack([indices, tf.range(lanes.size)], 1)


def _for_each_index(
    lanes: Lanes,
    indices: tf.Tensor,
    pending: tf.Tensor,
    state: tf.Tensor,
    step: Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor],
) -> tf.Tensor:
    """Folds `step(state, index, rows with that index)` over the indices of `pending` rows."""
    builder = LoopBuilder(lanes.options.named("indices"))
    waiting, current = builder.carry(pending), builder.carry(state)
    builder.only_while(tf.reduce_any, waiting)
    with builder:
        index = tf.gather(indices, lanes.only(waiting).donor)
        served = tf.logical_and(waiting, tf.equal(indices, index))
        builder.update(current, step(current, index, served))
        builder.update(waiting, tf.logical_and(waiting, tf.logical_not(served)))
    return stage.run_loop(builder.loop())[current]
