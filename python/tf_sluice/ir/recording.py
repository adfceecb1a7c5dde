"""Shows constructs and copied ops to the gradient tapes and accumulators that are active."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import tf_internals as internals


class Rules:
    """Filled in by `derivatives`, whose rules emit constructs and so depend on this package."""

    # Records that the outputs of an op at these positions depend on its inputs.
    record: Callable[[tf.Operation, Sequence[int]], None]
    # The gradient function for `tf.gradients`.
    gradient: Callable[..., list[Any]]
    # The converter for `tf.vectorized_map`, from `batching`.
    batch: Callable[[Any], Any]


def record_construct(op: tf.Operation, positions: Sequence[int] | None = None) -> None:
    if internals.record.could_possibly_record():
        Rules.record(op, range(len(op.outputs)) if positions is None else positions)


def record_copy(op: tf.Operation) -> None:
    """Does for a plain op what TensorFlow's generated op functions do after they create one."""
    if op.inputs and op.outputs and internals.record.could_possibly_record():
        names = [attr.name for attr in op.graph.op_def_for_type(op.type).attr]
        attrs = tuple(item for name in names for item in (name, op.get_attr(name)))
        internals.backprop.record_gradient(op.type, op.inputs, attrs, op.outputs)
