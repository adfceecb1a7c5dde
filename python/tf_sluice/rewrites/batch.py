"""Multiplies the scanned inputs of all iterations in one product before the loop."""

import functools
import itertools

import tensorflow as tf

from tf_sluice.ir import rows
from tf_sluice.ir.block import is_plain
from tf_sluice.rewrites import budget
from tf_sluice.rewrites.outcome import Declined, Facts, Replacement, Rewritten, count_of, substitute
from tf_sluice.rewrites.sequence import Sequences


def split_products(facts: Facts) -> Rewritten | Declined:
    """Turns `concat([x[t], h]) @ W` into `x[t] @ W1 + h @ W2`.

    The first term can then be batched, and needs no gradient when `x` does not.
    """
    candidates = {
        op: pieces
        for op in facts.operations
        if (pieces := _concatenated(op)) and _is_worth_splitting(op, facts)
    }
    sequences = Sequences(facts) if candidates else None
    replacements = {
        op: _split(op, pieces, sequences)
        for op, pieces in candidates.items()
        if sequences
        and op.inputs[1] in sequences.fixed
        and len({piece in sequences.scanned for piece in pieces}) == 2
    }
    if not replacements:
        return Declined("no product that is worth splitting joins scanned inputs with state")
    return Rewritten(substitute(facts, replacements), count_of(list(replacements), "product"))


def _concatenated(op: tf.Operation) -> list[tf.Tensor]:
    """The pieces of the left operand of a product, if it is a concatenation of columns."""
    if not _is_sized_product(op) or op.inputs[0].op.type != "ConcatV2":
        return []
    *pieces, axis = op.inputs[0].op.inputs
    is_sized = all(piece.shape.rank == 2 and piece.shape[1] for piece in pieces)
    is_columns = is_plain(op.inputs[0].op) and tf.get_static_value(axis) in (1, -1)
    return pieces if is_sized and is_columns else []


def _is_worth_splitting(op: tf.Operation, facts: Facts) -> bool:
    height = op.inputs[0].shape[0] or 0
    return height >= facts.engine.fewest_split_rows or _is_worth_batching(op, facts)


def _split(op: tf.Operation, pieces: list[tf.Tensor], sequences: Sequences) -> Replacement:
    transpose = op.get_attr("transpose_b")
    is_scanned = lambda k: pieces[k] in sequences.scanned
    runs = [list(run) for _, run in itertools.groupby(range(len(pieces)), is_scanned)]
    widths = [sum(pieces[k].shape[1] for k in run) for run in runs]
    matrices = tf.split(sequences.outer_value(op.inputs[1]), widths, int(transpose))

    def replacement(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        groups = ([inputs[0].op.inputs[k] for k in run] for run in runs)
        lefts = (group[0] if len(group) == 1 else tf.concat(group, 1) for group in groups)
        terms = (tf.matmul(a, b, transpose_b=transpose) for a, b in zip(lefts, matrices))
        return [functools.reduce(tf.add, terms)]

    return replacement


class Plan:
    def __init__(self, facts: Facts) -> None:
        self.products = [op for op in facts.operations if _is_worth_batching(op, facts)]
        self.demand = budget.Demand()
        if self.products:
            self.sequences = Sequences(facts)
            self.products = [op for op in self.products if op.outputs[0] in self.sequences.scanned]
            held = self.sequences.ancestry([op.outputs[0] for op in self.products])
            self.demand = budget.Demand(list(held), [op.inputs[1] for op in self.products])


def batch_scanned_work(facts: Facts) -> Rewritten | Declined:
    """Replaces `f(x[t]) @ W` by a row of `f(x) @ W`.

    Requires: a counted loop, and an invariant `W`.
    Costs: the products of all iterations, within the budget.
    """
    if refusal := budget.refusal(facts):
        return refusal
    plan = Plan(facts)
    if not plan.products:
        return Declined("no product of few rows depends on scanned inputs alone")
    if not plan.demand.fits(facts):
        return budget.OVER_BUDGET
    counter = facts.loop.counter.current
    replacements = {
        op: functools.partial(_read, plan.sequences.of(op.outputs[0]), counter)
        for op in plan.products
    }
    return Rewritten(substitute(facts, replacements), count_of(plan.products, "product"))


def _is_sized_product(op: tf.Operation) -> bool:
    """With these sizes known, a product cannot fail when there are no iterations."""
    if op.type != "MatMul" or not is_plain(op) or op.get_attr("transpose_a"):
        return False
    left, right = op.inputs
    return left.shape.rank == 2 and left.shape[1] is not None and right.shape.is_fully_defined()


def _is_worth_batching(op: tf.Operation, facts: Facts) -> bool:
    if not _is_sized_product(op):
        return False
    height, elements = op.inputs[0].shape[0], op.inputs[1].shape.num_elements()
    most = facts.engine.most_batched_rows
    is_short = most is None or (height is not None and height <= most)
    return is_short and elements >= facts.engine.fewest_batched_elements


def _read(values: tf.Tensor, counter: tf.Tensor, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    return [rows.read_row(values, counter)]
