"""Rewrites a construct for speed and adds it to the current graph."""

import tensorflow as tf

from tf_sluice import rewrites
from tf_sluice.ir import emit
from tf_sluice.ir.constructs import Cond, Finals, Loop


def run_loop(loop: Loop) -> Finals:
    """The value that each carry of `loop`, the counter included, has after it."""
    outcome = rewrites.rewrite_loop(loop, run_loop)
    op, finals = emit.emit_loop(outcome.loop)
    emit.add_notes(op, outcome.notes)
    return outcome.finish(finals)


def run_cond(cond: Cond) -> list[tf.Tensor]:
    """The outputs of the branch that `cond` selects."""
    op = emit.emit_cond(cond)
    if cond.options.stock_names or not tf.inside_function():
        # These let a Session fetch one output alone, or wait for it alone.
        return [tf.identity(t) for t in op.outputs]
    return list(op.outputs)
