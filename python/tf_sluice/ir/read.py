"""Recovers the `Loop` or `Cond` of any If, Case or While op: ours or stock, traced or loaded."""

from collections.abc import Sequence

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.ir import functions, graphs, static
from tf_sluice.ir.block import Block, attribute, skip_identities
from tf_sluice.ir.constructs import CASE_OPS, LOOP_OPS, Carry, Cond, Invariant, Loop, Options
from tf_sluice.ir.emit import XLA_ATTR
from tf_sluice.ir.replay import Replay


def read_loop(op: tf.Operation) -> Loop:
    test, body = blocks_of(op)
    carries, invariants = [], []
    for outer, current, following in zip(op.inputs, body.inputs, body.outputs):
        if following is current or skip_identities(following) is current:
            invariants.append(Invariant(outer, current))
        else:
            carries.append(Carry(outer, current, following))
    counter = next(filter(_counts_from_zero, carries), None) or _new_counter(op, body)
    has_limit = len(op.inputs) > 1 and invariants and invariants[0].inner is body.inputs[1]
    return Loop(
        graph=body.graph,
        counter=counter,
        limit=invariants.pop(0) if has_limit else None,
        carries=tuple(c for c in carries if c is not counter),
        invariants=tuple(invariants),
        predicate=test.outputs[0],
        predicate_effects=test.effects,
        effects=body.effects,
        options=options_of(op),
    )


def read_cond(op: tf.Operation) -> Cond:
    selector, *inputs = op.inputs
    return Cond(selector, op.type in CASE_OPS, tuple(inputs), blocks_of(op), options_of(op))


def options_of(op: tf.Operation) -> Options:
    compiles_itself = op.type.startswith("SluiceXla")
    # A loaded function may be differentiated inside a compiled one.
    open_graphs = (op.graph, *internals.ops._default_graph_stack.stack)
    is_compiled = attribute(op, XLA_ATTR, False) or any(map(graphs.is_for_xla, open_graphs))
    return Options(
        name=op.name.rsplit("/", 1)[-1],
        source=attribute(op, "_sluice_source", b"").decode(),
        parallel_iterations=attribute(op, "parallel_iterations", 10),
        jit_compile=True if compiles_itself else attribute(op, "_sluice_compile", None),
        checkpoints=attribute(op, "_sluice_checkpoints", None),
        for_xla=compiles_itself or is_compiled,
        tier=attribute(op, "_sluice_tier", b"whole").decode(),
        stock_names=not op.type.startswith("Sluice"),
    )


def blocks_of(op: tf.Operation) -> tuple[Block, ...]:
    """The predicate and body of a loop op, in one graph, or the branches of a conditional."""
    if not hasattr(op, "_sluice_blocks"):
        parsed = [functions.block_of(f, op.graph) for f in functions.functions_of(op)]
        options = options_of(op)
        with graphs.beside(op):
            if op.type in LOOP_OPS:
                shapes = [tf.TensorShape(s) for s in op.get_attr("output_shapes")]
                graph = graphs.new_graph(graphs.WhileBodyFuncGraph, options, "body")
                unknown = [tf.TensorShape(None)] * len(op.inputs)
                blocks = _rebuild(graph, parsed, op.inputs, shapes or unknown)
            else:
                blocks = []
                for block in parsed:
                    graph = graphs.new_graph(graphs.CondBranchFuncGraph, options, "branch")
                    blocks += _rebuild(
                        graph, [block], op.inputs[1:], [t.shape for t in op.inputs[1:]]
                    )
        op._sluice_blocks = tuple(blocks)
    return op._sluice_blocks


def _rebuild(
    graph: tf.Graph,
    parsed: Sequence[Block],
    inputs: Sequence[tf.Tensor],
    shapes: Sequence[tf.TensorShape],
) -> list[Block]:
    """Copies blocks of one signature into `graph`, so that shapes and handle data flow in."""
    blocks = []
    with graph.as_default():
        arguments = []
        for tensor, shape, declared in zip(inputs, shapes, parsed[-1].inputs):
            if shape.is_compatible_with(declared.shape):
                shape = shape.merge_with(declared.shape)
            arguments.append(graphs.placeholder(tensor, shape))
        for block in parsed:
            replay = Replay(zip(block.inputs, arguments), inlines=_is_plain_call)
            # A function runs its stateful ops whether or not it lists them.
            effects = [op for op in block.graph.get_operations() if _must_run(op)]
            effects = list(dict.fromkeys([*block.effects, *effects]))
            outputs = replay.run(block.outputs, effects)
            copies = tuple(dict.fromkeys(replay.copies_of(effects)))
            blocks.append(Block(graph, tuple(arguments), tuple(outputs), copies))
    return blocks


def _must_run(op: tf.Operation) -> bool:
    return op._is_stateful and not any(t.consumers() for t in op.outputs)


def _is_plain_call(op: tf.Operation) -> bool:
    """A parsed call has no gradient function, so it is differentiated by its ops."""
    if op.type in functions.CALL_OPS:
        return True
    called = functions.functions_of(op)
    if not called or tf.compat.as_str(called[0].name) != op.type:
        return False
    return not any(getattr(called[0], a, None) for a in ("grad_func_name", "python_grad_func"))


def _counts_from_zero(carry: Carry) -> bool:
    step = skip_identities(carry.next).op
    return (
        (carry.current.dtype, carry.current.shape.rank) == (tf.int32, 0)
        and step.type in ("Add", "AddV2")
        and skip_identities(step.inputs[0]) is carry.current
        and static.integer_of(step.inputs[1]) == 1
        and static.integer_of(carry.initial) == 0
    )


def _new_counter(op: tf.Operation, body: Block) -> Carry:
    """A counter for a loop that lacks one. It joins the op if the op is enlarged."""
    with graphs.beside(op):
        zero = tf.constant(0, name="counter")
    # Analyses of one reading of the op are used with later ones.
    if "_counter" not in vars(body):
        with body.graph.as_default(), graphs.clear_control_inputs():
            current = graphs.placeholder(zero)
            vars(body)["_counter"] = (current, current + 1)
    return Carry(zero, *vars(body)["_counter"])
