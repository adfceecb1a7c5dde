"""Makes the random draws of a compiled loop functions of the iteration, so that they can be redone.

XLA ignores the seeds of stateful random ops, so nobody can depend on the numbers that they give.
"""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.ir import emit, graphs
from tf_sluice.ir.constructs import CONSTRUCT_OPS, LOOP_OPS, Invariant, Loop
from tf_sluice.ir.counting import Counting
from tf_sluice.ir.effects import Effect, effect_of
from tf_sluice.ir.read import blocks_of, read_cond, read_loop
from tf_sluice.ir.tensor_map import TensorMap

# For each op: its stateless form, the position of that one's seed, and its result's attribute.
_STATELESS = {
    "RandomUniform": ("StatelessRandomUniform", 1, "dtype"),
    "RandomUniformInt": ("StatelessRandomUniformInt", 1, "dtype"),
    "RandomStandardNormal": ("StatelessRandomNormal", 1, "dtype"),
    "TruncatedNormal": ("StatelessTruncatedNormal", 1, "dtype"),
    "Multinomial": ("StatelessMultinomial", 2, "output_dtype"),
}
_LARGEST_SEED = 2**31 - 1


def with_repeatable_draws(op: tf.Operation) -> Loop:
    """The loop of `op`, which is changed first if XLA would have no room to save its draws."""
    loop = read_loop(op)
    if not loop.options.for_xla or not _draws(op) or emit.is_frozen(op):
        return loop
    with graphs.beside(op):
        if Counting(loop).compile_time_bound() is not None:
            return loop
        seed = tf.random.uniform([2], maxval=_LARGEST_SEED, dtype=tf.int32)
    _seed_loop(op, seed)
    return read_loop(op)


def _draws(op: tf.Operation) -> bool:
    if op.type not in CONSTRUCT_OPS or effect_of(op) < Effect.RANDOM:
        return op.type in _STATELESS
    blocks = blocks_of(op)[op.type in LOOP_OPS :]  # No gradient passes through a predicate.
    return any(_draws(inner) for block in blocks for inner in block.operations())


def _seed_loop(op: tf.Operation, seed: tf.Tensor) -> None:
    loop = read_loop(op)
    with loop.graph.as_default(), graphs.clear_control_inputs():
        inner = graphs.placeholder(seed)
        own = inner + tf.stack([0, loop.counter.current])
        replaced = _seed_operations(loop.body_operations(), own)
    carries = [dataclasses.replace(c, next=replaced.get(c.next, c.next)) for c in loop.carries]
    loop = dataclasses.replace(loop, carries=tuple(carries))
    emit.enlarge_loop(op, loop.plus(invariants=[Invariant(seed, inner)]))


def _seed_cond(op: tf.Operation, seed: tf.Tensor) -> None:
    cond, branches = read_cond(op), []
    for block in cond.branches:
        with block.graph.as_default(), graphs.clear_control_inputs():
            inner = graphs.placeholder(seed)
            replaced = _seed_operations(block.operations(), inner)
        outputs = tuple(replaced.get(t, t) for t in block.outputs)
        branches.append(dataclasses.replace(block, inputs=(*block.inputs, inner), outputs=outputs))
    inputs = (*cond.inputs, seed)
    emit.enlarge_cond(op, dataclasses.replace(cond, inputs=inputs, branches=tuple(branches)))


def _seed_operations(operations: Sequence[tf.Operation], seed: tf.Tensor) -> TensorMap[tf.Tensor]:
    """Gives each op that draws a seed of its own. Returns what replaces the draws' results."""
    replaced: TensorMap[tf.Tensor] = TensorMap()
    for k, op in enumerate(filter(_draws, operations)):
        own = seed + tf.constant([k, 0])
        if op.type in _STATELESS:
            replaced[op.outputs[0]] = _stateless(op, own)
            graphs.reroute(op.outputs[0], replaced[op.outputs[0]])
        else:
            own = tf.random.stateless_uniform([2], own, maxval=_LARGEST_SEED, dtype=tf.int32)
            (_seed_loop if op.type in LOOP_OPS else _seed_cond)(op, own)
    return replaced


def _stateless(draw: tf.Operation, seed: tf.Tensor) -> tf.Tensor:
    op_type, position, attribute = _STATELESS[draw.type]
    inputs = [*draw.inputs[:position], seed, *draw.inputs[position:]]
    names = [argument.name for argument in internals.op_def_registry.get(op_type).input_arg]
    arguments = dict(zip(names, inputs))
    if draw.type != "RandomUniformInt":  # Its limits decide.
        arguments[attribute] = draw.outputs[0].dtype
    result = getattr(tf.raw_ops, op_type)(**arguments)
    result.set_shape(draw.outputs[0].shape)
    return result
