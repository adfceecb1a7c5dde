"""Turns conditionals whose branches are a few small ops into selects."""

import functools

import numpy as np
import tensorflow as tf

from tf_sluice.ir import static
from tf_sluice.ir.constructs import IF_OPS
from tf_sluice.ir.effects import Effect, effect_of, holds_custom_gradient
from tf_sluice.ir.read import read_cond
from tf_sluice.ir.replay import apply_block
from tf_sluice.rewrites.outcome import (
    Declined,
    Facts,
    Rewritten,
    count_of,
    substitute,
)
from tf_sluice.rewrites.speculation import is_harmless

_MOST_OPS = 12
_MOST_ELEMENTS = 64
_LINEAR = frozenset(["Add", "AddV2", "Cast", "Const", "Identity", "Neg", "SelectV2", "Sub"])


def conds_to_selects(facts: Facts) -> Rewritten | Declined:
    """Computes both branches and picks one result, which XLA fuses with its neighbours.

    Requires: small pure branches that cannot fail or put NaN into a gradient.
    Costs: the work of the branch not taken.
    """
    conds = [op for op in facts.operations if op.type in IF_OPS]
    if not conds:
        return Declined("the body has no cond")
    fewest = facts.engine.fewest_selected_elements
    if fewest is not None:
        conds = [
            op for op in conds if any((t.shape.num_elements() or 0) >= fewest for t in op.outputs)
        ]
    if fewest is None or not conds:
        return Declined("on this engine a branch is cheaper than computing both sides")
    chosen = list(filter(_is_cheap_and_safe, conds))
    if not chosen:
        return Declined("the branches are costly, have effects or could fail")
    replacements = {op: functools.partial(_select, op) for op in chosen}
    return Rewritten(substitute(facts, replacements), count_of(chosen, "cond"))


def _select(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    selector, *arguments = inputs
    taken, other = (apply_block(branch, arguments) for branch in read_cond(op).branches)
    return [tf.where(selector, a, b) for a, b in zip(taken, other)]


def _is_cheap_and_safe(op: tf.Operation) -> bool:
    selector = op.inputs[0]
    if effect_of(op) != Effect.NONE or op.control_inputs or not op.outputs:
        return False
    if selector.dtype != tf.bool or selector.shape.rank != 0:
        return False
    operations = [inner for branch in read_cond(op).branches for inner in branch.operations()]
    results = [*op.outputs, *(t for inner in operations for t in inner.outputs)]
    return (
        sum(inner.type not in ("Const", "Identity") for inner in operations) <= _MOST_OPS
        and all(static.byte_size(t) and t.shape.num_elements() <= _MOST_ELEMENTS for t in results)
        and not holds_custom_gradient(op)
        and all(is_harmless(inner) and _has_constant_derivative(inner) for inner in operations)
    )


def _has_constant_derivative(op: tf.Operation) -> bool:
    """Otherwise an infinite operand on the side not taken would make the gradient NaN."""
    if op.type in _LINEAR or not any(t.dtype.is_floating or t.dtype.is_complex for t in op.outputs):
        return True
    factors = [tf.get_static_value(t) for t in op.inputs if t.op.type == "Const"]
    return op.type in ("Mul", "RealDiv") and bool(factors) and bool(np.all(np.isfinite(factors[0])))
