"""Forward mode: a construct gains a tangent beside each value that needs one.

The op is enlarged in place, so its effects still happen once and a loop keeps only its carries.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_sluice.derivatives import activity, cotangents, history
from tf_sluice.derivatives.backpropagation import Rule
from tf_sluice.derivatives.tangents import Tangents, output_tangents, zero_tangent
from tf_sluice.ir import emit, functions, graphs
from tf_sluice.ir.block import Block, has_custom_gradient, skip_identities
from tf_sluice.ir.constructs import CONSTRUCT_OPS, LOOP_OPS, Carry, Invariant
from tf_sluice.ir.read import blocks_of, read_cond, read_loop
from tf_sluice.ir.replay import Replay
from tf_sluice.ir.tensor_map import TensorMap, TensorSet


def forward_rule(
    op: tf.Operation, given: Tangents, positions: Sequence[int], reverse: Rule
) -> Tangents:
    """The tangents of the outputs of a construct at `positions`, from those of its inputs."""
    reaching = activity.inputs_reaching(op, frozenset(positions))
    sources = {k: t for k, t in enumerate(given) if t is not None and k in reaching}
    if not sources:
        return [None] * len(positions)
    if op.type in LOOP_OPS:
        return _loop_tangents(op, sources, reaching, positions, reverse)
    return _cond_tangents(op, sources, positions, reverse)


def _loop_tangents(
    op: tf.Operation,
    sources: dict[int, tf.Tensor],
    reaching: frozenset[int],
    positions: Sequence[int],
    reverse: Rule,
) -> Tangents:
    loop, body = read_loop(op), blocks_of(op)[1]
    given = TensorMap((body.inputs[k], tangent) for k, tangent in sources.items())
    varying = activity.varying_in_loop(loop, given)
    needed = TensorSet(body.inputs[k] for k in reaching if body.inputs[k] in varying)
    carried = [c for c in loop.carries if c.current in needed]
    with graphs.beside(op):
        for carry in carried:
            if carry.current not in given:
                given[carry.current] = zero_tangent(carry.initial)
    with graphs.building(loop.graph, order_effects=False):
        inner = TensorMap((t, cotangents.placeholder_for(t)) for t in needed)
        block, found = _push(body, inner, _places(body, carried), reverse)
        nexts = [_or_zero(t, block.outputs[k]) for t, k in zip(found, _places(body, carried))]
    following = TensorMap(zip(block.inputs, block.outputs))
    fixed = [Invariant(given[t], inner[t]) for t in loop.outer_values() if t in inner]
    enlarged = dataclasses.replace(
        loop,
        counter=dataclasses.replace(
            loop.counter, next=following.get(loop.counter.current, loop.counter.next)
        ),
        carries=tuple(dataclasses.replace(c, next=following[c.current]) for c in loop.carries),
        effects=block.effects,
    ).plus([Carry(given[c.current], inner[c.current], t) for c, t in zip(carried, nexts)], fixed)
    enlarged = enlarged.plus(invariants=_new_captures(loop.graph, enlarged.inputs(), nexts))
    finals = history.enlarge(op, enlarged)
    results = TensorMap((c.current, finals[inner[c.current]]) for c in carried)
    return [results.get(body.inputs[k], given.get(body.inputs[k], None)) for k in positions]


def _places(body: Block, carries: Sequence[Carry]) -> list[int]:
    places = TensorMap((t, k) for k, t in enumerate(body.inputs))
    return [places[c.current] for c in carries]


def _cond_tangents(
    op: tf.Operation, sources: dict[int, tf.Tensor], positions: Sequence[int], reverse: Rule
) -> Tangents:
    cond, pushed = read_cond(op), []
    for branch in cond.branches:
        with graphs.building(branch.graph, order_effects=False):
            primals = [branch.inputs[k - 1] for k in sources]
            inner = TensorMap((t, cotangents.placeholder_for(t)) for t in primals)
            block, found = _push(branch, inner, positions, reverse)
        inputs = (*block.inputs, *(inner[t] for t in primals))
        pushed.append((dataclasses.replace(block, inputs=inputs), found))
    columns = [k for k in range(len(positions)) if any(found[k] is not None for _, found in pushed)]
    if not columns:
        return [None] * len(positions)
    blocks, captures = [], []
    for block, found in pushed:
        with graphs.building(block.graph, order_effects=False):
            added = [_or_zero(found[k], block.outputs[positions[k]]) for k in columns]
        blocks.append(dataclasses.replace(block, outputs=(*block.outputs, *added)))
        captures += _new_captures(block.graph, TensorSet(block.inputs), added)
    for k, block in enumerate(blocks):
        with block.graph.as_default():
            own = [
                c.inner if c.inner.graph is block.graph else graphs.placeholder(c.inner)
                for c in captures
            ]
        blocks[k] = dataclasses.replace(block, inputs=(*block.inputs, *own))
    inputs = (*cond.inputs, *sources.values(), *(c.outer for c in captures))
    count = len(op.outputs)
    emit.enlarge_cond(op, dataclasses.replace(cond, inputs=inputs, branches=tuple(blocks)))
    results = dict(zip(columns, op.outputs[count:]))
    return [results.get(k) for k in range(len(positions))]


def _or_zero(tangent: tf.Tensor | None, primal: tf.Tensor) -> tf.Tensor:
    if tangent is not None:
        return graphs.local(tangent)
    is_undefined = skip_identities(primal).op.type in ("FakeParam", "OptionalNone")
    return primal if is_undefined else zero_tangent(primal)


def _new_captures(
    graph: tf.Graph, known: TensorSet, results: Iterable[tf.Tensor]
) -> list[Invariant]:
    """The outer tensors that custom gradients have brought into `results`."""
    block = Block(graph, tuple(known), tuple(results))
    used = TensorSet(t for op in block.operations() if op.type == "Placeholder" for t in op.outputs)
    return [
        i for i in graphs.captures_of(graph, TensorMap((t, t) for t in known)) if i.inner in used
    ]


def _push(
    block: Block, given: TensorMap[tf.Tensor], positions: Sequence[int], reverse: Rule
) -> tuple[Block, Tangents]:
    """An equivalent of `block`, and the tangents of some of its outputs. Appends to its graph."""
    block = _with_own_constructs(block, given, positions)
    return block, block_tangents(block, given, positions, reverse)


def block_tangents(
    block: Block, given: TensorMap[tf.Tensor], positions: Sequence[int], reverse: Rule
) -> Tangents:
    """The tangents of some outputs of a block that has no calls and shares no constructs."""
    operations, results = block.operations(), [block.outputs[k] for k in positions]
    needed = activity.reaching(operations, results)
    tangents = TensorMap(given.items())
    # An op without a gradient is an error only if no custom gradient hides it.
    failures: TensorMap[LookupError] = TensorMap()
    for op in operations:
        used = [k for k, t in enumerate(op.outputs) if t in needed]
        inputs = [tangents.get(t, None) for t in op.inputs]
        if not used or activity.blocks_gradient(op):
            continue
        failed = [failures[t] for t in op.inputs if t in failures]
        if failed and not has_custom_gradient(op):
            failures.update((t, failed[0]) for t in op.outputs)
        elif any(t is not None for t in inputs):
            with tf.name_scope(f"{op.name}_tangent"), op.graph._original_op(op):
                try:
                    if op.type in CONSTRUCT_OPS:
                        found = forward_rule(op, inputs, used, reverse)
                    else:
                        every = output_tangents(op, inputs, reverse)
                        found = [every[k] for k in used]
                except LookupError as error:
                    failures.update((op.outputs[k], error) for k in used)
                    continue
            tangents.update((op.outputs[k], t) for k, t in zip(used, found) if t is not None)
    for result in results:
        if result in failures:
            raise failures[result]
    return [tangents.get(t, None) for t in results]


def _with_own_constructs(
    block: Block, given: TensorMap[tf.Tensor], positions: Sequence[int]
) -> Block:
    """`block` with copies of the constructs that gain tangents, and with such calls inlined.

    Copies of the enclosing op share the originals, and could not give them their new inputs.
    """
    operations = block.operations()
    varying = activity.varying(operations, given)
    needed = activity.reaching(operations, [block.outputs[k] for k in positions])
    is_call = lambda op: op.type in functions.CALL_OPS
    replay = Replay(((t, t) for t in block.inputs), inlines=is_call)
    copied: set[tf.Operation] = set()
    with block.graph.name_scope(None):
        for op in operations:
            is_active = any(t in varying and t in needed for t in op.outputs)
            follows = any(o in copied for o in (*op.control_inputs, *(t.op for t in op.inputs)))
            if follows or (is_active and (op.type in CONSTRUCT_OPS or is_call(op))):
                copied.add(op)
                replay.copy(op)
            else:
                replay.keep(op)
    outputs = tuple(replay.values[t] for t in block.outputs)
    return Block(block.graph, block.inputs, outputs, tuple(replay.copies_of(block.effects)))
