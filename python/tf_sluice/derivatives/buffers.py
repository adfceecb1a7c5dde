"""A fixed number of slots for one tensor of a loop's state.

A buffer is a list, whose slots hold references and may differ in shape. Under XLA it is a dense
tensor, which is updated in place, can leave a compiled function, and can be kept in another buffer.
"""

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.derivatives import cotangents
from tf_sluice.derivatives.graph_machine import with_row
from tf_sluice.ir import rows


def new(like: tf.Tensor, initial: tf.Tensor, slots: int, for_xla: bool) -> tf.Tensor:
    """A buffer for the inner tensor `like`, whose outer value or variable is `initial`."""
    if not for_xla:
        return rows.lists.tensor_list_reserve(like.shape, slots, like.dtype)
    if like.dtype == tf.variant:
        like = initial = _stacked(initial, like)
    shape = cotangents.shape_of(initial)
    buffer = tf.zeros(tf.concat([[slots], tf.cast(shape, tf.int32)], 0), like.dtype)
    buffer.set_shape(tf.TensorShape([slots]).concatenate(like.shape))
    return buffer


def write(buffer: tf.Tensor, slot: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    if buffer.dtype == tf.variant:
        return rows.lists.tensor_list_set_item(buffer, tf.cast(slot, tf.int32), value)
    return with_row(buffer, slot, _stacked(value, value) if value.dtype == tf.variant else value)


def read(buffer: tf.Tensor, slot: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    if buffer.dtype == tf.variant or like.dtype != tf.variant:
        return rows.read_row(buffer, tf.cast(slot, tf.int32), like)
    return rows.as_list(rows.read_row(buffer, slot))


def _stacked(items: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    element = internals.handle_data_util.get_handle_data(like).shape_and_type[0]
    shape = tf.TensorShape(element.shape)
    return rows.lists.tensor_list_stack(items, tf.as_dtype(element.dtype), element_shape=shape)
