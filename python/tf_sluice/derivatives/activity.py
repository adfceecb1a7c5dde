"""Which tensors a derivative has to visit: those that vary with a source and reach a result."""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.derivatives.cotangents import is_differentiable
from tf_sluice.ir.block import Block, fixpoint
from tf_sluice.ir.constructs import CONSTRUCT_OPS, LOOP_OPS, Loop
from tf_sluice.ir.read import blocks_of
from tf_sluice.ir.tensor_map import TensorSet


def blocks_gradient(op: tf.Operation) -> bool:
    """Whether `op` is declared to have no derivative. A missing one is an error only if needed."""
    try:
        return internals.ops.get_gradient_function(op) is None
    except LookupError:
        return False


def varying(operations: Sequence[tf.Operation], sources: Iterable[tf.Tensor]) -> TensorSet:
    """`sources`, and the tensors that depend on them differentiably."""
    found = TensorSet(sources)
    for op in operations:
        if any(t in found for t in op.inputs) and not blocks_gradient(op):
            found.update(filter(is_differentiable, op.outputs))
    return found


def varying_in_loop(loop: Loop, sources: Iterable[tf.Tensor]) -> TensorSet:
    """The inner tensors that depend on the given inner inputs in some iteration."""
    operations, given = loop.body_operations(), TensorSet(sources)

    def spread(carries: Iterable) -> TensorSet:
        return varying(operations, [*given, *(c.current for c in carries)])

    def grow(carries: frozenset) -> list:
        found = spread(carries)
        return [c for c in loop.carries if c.next in found]

    return spread(fixpoint([], grow))


def reaching(operations: Sequence[tf.Operation], results: Iterable[tf.Tensor]) -> TensorSet:
    """`results`, and the tensors on which they depend differentiably."""
    found = TensorSet(results)
    for op in reversed(operations):
        used = [k for k, t in enumerate(op.outputs) if t in found]
        if not used or blocks_gradient(op):
            continue
        if op.type in CONSTRUCT_OPS:
            inputs = [op.inputs[k] for k in inputs_reaching(op, frozenset(used))]
        else:
            inputs = op.inputs
        found.update(filter(is_differentiable, inputs))
    return found


def inputs_reaching(op: tf.Operation, outputs: frozenset[int]) -> frozenset[int]:
    """The positions of the inputs of a construct on which the given outputs depend."""
    blocks = blocks_of(op)
    # Enlarging an op replaces its blocks, so answers kept with them never go stale.
    answers = vars(blocks[-1]).setdefault("_inputs_reaching", {})
    if outputs not in answers:
        if op.type in LOOP_OPS:
            operations = blocks[1].operations()
            grow = lambda known: _arguments_reaching(blocks[1], operations, known)
            answers[outputs] = fixpoint(outputs, grow)
        else:
            answers[outputs] = frozenset(
                1 + k for b in blocks for k in _arguments_reaching(b, b.operations(), outputs)
            )
    return answers[outputs]


def _arguments_reaching(
    block: Block, operations: Sequence[tf.Operation], outputs: Iterable[int]
) -> list[int]:
    found = reaching(operations, [block.outputs[k] for k in outputs])
    return [k for k, t in enumerate(block.inputs) if t in found]
