"""Copies a finished graph so that its loops get the rewrites that traced loops get."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_sluice import stage
from tf_sluice.ir import emit
from tf_sluice.ir.block import Block
from tf_sluice.ir.constructs import LOOP_OPS, Carry, Invariant
from tf_sluice.ir.read import read_loop
from tf_sluice.ir.replay import Replay
from tf_sluice.rewrites.simplify import copy_loop


def restage(block: Block, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Applies `block` to `arguments` in the current graph, with its outermost loops rewritten."""
    return _Restaging(zip(block.inputs, arguments)).run(block.outputs, block.effects)


class _Restaging(Replay):
    def copy(self, op: tf.Operation) -> None:
        if op.type not in LOOP_OPS:
            super().copy(op)
            return
        loop = read_loop(op)
        outer = lambda t: self.values[t] if t in self.values else tf.constant(0)
        carry = lambda c: Carry(outer(c.initial), c.current, c.next)
        invariant = lambda i: Invariant(self.values[i.outer], i.inner)
        loop = dataclasses.replace(
            loop,
            counter=carry(loop.counter),  # Its start is new if the op has no counter.
            limit=loop.limit and invariant(loop.limit),
            carries=tuple(map(carry, loop.carries)),
            invariants=tuple(map(invariant, loop.invariants)),
            options=dataclasses.replace(loop.options, stock_names=False),
        )
        with tf.control_dependencies(self.copies_of(op.control_inputs)):
            copied, rekey = copy_loop(loop)
            finals = stage.run_loop(copied)
        rekey(finals)
        with tf.control_dependencies([finals[loop.counter.current]]):
            results = [
                tf.identity(finals.get(inner, self.values[tensor]))
                for inner, tensor in zip(emit.positions_of(op), op.inputs)
            ]
        self.stand_in(op, results)
