"""Describes a call's arguments, so that equal descriptions are sure to select the same trace."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sluice import tf_internals as internals

EagerTensor = internals.ops.EagerTensor
_Variable = internals.resource_variable_ops.ResourceVariable

LITERALS: frozenset[type] = frozenset([bool, int, float, str, bytes, type(None)])
# A signature turns the others into tensors. They are then data, which must not be kept.
FLAGS: frozenset[type] = frozenset([bool, type(None)])
# Their trace types depend on what they point to.
_HANDLES = frozenset([tf.resource.as_datatype_enum, tf.variant.as_datatype_enum])


class UnknownArgumentError(Exception):
    """Only TensorFlow knows what an argument of this kind is traced as."""


def describe(
    values: Iterable[Any], literals: frozenset[type], leaves: list[Any]
) -> tuple[Hashable, ...]:
    """Also appends to `leaves` the tensors, arrays and variable handles in `values`."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is EagerTensor and (dtype := value._datatype_enum()) not in _HANDLES:
            parts.append((dtype, value._shape_tuple()))
            leaves.append(value)
        elif kind in literals:
            parts.append((kind, value))
        elif kind is list or kind is tuple:
            parts.append((kind, describe(value, literals, leaves)))
        elif kind is dict:
            parts.append((kind, tuple(value), describe(value.values(), literals, leaves)))
        elif kind is np.ndarray and value.dtype.kind in "biufc":
            parts.append((kind, value.dtype, value.shape))
            leaves.append(value)
        elif kind is _Variable and type(value.handle) is EagerTensor:
            parts.append((kind, value.handle._id))
            leaves.append(value.handle)
        else:
            raise UnknownArgumentError
    return tuple(parts)


def distinct_tensors(leaves: Iterable[Any]) -> list[tf.Tensor]:
    """The values of `leaves`, as objects that can be told apart. Handles may repeat."""
    tensors: list[tf.Tensor] = []
    seen: set[int] = set()
    for tensor in map(tf.convert_to_tensor, leaves):
        is_repeat = id(tensor) in seen and tensor.dtype != tf.resource
        tensors.append(tensor._copy_to_device(tensor.device) if is_repeat else tensor)
        seen.add(id(tensor))
    return tensors


def substitute(value: Any, leaves: Iterator[tf.Tensor]) -> Any:
    """A described `value` with other leaves."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(substitute(item, leaves) for item in value)
    if kind is dict:
        return {key: substitute(item, leaves) for key, item in value.items()}
    if kind in LITERALS:
        return value
    leaf = next(leaves)
    return value if kind is _Variable else leaf
