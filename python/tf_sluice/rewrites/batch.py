"""Multiplies the scanned inputs of all iterations in one product before the loop."""

import dataclasses
import functools
import itertools

import tensorflow as tf

from tf_sluice.ir import rows
from tf_sluice.ir.block import is_plain
from tf_sluice.rewrites import budget
from tf_sluice.rewrites.outcome import Declined, Facts, Replacement, Rewritten, count_of, substitute
from tf_sluice.rewrites.sequence import Sequences, times_matrix

# A product with this many rows is efficient already.
_MOST_ROWS = 64


@dataclasses.dataclass(frozen=True, eq=False)
class _SplitProduct:
    """`concat(pieces, 1) @ matrix`, where some of the pieces are scanned."""

    op: tf.Operation
    pieces: list[tf.Tensor]


class Plan:
    def __init__(self, facts: Facts) -> None:
        self.products: list[tf.Operation] = []
        self.splits: list[_SplitProduct] = []
        candidates = list(filter(_is_worth_batching, facts.operations))
        if not candidates:
            return
        self.sequences = sequences = Sequences(facts)
        for op in candidates:
            if op.outputs[0] in sequences.scanned:
                self.products.append(op)
                continue
            pieces = _concatenated(op) if op.inputs[1] in sequences.fixed else []
            if any(piece in sequences.scanned for piece in pieces):
                self.splits.append(_SplitProduct(op, pieces))

    def held(self) -> list[tf.Tensor]:
        """The tensors of which all iterations' values would exist at once."""
        if not self.products and not self.splits:
            return []
        scanned = [op.outputs[0] for op in self.products]
        scanned += [piece for split in self.splits for piece in split.pieces]
        return [*self.sequences.ancestry(scanned), *(s.op.outputs[0] for s in self.splits)]


def batch_scanned_work(facts: Facts) -> Rewritten | Declined:
    """Replaces `x[t] @ W` by a row of `x @ W`, also as part of `concat([x[t], h]) @ W`.

    Requires: a counted loop, and an invariant `W`.
    Costs: the products of all iterations, within the budget.
    """
    if refusal := budget.refusal(facts):
        return refusal
    plan = Plan(facts)
    if not (held := plan.held()):
        return Declined("no small product depends on scanned inputs alone")
    if not budget.fits(facts, held):
        return budget.OVER_BUDGET
    counter = facts.loop.counter.current
    replacements: dict[tf.Operation, Replacement] = {
        op: functools.partial(_read, plan.sequences.of(op.outputs[0]), counter)
        for op in plan.products
    }
    replacements.update((s.op, _split(s, plan.sequences, counter)) for s in plan.splits)
    return Rewritten(substitute(facts, replacements), count_of(list(replacements), "product"))


def _is_worth_batching(op: tf.Operation) -> bool:
    if op.type != "MatMul" or not is_plain(op) or op.get_attr("transpose_a"):
        return False
    left, right = op.inputs
    # With these sizes known, the product cannot fail when there are no iterations.
    if left.shape.rank != 2 or left.shape[1] is None or not right.shape.is_fully_defined():
        return False
    return left.shape[0] is None or left.shape[0] <= _MOST_ROWS


def _concatenated(product: tf.Operation) -> list[tf.Tensor]:
    concat = product.inputs[0].op
    if concat.type != "ConcatV2" or not is_plain(concat):
        return []
    *pieces, axis = concat.inputs
    is_sized = all(piece.shape.rank == 2 and piece.shape[1] for piece in pieces)
    return pieces if is_sized and tf.get_static_value(axis) in (1, -1) else []


def _read(values: tf.Tensor, counter: tf.Tensor, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    return [rows.read_row(values, counter)]


def _split(split: _SplitProduct, sequences: Sequences, counter: tf.Tensor) -> Replacement:
    """Builds the scanned pieces' share of the product. The body adds that of the others."""
    transpose = split.op.get_attr("transpose_b")
    is_scanned = lambda k: split.pieces[k] in sequences.scanned
    runs = [list(run) for _, run in itertools.groupby(range(len(split.pieces)), is_scanned)]
    widths = [sum(split.pieces[k].shape[1] for k in run) for run in runs]
    matrices = tf.split(sequences.outer_value(split.op.inputs[1]), widths, int(transpose))
    ahead = tf.add_n(
        [
            times_matrix(_join([sequences.of(split.pieces[k]) for k in run]), matrix, transpose)
            for run, matrix in zip(runs, matrices)
            if is_scanned(run[0])
        ]
    )

    def replacement(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        pieces, result = inputs[0].op.inputs, rows.read_row(ahead, counter)
        for run, matrix in zip(runs, matrices):
            if not is_scanned(run[0]):
                result += tf.matmul(_join([pieces[k] for k in run]), matrix, transpose_b=transpose)
        return [result]

    return replacement


def _join(pieces: list[tf.Tensor]) -> tf.Tensor:
    return pieces[0] if len(pieces) == 1 else tf.concat(pieces, -1)
