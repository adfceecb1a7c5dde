"""The gradient of a conditional: a second one, on the same selector, of the branches' gradients."""

import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_sluice import stage
from tf_sluice import tf_internals as internals
from tf_sluice.derivatives import activity, cotangents, history, residuals
from tf_sluice.derivatives.backpropagation import Parts, Rule, backpropagate
from tf_sluice.derivatives.cotangents import Part, Rows
from tf_sluice.ir import emit, graphs, rows
from tf_sluice.ir.block import Block
from tf_sluice.ir.builder import build_cond
from tf_sluice.ir.constructs import Cond
from tf_sluice.ir.read import read_cond
from tf_sluice.ir.replay import Replay
from tf_sluice.ir.tensor_map import TensorMap, TensorSet


def cond_gradient(
    op: tf.Operation, given: Sequence[tf.Tensor | None], wanted: Sequence[bool], nested: Rule
) -> list[list[Part]]:
    """The parts of the cotangent of each input of an If or Case op."""
    cond = read_cond(op)
    branches = [_BranchGradient(b, cond, given, wanted[1:], nested) for b in cond.branches]
    layouts = {
        k: _sparse_layout([p for b in branches for p in b.parts[k]], cond.inputs[k], cond)
        for k in range(len(cond.inputs))
        if any(b.parts[k] for b in branches)
    }
    found: list[list[Part]] = [[] for _ in op.inputs]
    if not layouts:
        return found
    kept = _keep_residuals(op, cond, [b.residuals for b in branches])
    builders = [functools.partial(b.build, values, layouts) for b, values in zip(branches, kept)]
    backward = build_cond(cond.selector, cond.by_index, builders, cond.options.named("grad"))
    results = iter(stage.run_cond(backward))
    for k, layout in layouts.items():
        if layout is None:
            found[1 + k].append(next(results))
        else:
            found[1 + k].append(
                dataclasses.replace(layout, indices=next(results), values=next(results))
            )
    return found


class _BranchGradient:
    """The gradient of one branch, appended to the graph of that branch."""

    def __init__(
        self,
        block: Block,
        cond: Cond,
        given: Sequence[tf.Tensor | None],
        wanted: Sequence[bool],
        nested: Rule,
    ) -> None:
        last_forward_id = residuals.last_id(block.graph)
        operations = block.operations()
        sources = [t for t, is_wanted in zip(block.inputs, wanted) if is_wanted]
        varying = activity.varying(operations, sources)
        self._primals = cond.inputs
        self._outer = TensorMap(zip(block.inputs, cond.inputs))
        received: TensorMap[tf.Tensor] = TensorMap()
        parts: Parts = TensorMap()
        scope = tf.get_current_name_scope()
        with graphs.building(block.graph) as effects, block.graph.name_scope(scope and f"{scope}/"):
            for output, cotangent in zip(block.outputs, given):
                if cotangent is not None and output in varying:
                    inner = graphs.placeholder(cotangent, cotangents.spec_of(output).shape)
                    received[inner] = cotangent
                    parts.setdefault(output, []).append(inner)
            backpropagate(operations, parts, varying, block.inputs, nested)
        self.parts = [
            [cotangents.mapped(p, block.graph.capture) for p in parts.get(t, [])]
            if is_wanted
            else []
            for t, is_wanted in zip(block.inputs, wanted)
        ]
        received.update((i.inner, i.outer) for i in graphs.captures_of(block.graph, self._outer))
        self._outer.update(received.items())
        results = [t for own in self.parts for part in own for t in cotangents.tensors_of(part)]
        self._backward = residuals.Backward(TensorSet(received), results, effects, last_forward_id)
        self.residuals, _ = residuals.choose_residuals(
            self._backward,
            TensorSet(block.inputs),
            fixed=(),
            known=block.inputs,
            kept=TensorSet(block.outputs),
            for_xla=cond.options.for_xla,
        )

    def build(self, kept: TensorMap[tf.Tensor], layouts: dict[int, Rows | None]) -> list[tf.Tensor]:
        """Builds the backward branch."""
        replay = Replay(has_run=self._backward.is_forward)
        for inner, outer in (*self._outer.items(), *kept.items()):
            replay.values[inner] = _with_type_of(inner, outer)
        replay.run(self._backward.outputs, self._backward.effects)
        outputs = []
        for k, layout in layouts.items():
            parts = [cotangents.mapped(part, replay) for part in self.parts[k]]
            if layout is None:
                outputs.append(cotangents.total(parts, self._primals[k]))
                continue
            joined = cotangents.concatenate(parts) if parts else _no_rows(layout, self._primals[k])
            outputs += map(rows.paddable, [tf.cast(joined.indices, tf.int64), joined.values])
        return outputs


def _with_type_of(inner: tf.Tensor, outer: tf.Tensor) -> tf.Tensor:
    """`outer`, with what is known of it only when this branch is the one that ran."""
    if outer.shape.is_subtype_of(inner.shape):
        return outer
    narrowed = tf.raw_ops.Identity(input=outer)
    narrowed.set_shape(inner.shape)
    internals.handle_data_util.copy_handle_data(inner, narrowed)
    return narrowed


def _sparse_layout(parts: Sequence[Part], primal: tf.Tensor, cond: Cond) -> Rows | None:
    """One of the parts, if the cotangent can leave the conditional as rows."""
    if cond.options.for_xla or primal.dtype == tf.variant:
        return None
    if not all(isinstance(part, Rows) and part.axis == parts[0].axis for part in parts):
        return None
    return dataclasses.replace(parts[0], is_lookup=all(part.is_lookup for part in parts))


def _no_rows(layout: Rows, primal: tf.Tensor) -> Rows:
    spec, axis = cotangents.spec_of(primal), layout.axis
    values = tf.zeros(cotangents.shape_of_rows(primal, axis, [0]), spec.dtype)
    if spec.shape.rank:
        values.set_shape([0, *spec.shape[:axis], *spec.shape[axis + 1 :]])
    return dataclasses.replace(layout, indices=tf.zeros([0], tf.int64), values=values)


def _keep_residuals(
    op: tf.Operation, cond: Cond, needed: Sequence[Sequence[tf.Tensor]]
) -> list[TensorMap[tf.Tensor]]:
    """Makes `op` output each branch's residuals. Returns the output that holds each of them."""
    # One column per output. Branches share a column where types allow, since only one runs.
    columns: list[list[tf.Tensor | None]] = [
        [None if t.op.type == "FakeParam" else t for t in column]
        for column in zip(*(branch.outputs for branch in cond.branches))
    ]
    places: list[TensorMap[int]] = []
    for k, tensors in enumerate(needed):
        place = TensorMap(
            (c[k], position) for position, c in enumerate(columns) if c[k] is not None
        )
        for tensor in tensors:
            if tensor not in place:
                vacant = (p for p, c in enumerate(columns) if c[k] is None and _fits(tensor, c))
                place[tensor] = next(vacant, len(columns))
                if place[tensor] == len(columns):
                    columns.append([None] * len(needed))
                columns[place[tensor]][k] = tensor
        places.append(TensorMap((t, place[t]) for t in tensors))
    if not any(needed):
        return [TensorMap() for _ in needed]
    blocks = []
    for k, branch in enumerate(cond.branches):
        with branch.graph.as_default():
            outputs = [
                column[k] if column[k] is not None else _filler(column, branch, p, cond)
                for p, column in enumerate(columns)
            ]
        blocks.append(dataclasses.replace(branch, outputs=tuple(outputs)))
    op = _enlarge(op, dataclasses.replace(cond, branches=tuple(blocks)))
    history.record_outputs(list(TensorSet(op.outputs[p] for own in places for _, p in own.items())))
    emit.add_notes(op, [residuals.describe(max(needed, key=len), "in its largest branch")])
    return [TensorMap((t, op.outputs[p]) for t, p in place.items()) for place in places]


def _enlarge(op: tf.Operation, cond: Cond) -> tf.Operation:
    if not emit.is_frozen(op):
        emit.enlarge_cond(op, cond)
        return op
    history.require_repeatable(op)
    with graphs.beside(op), tf.control_dependencies(op.control_inputs):
        return emit.emit_cond(cond)


def _fits(tensor: tf.Tensor, column: Sequence[tf.Tensor | None]) -> bool:
    other = next((t for t in column if t is not None), None)
    # Shapes and counts stay apart, so that under `vectorized_map` they stay one value for all rows.
    if other is None or tensor.dtype in (tf.variant, tf.resource) or tensor.dtype.is_integer:
        return False
    is_same = other.dtype == tensor.dtype and other.shape == tensor.shape
    return is_same and tensor.shape.is_fully_defined()


def _filler(
    column: Sequence[tf.Tensor | None], branch: Block, position: int, cond: Cond
) -> tf.Tensor:
    """The value of an output in a branch that has no use for it."""
    if position < len(branch.outputs):
        return branch.outputs[position]
    like = next(t for t in column if t is not None)
    if like.dtype == tf.variant and not cond.options.for_xla:
        return rows.empty_list_like(like)  # Higher derivatives take zeros of it.
    # It may be stored in a list, which checks its shape.
    shape = [0] if like.shape.rank is None else [size or 0 for size in like.shape]
    return tf.raw_ops.FakeParam(dtype=like.dtype, shape=shape)
