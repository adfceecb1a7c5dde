"""A `Block` is a function seen as a slice of a graph that only ever grows.

Its ops are those between its inputs and its outputs and effects. Any tensor can be an input, so
cutting a computation in two copies nothing, and ops that nothing needs are never part of it.
"""

import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator
from typing import TypeVar

import tensorflow as tf

from tf_sluice.ir.tensor_map import TensorSet

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    graph: tf.Graph
    inputs: tuple[tf.Tensor, ...]
    outputs: tuple[tf.Tensor, ...]
    effects: tuple[tf.Operation, ...] = ()

    def operations(self) -> list[tf.Operation]:
        return operations_between(TensorSet(self.inputs), self.outputs, self.effects)


def operations_between(
    known: Container[tf.Tensor],
    outputs: Iterable[tf.Tensor],
    effects: Iterable[tf.Operation] = (),
    has_run: Callable[[tf.Operation], bool] = lambda op: False,
) -> list[tf.Operation]:
    """The ops that compute `outputs` and `effects` from `known`, each after all that it needs.

    An op that `has_run` is not followed through control edges, in either direction.
    """

    def is_pending(op: tf.Operation) -> bool:
        return not has_run(op) and not (op.outputs and all(t in known for t in op.outputs))

    def needs(op: tf.Operation) -> Iterator[tf.Operation]:
        yield from (t.op for t in op.inputs if t not in known)
        if not has_run(op):
            yield from filter(is_pending, op.control_inputs)

    roots = [*filter(is_pending, effects), *(t.op for t in outputs if t not in known)]
    ordered: list[tf.Operation] = []
    seen: set[tf.Operation] = set()
    # An explicit stack, because a body can be a chain of thousands of ops.
    stack: list[tuple[tf.Operation | None, Iterator[tf.Operation]]] = [(None, iter(roots))]
    while stack:
        op, pending = stack[-1]
        for needed in pending:
            if needed not in seen:
                seen.add(needed)
                stack.append((needed, needs(needed)))
                break
        else:
            stack.pop()
            if op is not None:
                ordered.append(op)
    return ordered


def dependents(operations: Iterable[tf.Operation], sources: Iterable[tf.Tensor]) -> TensorSet:
    """`sources` and every tensor that `operations` compute from them."""
    reached = TensorSet(sources)
    for op in operations:
        if any(t in reached for t in op.inputs):
            reached.update(op.outputs)
    return reached


def fixpoint(start: Iterable[T], grow: Callable[[frozenset[T]], Iterable[T]]) -> frozenset[T]:
    """The least superset of `start` to which `grow` adds nothing."""
    members = frozenset(start)
    while (grown := members.union(grow(members))) != members:
        members = grown
    return members


def skip_identities(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor that `tensor` merely renames."""
    while tf.is_symbolic_tensor(tensor) and tensor.op.type == "Identity" and is_plain(tensor.op):
        tensor = tensor.op.inputs[0]
    return tensor


def is_plain(op: tf.Operation) -> bool:
    """Whether an op means no more than its type, attributes and data inputs say."""
    return not op.control_inputs and not has_custom_gradient(op)


def has_custom_gradient(op: tf.Operation) -> bool:
    return op.type != "Const" and b"_gradient_op_type" in op._node_def


def attribute(op: tf.Operation, name: str, default: T) -> T:
    try:
        return op.get_attr(name)
    except ValueError:
        return default
