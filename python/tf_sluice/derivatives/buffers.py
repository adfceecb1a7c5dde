"""A fixed number of slots for one tensor of a loop's state.

A buffer is a list, whose slots hold references and may differ in shape. Under XLA it is a dense
tensor, which is updated in place, can leave a compiled function, and can be kept in another buffer.
Strings are serialized into a vector, since a function call takes zeros of each list it returns.
"""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_sluice.derivatives import cotangents
from tf_sluice.derivatives.graph_machine import with_row
from tf_sluice.ir import rows
from tf_sluice.ir.constructs import Loop
from tf_sluice.ir.effects import inner_operations


def new(like: tf.Tensor, initial: tf.Tensor, slots: int, for_xla: bool) -> tf.Tensor:
    """A buffer for the inner tensor `like`, whose outer value or variable is `initial`."""
    if like.dtype == tf.string:
        return tf.fill([slots], "")
    if not for_xla:
        return rows.lists.tensor_list_reserve(like.shape, slots, like.dtype)
    if like.dtype == tf.variant:
        like = initial = rows.stacked(initial, like)
    shape = cotangents.shape_of(initial)
    buffer = tf.zeros(tf.concat([[slots], tf.cast(shape, tf.int32)], 0), like.dtype)
    buffer.set_shape(tf.TensorShape([slots]).concatenate(like.shape))
    return buffer


def write(buffer: tf.Tensor, slot: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    if buffer.dtype == tf.variant:
        return rows.lists.tensor_list_set_item(buffer, tf.cast(slot, tf.int32), value)
    if value.dtype == tf.string:
        value = tf.io.serialize_tensor(value)
    return with_row(buffer, slot, rows.stacked(value) if value.dtype == tf.variant else value)


def read(buffer: tf.Tensor, slot: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Reads a buffer, or a stack of residuals."""
    item = rows.element_spec(buffer) if like.dtype == tf.variant and rows.is_list(buffer) else like
    if item.dtype != like.dtype:
        return rows.as_list(rows.lists.tensor_list_get_item(buffer, slot, item.dtype, item.shape))
    if buffer.dtype == tf.variant or like.dtype not in (tf.variant, tf.string):
        return rows.read_row(buffer, tf.cast(slot, tf.int32), like)
    row = rows.read_row(buffer, slot)
    if like.dtype == tf.variant:
        return rows.as_list(row)
    return tf.ensure_shape(tf.io.parse_tensor(row, tf.string), like.shape)


def check_lists(loop: Loop, kept: Sequence[tf.Tensor]) -> None:
    """A list that is kept as a dense tensor forgets how many of its rows were in use."""
    if (
        loop.options.for_xla
        and any(t.dtype == tf.variant for t in kept)
        and _pops(loop.operations())
    ):
        raise NotImplementedError(
            f"{loop.options.name}: under XLA, Sluice cannot differentiate a loop that pops from a "
            "list, as the gradient of a stock tf.while_loop does. Write the inner loop with "
            "sluice.while_loop, or call sluice.enable()."
        )


def _pops(operations: Iterable[tf.Operation]) -> bool:
    return any(op.type == "TensorListPopBack" or _pops(inner_operations(op)) for op in operations)
