"""Forward mode through a call of a `tf.function` that holds one of Sluice's loops.

TensorFlow would differentiate the function's gradient, and so keep every iteration. Here a second
function computes the tangents in constant memory. That runs the first one's ops again, so functions
with side effects or random draws are left to TensorFlow.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.derivatives import cotangents, registration
from tf_sluice.derivatives.forward import block_tangents
from tf_sluice.derivatives.tangents import zero_tangent
from tf_sluice.ir import functions, graphs
from tf_sluice.ir.block import Block
from tf_sluice.ir.constructs import CONSTRUCT_OPS, LOOP_OPS
from tf_sluice.ir.effects import Effect, inner_operations, strongest
from tf_sluice.ir.replay import Replay
from tf_sluice.ir.tensor_map import TensorMap

Call = Callable[[Any, list[tf.Tensor], list[tf.Tensor]], Any]


def with_forward_mode(stock_call: Call) -> Call:
    """Wraps the method through which every concrete function is called."""
    could_record = internals.record.could_possibly_record

    @functools.wraps(stock_call)
    def call(
        function: Any, tensor_inputs: list[tf.Tensor], captured_inputs: list[tf.Tensor]
    ) -> Any:
        if not could_record() or not _applies(function, [*tensor_inputs, *captured_inputs]):
            return stock_call(function, tensor_inputs, captured_inputs)
        arguments, split = [*tensor_inputs, *captured_inputs], len(tensor_inputs)
        for variable in function.graph.variables:
            internals.resource_variable_ops.variable_accessed(variable)
        hidden = list(map(_for_tapes_only, arguments))
        result = stock_call(function, hidden[:split], hidden[split:])
        leaves = tf.nest.flatten(result, expand_composites=True)
        primals = [t for t in leaves if t is not None]
        with internals.record.stop_recording():
            outputs = list(map(tf.identity, primals))
        internals.record.record_operation(
            "Call",
            outputs,
            [*arguments, *primals],
            lambda *gradients: [*[None] * len(arguments), *gradients],
            functools.partial(_call_tangents, function, arguments, len(outputs)),
        )
        remaining = iter(outputs)
        leaves = [None if t is None else next(remaining) for t in leaves]
        return tf.nest.pack_sequence_as(result, leaves, expand_composites=True)

    return call


def _for_tapes_only(tensor: tf.Tensor) -> tf.Tensor:
    """`tensor` under a name that no accumulator watches."""
    if not internals.forwardprop_util.pack_tangents([tensor]).tangents:
        return tensor
    with internals.record.stop_recording():
        alias = tf.identity(tensor)
    internals.record.record_operation_backprop_only(
        "Identity", [alias], [tensor], lambda gradient: [gradient]
    )
    return alias


def _applies(function: Any, arguments: Sequence[tf.Tensor]) -> bool:
    if not internals.forwardprop_util.pack_tangents(arguments).tangents:
        return False
    if not hasattr(function, "_sluice_tangents"):
        operations = function.graph.get_operations()
        leaves = tf.nest.flatten(function.graph.structured_outputs, expand_composites=True)
        is_plain = all(t is None or isinstance(t, tf.Tensor) for t in leaves)
        is_repeatable = is_plain and strongest(operations) <= Effect.CHECKS
        function._sluice_tangents = {} if _holds_loop(operations) and is_repeatable else None
    return function._sluice_tangents is not None


def _holds_loop(operations: Iterable[tf.Operation]) -> bool:
    return any(
        (op.type in LOOP_OPS and (op.type.startswith("Sluice") or hasattr(op, "_sluice_blocks")))
        or (op.type in CONSTRUCT_OPS | functions.CALL_OPS and _holds_loop(inner_operations(op)))
        for op in operations
    )


def _call_tangents(
    function: Any, arguments: Sequence[tf.Tensor], count: int, *tangents: Any
) -> Sequence[tf.Tensor | None]:
    graph = tf.compat.v1.get_default_graph()
    if isinstance(graph, graphs.InnerGraph) and graph.hides_from_accumulators():
        return [None] * count
    given = {
        k: tangent
        for k, (t, tangent) in enumerate(zip(arguments, tangents))
        if tangent is not None
        and cotangents.is_differentiable(function.graph.inputs[k])
        and not registration.is_filler(tangent)
    }
    if count not in function._sluice_tangents:
        attrs = function.function_def.attr
        is_compiled = "_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b
        function._sluice_tangents[count] = tf.function(
            functools.partial(_trace_tangents, function.graph, count),
            autograph=False,
            jit_compile=is_compiled or None,
            reduce_retracing=True,
        )
    return function._sluice_tangents[count](list(arguments), given)


def _trace_tangents(
    graph: Any, count: int, arguments: Sequence[tf.Tensor], given: dict[int, tf.Tensor]
) -> list[tf.Tensor | None]:
    tangents = TensorMap((arguments[k], tangent) for k, tangent in given.items())
    replay = Replay(zip(graph.inputs, arguments), inlines=lambda op: op.type in functions.CALL_OPS)
    outputs = replay.run(graph.outputs[:count])
    block = Block(tf.compat.v1.get_default_graph(), tuple(arguments), tuple(outputs))
    positions = [k for k, t in enumerate(outputs) if cotangents.is_differentiable(t)]
    found = dict(
        zip(positions, block_tangents(block, tangents, positions, registration.reverse_rule))
    )
    return [
        zero_tangent(t) if k in found and found[k] is None else found.get(k)
        for k, t in enumerate(outputs)
    ]
