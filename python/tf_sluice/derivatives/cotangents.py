"""Cotangents as sums of parts, so that reading one row costs one row and not the whole tensor."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.ir import graphs, rows, static


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Zero except for `values` at `indices` along `axis`. Repeated indices add up.

    `values` has the shape of `indices` followed by the shape of one row.
    """

    indices: tf.Tensor
    values: tf.Tensor
    axis: int = 0
    is_lookup: bool = False  # Users expect IndexedSlices, as from `tf.gather`.

    def flattened(self) -> "Rows":
        """The same rows with a vector of indices."""
        rank = self.indices.shape.rank
        if rank == 1:
            return self
        if rank is not None and self.values.shape[rank:].is_fully_defined():
            shape = [tf.size(self.indices), *self.values.shape[rank:]]
        else:
            shape = tf.concat(
                [[tf.size(self.indices)], tf.shape(self.values)[tf.rank(self.indices) :]], 0
            )
        values = tf.reshape(self.values, shape)
        if rank is not None:
            values.set_shape(tf.TensorShape([None]).concatenate(self.values.shape[rank:]))
        return dataclasses.replace(self, indices=tf.reshape(self.indices, [-1]), values=values)


Part: TypeAlias = tf.Tensor | Rows


def tensors_of(part: Part) -> list[tf.Tensor]:
    return [part.indices, part.values] if isinstance(part, Rows) else [part]


def mapped(part: Part, function: Callable[[tf.Tensor], tf.Tensor]) -> Part:
    if not isinstance(part, Rows):
        return function(part)
    return dataclasses.replace(part, indices=function(part.indices), values=function(part.values))


def as_part(gradient: tf.Tensor | tf.IndexedSlices) -> Part:
    if not isinstance(gradient, tf.IndexedSlices):
        return tf.convert_to_tensor(gradient)
    slices = internals.backprop_util.FlattenNestedIndexedSlices(gradient)
    return Rows(slices.indices, slices.values, is_lookup=True)


def as_gradient(parts: Sequence[Part], primal: tf.Tensor) -> tf.Tensor | tf.IndexedSlices | None:
    """The sum of `parts` as TensorFlow's gradient functions return it."""
    if not parts:
        return None
    if not all(isinstance(part, Rows) and part.is_lookup for part in parts):
        return total(parts, primal)
    joined = concatenate(parts)
    return tf.IndexedSlices(joined.values, joined.indices, tf.convert_to_tensor(shape_of(primal)))


def concatenate(parts: Sequence[Rows]) -> Rows:
    """One part with the rows of all, which lie along the same axis."""
    flat = [part.flattened() for part in parts]
    if len(flat) == 1:
        return flat[0]
    dtype = tf.int64 if any(part.indices.dtype == tf.int64 for part in flat) else tf.int32
    return Rows(
        tf.concat([tf.cast(part.indices, dtype) for part in flat], 0),
        tf.concat([part.values for part in flat], 0),
        flat[0].axis,
        all(part.is_lookup for part in flat),
    )


def total(parts: Sequence[Part], primal: tf.Tensor) -> tf.Tensor:
    """The sum of `parts` as one dense tensor or list."""
    dense = [part for part in parts if not isinstance(part, Rows)]
    result = None
    if dense:
        is_pair = len(dense) == 2 and dense[0].dtype != tf.variant
        result = tf.raw_ops.AddV2(x=dense[0], y=dense[1]) if is_pair else _add_n(dense)
    for part in parts:
        if not isinstance(part, Rows):
            continue
        if primal.dtype == tf.variant:
            result = _add_item(zeros_for(primal) if result is None else result, part)
        elif result is not None and part.axis == 0:
            flat = part.flattened()
            result = tf.tensor_scatter_nd_add(result, flat.indices[:, None], flat.values)
        else:
            spread = _spread(part, primal)
            result = spread if result is None else result + spread
    if result is None:
        return zeros_for(primal)
    if primal.dtype == tf.variant:
        internals.handle_data_util.copy_handle_data(primal, result)
    elif not result.shape.is_subtype_of(shape := spec_of(primal).shape):
        result = tf.raw_ops.Identity(input=result)  # Its other uses may admit other shapes.
        result.set_shape(shape)
    return result


def _add_n(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tensors[0] if len(tensors) == 1 else tf.raw_ops.AddN(inputs=tensors)


def _add_item(items: tf.Tensor, part: Rows) -> tf.Tensor:
    value = part.values
    before = item_of(items, part.indices, value)
    return rows.lists.tensor_list_set_item(items, part.indices, total([before, value], value))


def item_of(items: tf.Tensor, index: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """The cotangent of `like`, which is an item of the list whose cotangent is `items`."""
    shape = static.shape_of(like)
    item = rows.read_row(items, index, like, shape)
    if graphs.is_for_xla():
        return item
    # If it was overwritten by an item of another shape, its zeros have that shape.
    if like.dtype == tf.variant:
        return resized_like(item, like) if rows.is_list(like) else item
    if rows.element_spec(items).shape.is_fully_defined():
        return item
    flat, size = tf.reshape(item, [-1]), tf.cast(tf.reduce_prod(shape), tf.int32)
    padded = tf.pad(flat, [[0, tf.maximum(size - tf.size(flat), 0)]])
    item = tf.reshape(tf.slice(padded, [0], [size]), shape)
    item.set_shape(like.shape)
    return item


def resized_like(cotangent: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
    size = rows.lists.tensor_list_length(items)
    resized = tf.raw_ops.TensorListResize(input_handle=cotangent, size=size)
    internals.handle_data_util.copy_handle_data(items, resized)
    return resized


def _spread(part: Rows, primal: tf.Tensor) -> tf.Tensor:
    flat = part.flattened()
    summed = tf.math.unsorted_segment_sum(flat.values, flat.indices, shape_of(primal)[part.axis])
    return first_axis_to(summed, part.axis)


def first_axis_to(tensor: tf.Tensor, axis: int) -> tf.Tensor:
    if axis == 0:
        return tensor
    return tf.transpose(tensor, [*range(1, axis + 1), 0, *range(axis + 1, tensor.shape.rank)])


def is_differentiable(tensor: tf.Tensor) -> bool:
    if tensor.dtype == tf.resource:
        is_variable = internals.default_gradient.supports_default_grad(tensor)
        return is_variable and internals.backprop_util.IsTrainable(spec_of(tensor).dtype)
    if tensor.dtype == tf.variant:
        return internals.backprop_util.IsTrainable(tensor)
    return tensor.dtype.is_floating or tensor.dtype.is_complex


def spec_of(primal: tf.Tensor) -> tf.TensorSpec:
    """The type of a cotangent. That of a variable's handle has the type of its value."""
    return tf.TensorSpec(*internals.default_gradient.shape_and_dtype(primal))


def placeholder_for(primal: tf.Tensor) -> tf.Tensor:
    """A new input of the current graph, for a derivative of `primal`."""
    if primal.dtype != tf.resource:
        return graphs.placeholder(primal)
    spec = spec_of(primal)
    return graphs.placeholder_of(spec.dtype, spec.shape)


def shape_of(primal: tf.Tensor) -> list[int] | tf.Tensor:
    if primal.dtype != tf.resource:
        return static.shape_of(primal)
    shape = spec_of(primal).shape
    return shape.as_list() if shape.is_fully_defined() else tf.raw_ops.VariableShape(input=primal)


def shape_of_rows(primal: tf.Tensor, axis: int, leading: Sequence[int]) -> tf.Tensor:
    """The shape of `Rows.values`, for indices of the shape `leading`."""
    shape = tf.convert_to_tensor(shape_of(primal))
    return tf.concat([tf.constant(leading, shape.dtype), shape[:axis], shape[axis + 1 :]], 0)


def zeros_for(primal: tf.Tensor) -> tf.Tensor:
    if primal.dtype == tf.variant:
        zeros = tf.raw_ops.ZerosLike(x=primal)
        internals.handle_data_util.copy_handle_data(primal, zeros)
        return zeros
    spec = spec_of(primal)
    # Through the shape alone, so that a gradient need not keep the value.
    zeros = tf.zeros(shape_of(primal), spec.dtype)
    zeros.set_shape(spec.shape)
    return zeros
