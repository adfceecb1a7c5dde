"""Writes a construct as one op of the current graph, or enlarges an op written earlier.

A loop's inputs are its counter, limit, carries and invariants, resources last. An enlarged op
keeps every position that it had and appends the rest.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.ir import custom_gradients, functions, graphs, recording
from tf_sluice.ir.block import Block, attribute, dependents
from tf_sluice.ir.constructs import Carry, Cond, Finals, Loop, Options
from tf_sluice.ir.effects import holds_custom_gradient, strongest, written_resources
from tf_sluice.ir.tensor_map import TensorMap, TensorSet
from tf_sluice.library import native

_Attr = internals.attr_value_pb2.AttrValue
Attrs = dict[str, Any]

XLA_ATTR = "_xla_propagate_compile_time_consts"
LOWERING_ATTR = "_lower_using_switch_merge"


def emit_loop(loop: Loop) -> tuple[tf.Operation, Finals]:
    slots = _slots(loop)
    blocks = _loop_blocks(loop, slots)
    op = _create("While", [s.initial for s in slots], blocks, loop.options, _loop_attrs(slots))
    _describe_outputs(op, [[s.current, s.next] for s in slots])
    # Stock's gradient, which a reloaded model may meet, tells residuals from results by this.
    op._set_attr("_num_original_outputs", _Attr(i=len(slots)))
    carried = TensorSet(c.current for c in loop.carries)
    recording.record_construct(op, [k for k, s in enumerate(slots) if s.current in carried])
    return op, finals_of(op)


def emit_cond(cond: Cond) -> tf.Operation:
    kind = "Case" if cond.by_index else "If"
    op = _create(
        kind, [cond.selector, *cond.inputs], cond.branches, cond.options, _cond_attrs(cond)
    )
    _describe_outputs(op, _alternatives(cond))
    recording.record_construct(op)
    return op


def finals_of(op: tf.Operation) -> Finals:
    return TensorMap(zip(op._sluice_blocks[1].inputs, op.outputs))


def positions_of(op: tf.Operation) -> TensorMap[int]:
    """The position, among the inputs and outputs of a loop op, of each inner input."""
    return TensorMap((t, k) for k, t in enumerate(op._sluice_blocks[1].inputs))


def enlarge_loop(op: tf.Operation, loop: Loop) -> Finals:
    """Makes `op` run `loop`, which is `read_loop(op)` with more carries or invariants.

    An op must be enlarged, and not emitted again, for its effects to happen once and in order.
    """
    by_input = TensorMap((s.current, s) for s in _slots(loop))
    known = positions_of(op)
    added = [slot for inner, slot in by_input.items() if inner not in known]
    slots = [by_input[inner] for inner in known] + added
    with graphs.beside(op):
        # `tf.gradients` has counted the consumers of existing tensors, so each gets a new name.
        inputs = [tf.raw_ops.Identity(input=graphs.local(s.initial)) for s in added]
        for slot, tensor in zip(added, inputs):
            internals.handle_data_util.copy_handle_data(slot.initial, tensor)
    _enlarge(op, inputs, _loop_blocks(loop, slots), _loop_attrs(slots), loop.options)
    _describe_outputs(op, [[s.current, s.next] for s in slots])
    return finals_of(op)


def enlarge_cond(op: tf.Operation, cond: Cond) -> None:
    """Makes `op` run `cond`, which is `read_cond(op)` with more inputs or outputs."""
    with graphs.beside(op):
        inputs = [tf.identity(graphs.local(t)) for t in cond.inputs[len(op.inputs) - 1 :]]
    _enlarge(op, inputs, cond.branches, _cond_attrs(cond), cond.options)
    _describe_outputs(op, _alternatives(cond))


def is_frozen(op: tf.Operation) -> bool:
    """Whether a TF1 Session has taken its own copy of `op`, which then cannot be enlarged."""
    return not op.graph.building_function and native.is_held_by_session(_graph_of(op), op._c_op)


def _graph_of(op: tf.Operation) -> object:
    """The graph of `op` in the form that one native call takes."""
    with op.graph._c_graph.get() as c_graph:
        return internals.c_api.TF_NewOperation(c_graph, "NoOp", "unfinished")


def _slots(loop: Loop) -> list[Carry]:
    """Every input of the op, an invariant being a carry that stays as it is."""
    fixed = [Carry(i.outer, i.inner, i.inner) for i in loop.all_invariants]
    limit, rest = (fixed[:1], fixed[1:]) if loop.limit else ([], fixed)
    others = sorted([*loop.carries, *rest], key=lambda slot: slot.current.dtype == tf.resource)
    return [loop.counter, *limit, *others]


def _loop_blocks(loop: Loop, slots: Sequence[Carry]) -> tuple[Block, Block]:
    inputs = tuple(s.current for s in slots)
    return (
        Block(loop.graph, inputs, (loop.predicate,), loop.predicate_effects),
        Block(loop.graph, inputs, tuple(s.next for s in slots), loop.effects),
    )


def _loop_attrs(slots: Sequence[Carry]) -> Attrs:
    inner = [s.current for s in slots]
    return {"T": _types(inner), "output_shapes": _shapes([t.shape for t in inner])}


def _cond_attrs(cond: Cond) -> Attrs:
    alternatives = _alternatives(cond)
    attrs = {
        "Tin": _types(cond.branches[0].inputs),
        "Tout": _types([tensors[0] for tensors in alternatives]),
        "output_shapes": _shapes([common_shape([t.shape for t in ts]) for ts in alternatives]),
    }
    if not cond.by_index:
        attrs["Tcond"] = _Attr(type=cond.selector.dtype.as_datatype_enum)
    return attrs


def _alternatives(cond: Cond) -> list[list[tf.Tensor]]:
    """For each output, its values in the branches that define it."""
    return [
        [t for t in tensors if t.op.type != "FakeParam"] or list(tensors)
        for tensors in zip(*(branch.outputs for branch in cond.branches))
    ]


def common_shape(shapes: Sequence[tf.TensorShape]) -> tf.TensorShape:
    return functools.reduce(tf.TensorShape.most_specific_compatible_shape, shapes)


def _types(tensors: Sequence[tf.Tensor]) -> Any:
    return _Attr(list=_Attr.ListValue(type=[t.dtype.as_datatype_enum for t in tensors]))


def _shapes(shapes: Sequence[tf.TensorShape]) -> Any:
    return _Attr(list=_Attr.ListValue(shape=[shape.as_proto() for shape in shapes]))


def _create(
    kind: str, inputs: Sequence[tf.Tensor], blocks: Sequence[Block], options: Options, attrs: Attrs
) -> tf.Operation:
    graph = tf.compat.v1.get_default_graph()
    operations = [block.operations() for block in blocks]
    attrs = {**attrs, **_define(kind, graph, blocks, operations, options), **_marks(kind, options)}
    is_stateful = any(op._is_stateful for ops in operations for op in ops)
    if options.jit_compile and kind != "Case" and not graphs.is_for_xla(graph):
        op_type = f"SluiceXla{kind}"
    else:
        op_type = ("" if options.stock_names else "Sluice") + ("" if is_stateful else "Stateless")
        op_type += kind
    waits_for = [op for block in blocks for op in block.graph.function_captures.control]
    with graph.control_dependencies(waits_for):
        op = graph._create_op_internal(
            op_type,
            [graphs.local(t) for t in inputs],
            name=_op_name(graph, options.name),
            attrs=attrs,
        )
    op._sluice_blocks = tuple(blocks)
    op._sluice_effect = strongest(inner for ops in operations for inner in ops)
    op._gradient_function = recording.Rules.gradient
    op.pfor_converter = recording.Rules.batch
    maybe_set_lowering_attr(op, False if options.for_xla else None)
    if options.stock_names and kind != "While":
        graph.prevent_fetching(op)  # Lowering removes the node.
    return op


def _op_name(graph: tf.Graph, name: str) -> str:
    """As in TensorFlow, a construct takes the name of the scope that was opened for it."""
    scope = graph.get_name_scope()
    if re.search(rf"(^|/){re.escape(name)}(_\d+)?$", scope):
        try:
            graph.get_operation_by_name(scope)
        except KeyError:
            return f"{scope}/"
    return name


def _enlarge(
    op: tf.Operation,
    inputs: Sequence[tf.Tensor],
    blocks: Sequence[Block],
    attrs: Attrs,
    options: Options,
) -> None:
    kind = next(kind for kind in ("While", "If", "Case") if op.type.endswith(kind))
    operations = [block.operations() for block in blocks]
    replaced = functions.functions_of(op)
    for name, value in {**attrs, **_define(kind, op.graph, blocks, operations, options)}.items():
        op._set_attr(name, value)
    if any(holds_custom_gradient(inner) for ops in operations for inner in ops):
        functions.retire(replaced, op.graph)
    for tensor in inputs:
        native.append_input(_graph_of(op), op._c_op, tensor.op._c_op, tensor.value_index)
    op._inputs_val = None
    types = attrs["T" if kind == "While" else "Tout"].list.type[len(op.outputs) :]
    shapes = attrs["output_shapes"].list.shape[len(op.outputs) :]
    op._add_outputs(list(types), [tf.TensorShape(shape) for shape in shapes])
    op._sluice_blocks = tuple(blocks)
    op._sluice_effect = strongest(inner for ops in operations for inner in ops)


def _define(
    kind: str,
    graph: tf.Graph,
    blocks: Sequence[Block],
    operations: Sequence[Sequence[tf.Operation]],
    options: Options,
) -> Attrs:
    """Adds the blocks to `graph` as functions, and returns the attributes that describe them."""
    roles = {"While": ["cond", "body"], "If": ["then_branch", "else_branch"]}.get(kind)
    # TFLite lowers lists one function at a time, in the order of their names, and must meet a body
    # before those nested in it. Those were defined earlier, so the names count down.
    rank = 10**9 - 1 - internals.ops.uid() % 10**9
    names = [
        graphs.unique_fn_name(f"sluice_{rank:09}_{options.name}_", role)
        for role in roles or [f"branch{k}" for k in range(len(blocks))]
    ]
    complete = map(_with_spares, blocks, operations)
    owners = [role != "cond" for role in roles or names]
    functions.add_to_graph(list(map(functions.define, blocks, names, complete, owners)), graph)
    references = [internals.attr_value_pb2.NameAttrList(name=name) for name in names]
    if roles:
        attrs = {role: _Attr(func=reference) for role, reference in zip(roles, references)}
    else:
        attrs = {"branches": _Attr(list=_Attr.ListValue(func=references))}
    resources = [k for k, t in enumerate(blocks[0].inputs) if t.dtype == tf.resource]
    if resources:
        written = written_resources(op for ops in operations for op in ops)
        read_only = [k for k in resources if not any(b.inputs[k] in written for b in blocks)]
        first = 0 if kind == "While" else 1
        attrs[internals.auto_control_deps_utils.READ_ONLY_RESOURCE_INPUTS_ATTR] = _Attr(
            list=_Attr.ListValue(i=[first + k for k in read_only])
        )
    return attrs


def _with_spares(block: Block, operations: Sequence[tf.Operation]) -> Sequence[tf.Operation]:
    """A saved custom gradient finds the tensors of its closure by name, in the function."""
    if not any(map(holds_custom_gradient, operations)):
        return operations
    available = TensorSet([*block.inputs, *(t for op in operations for t in op.outputs)])
    spare = custom_gradients.spare_operations(block.graph, available)
    is_stateful = any(op._is_stateful for op in operations)
    if not is_stateful and any(op._is_stateful for op in spare):
        tainted = dependents(spare, [t for op in spare if op._is_stateful for t in op.outputs])
        spare = [op for op in spare if op.outputs[0] not in tainted]
    return [*operations, *spare]


def _marks(kind: str, options: Options) -> Attrs:
    attrs = {}
    if options.source:
        attrs["_sluice_source"] = _Attr(s=options.source.encode(errors="replace"))
    if options.jit_compile is False:
        attrs["_sluice_compile"] = _Attr(b=False)
    if options.for_xla:
        attrs[XLA_ATTR] = _Attr(b=True)
    if kind == "While":
        attrs["parallel_iterations"] = _Attr(i=options.parallel_iterations)
        if options.tier != "whole":
            attrs["_sluice_tier"] = _Attr(s=options.tier.encode())
        if options.checkpoints is not None:
            attrs["_sluice_checkpoints"] = _Attr(i=options.checkpoints)
    return attrs


def maybe_set_lowering_attr(op: tf.Operation, lower_using_switch_merge: bool | None = None) -> None:
    """Asks TensorFlow to lower a stock op to Switch and Merge. Sluice ops are never lowered."""
    if op.type.startswith("Sluice"):
        return
    if lower_using_switch_merge is None:
        executor = internals.context.context().function_call_options.executor_type
        if graphs.is_for_xla(op.graph) or executor == "SINGLE_THREADED_EXECUTOR":
            return
        lower_using_switch_merge = True
    op._set_attr(LOWERING_ATTR, _Attr(b=lower_using_switch_merge))


def maybe_propagate_compile_time_consts_in_xla(op: tf.Operation) -> None:
    """Marks an op traced for XLA, whose functions may then use its inputs as constants."""
    if graphs.is_for_xla(op.graph):
        op._set_attr(XLA_ATTR, _Attr(b=True))


def add_notes(op: tf.Operation, notes: Sequence[str]) -> None:
    """Keeps lines of "label: text" with the op, for `explain`."""
    lines = [*attribute(op, "_sluice_notes", ()), *(note.encode() for note in notes)]
    op._set_attr("_sluice_notes", _Attr(list=_Attr.ListValue(s=list(dict.fromkeys(lines)))))


def _describe_outputs(op: tf.Operation, alternatives: Sequence[Sequence[tf.Tensor]]) -> None:
    """Gives each list or resource output the element type that all its sources agree on."""
    for output, sources in zip(op.outputs, alternatives):
        if output.dtype not in (tf.variant, tf.resource):
            continue
        known = [
            data
            for data in map(internals.handle_data_util.get_handle_data, sources)
            if data.is_set and data.shape_and_type
        ]
        if not known or len({len(data.shape_and_type) for data in known}) != 1:
            continue
        for entries in zip(*(data.shape_and_type for data in known)):
            shape = common_shape([tf.TensorShape(entry.shape) for entry in entries])
            entries[0].shape.CopyFrom(shape.as_proto())
        internals.handle_data_util.set_handle_data(output, known[0])
