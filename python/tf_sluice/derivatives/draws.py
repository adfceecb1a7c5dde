"""Makes the random draws of a compiled loop functions of the iteration, so that they can be redone.

XLA ignores the seeds of stateful random ops, so nobody can depend on the numbers that they give.
"""

import dataclasses

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.ir import emit, graphs
from tf_sluice.ir.constructs import Invariant, Loop
from tf_sluice.ir.counting import Counting
from tf_sluice.ir.effects import Effect, effect_of
from tf_sluice.ir.read import read_loop
from tf_sluice.ir.tensor_map import TensorMap

# For each op: its stateless form, the position of that one's seed, and its result's attribute.
_STATELESS = {
    "RandomUniform": ("StatelessRandomUniform", 1, "dtype"),
    "RandomUniformInt": ("StatelessRandomUniformInt", 1, "dtype"),
    "RandomStandardNormal": ("StatelessRandomNormal", 1, "dtype"),
    "TruncatedNormal": ("StatelessTruncatedNormal", 1, "dtype"),
    "Multinomial": ("StatelessMultinomial", 2, "output_dtype"),
}


def with_repeatable_draws(op: tf.Operation) -> Loop:
    """The loop of `op`, which is changed first if XLA would have no room to save its draws."""
    loop = read_loop(op)
    if not loop.options.for_xla or effect_of(op) < Effect.RANDOM or emit.is_frozen(op):
        return loop
    draws = [inner for inner in loop.body_operations() if inner.type in _STATELESS]
    with graphs.beside(op):
        if not draws or Counting(loop).compile_time_bound() is not None:
            return loop
        key = tf.random.uniform([], maxval=2**31 - 1, dtype=tf.int32)
    with loop.graph.as_default(), graphs.clear_control_inputs():
        inner_key = graphs.placeholder(key)
        replaced = TensorMap(
            (draw.outputs[0], _stateless(draw, tf.stack([inner_key + k, loop.counter.current])))
            for k, draw in enumerate(draws)
        )
    for old, new in replaced.items():
        graphs.reroute(old, new)
    carries = [dataclasses.replace(c, next=replaced.get(c.next, c.next)) for c in loop.carries]
    loop = dataclasses.replace(loop, carries=tuple(carries))
    emit.enlarge_loop(op, loop.plus(invariants=[Invariant(key, inner_key)]))
    return read_loop(op)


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
