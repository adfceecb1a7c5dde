"""Copies slices of one graph into the current graph, with other values for their inputs."""

from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.ir import custom_gradients, functions, recording
from tf_sluice.ir.block import Block, has_custom_gradient, operations_between
from tf_sluice.ir.constructs import CONSTRUCT_OPS
from tf_sluice.ir.effects import holds_custom_gradient
from tf_sluice.ir.tensor_map import TensorMap
from tf_sluice.library import native

# Python-side facts about an op that hold for its copies too.
_NOTES = ("_sluice_blocks", "_sluice_effect", "_sluice_custom", "pfor_converter")
# These name other nodes, or describe one output list of the original.
_STALE_ATTRS = ("_class", "_output_shapes")


class Replay:
    """Copies ops on demand, each at most once. New values must have the old ones' shapes.

    Args:
      values: the new value of each tensor at which copying stops. It grows with the copies.
      has_run: ops whose control edges were honoured already, when they first ran.
      inlines: which function calls to replace by the ops that they call.
      recorded: whether active gradient tapes should see the copies.
      after: ops that all copies wait for.
    """

    def __init__(
        self,
        values: Iterable[tuple[tf.Tensor, tf.Tensor]] = (),
        *,
        has_run: Callable[[tf.Operation], bool] = lambda op: False,
        inlines: Callable[[tf.Operation], bool] = lambda op: False,
        recorded: bool = False,
        after: Sequence[tf.Operation] = (),
    ) -> None:
        self.values: TensorMap[tf.Tensor] = TensorMap(values)
        self._copies: dict[tf.Operation, list[tf.Operation]] = {}
        self._has_run = has_run
        self._inlines = inlines
        self._recorded = recorded
        self._after = list(after)
        self._closure_graphs: set[tf.Graph] = set()

    def __call__(self, tensor: tf.Tensor) -> tf.Tensor:
        return self.run([tensor])[0]

    def run(
        self, outputs: Sequence[tf.Tensor], effects: Sequence[tf.Operation] = ()
    ) -> list[tf.Tensor]:
        """The new values of `outputs`, with `effects` copied as well."""
        needed = operations_between(self.values, outputs, effects, self._has_run)
        if needed:
            # Copies keep their names, which error messages show.
            with tf.compat.v1.get_default_graph().name_scope(None):
                for op in needed:
                    if op not in self._copies:
                        self.copy(op)
                self.copy_spares()
        return [self.values[t] for t in outputs]

    def copy_spares(self) -> None:
        """Copies what only a custom gradient may need, if one was copied since the last call."""
        while self._closure_graphs:
            for op in custom_gradients.spare_operations(self._closure_graphs.pop(), self.values):
                self.copy(op)

    def copies_of(self, operations: Iterable[tf.Operation]) -> list[tf.Operation]:
        return [copy for op in operations for copy in self._copies.get(op, ())]

    def copy(self, op: tf.Operation) -> None:
        """Copies one op whose inputs all have new values."""
        if op.type == "Placeholder":
            raise ValueError(
                f"{op.name} is used outside the loop body or branch that defines it. "
                "A custom gradient may refer to tensors of its own body and to variables."
            )
        inputs = [self.values[t] for t in op.inputs]
        after = self._after + ([] if self._has_run(op) else self.copies_of(op.control_inputs))
        if self._inlines(op):
            outputs, self._copies[op] = self._inline(op, inputs, after)
        else:
            new = copy_op(op, inputs, after)
            outputs, self._copies[op] = new.outputs, [new]
            if holds_custom_gradient(op):
                self._follow_closures(op, new)
            if self._recorded:
                is_construct = op.type in CONSTRUCT_OPS
                (recording.record_construct if is_construct else recording.record_copy)(new)
        self._set_outputs(op, outputs)

    def keep(self, op: tf.Operation) -> None:
        """Lets an op of the current graph serve as its own copy."""
        self._copies[op] = [op]
        self.values.update((t, t) for t in op.outputs)

    def stand_in(self, op: tf.Operation, outputs: Sequence[tf.Tensor]) -> None:
        """Uses `outputs` in place of those of a copy of `op`."""
        outputs = [
            t if t.shape.is_subtype_of(old.shape) else tf.identity(t)
            for old, t in zip(op.outputs, outputs)
        ]
        self._copies[op] = [t.op for t in outputs]
        self._set_outputs(op, outputs)

    def _set_outputs(self, op: tf.Operation, outputs: Sequence[tf.Tensor]) -> None:
        for old, output in zip(op.outputs, outputs):
            if old not in self.values:
                self.values[old] = output
                _copy_type(old, output)

    def _follow_closures(self, old: tf.Operation, new: tf.Operation) -> None:
        if not hasattr(new.graph, "_sluice_replays"):
            new.graph._sluice_replays = {}
        new.graph._sluice_replays[self] = None
        self._closure_graphs.add(old.graph)
        if has_custom_gradient(old):
            custom_gradients.redirect(old, new, self)

    def _inline(
        self, op: tf.Operation, inputs: list[tf.Tensor], after: list[tf.Operation]
    ) -> tuple[list[tf.Tensor], list[tf.Operation]]:
        callee = functions.block_of(functions.functions_of(op)[0], op.graph)
        inner = Replay(zip(callee.inputs, inputs), inlines=self._inlines, after=after)
        outputs = inner.run(callee.outputs[: len(op.outputs)], callee.effects)
        # The results get tensors of their own, as the call's types are merged into them.
        outputs = [tf.raw_ops.Identity(input=t) for t in outputs]
        done = [*after, *inner.copies_of(callee.effects), *(t.op for t in outputs)]
        return outputs, done


def apply_block(block: Block, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return Replay(zip(block.inputs, arguments)).run(block.outputs, block.effects)


def copy_op(
    op: tf.Operation, inputs: Sequence[tf.Tensor], after: Sequence[tf.Operation] = ()
) -> tf.Operation:
    """An op like `op` on other inputs, with shapes as TensorFlow infers them."""
    graph = tf.compat.v1.get_default_graph()
    if graph is not op.graph:
        functions.add_to_graph(functions.functions_of(op), graph)
    node = op.node_def
    attrs = {name: value for name, value in node.attr.items() if name not in _STALE_ATTRS}
    new = graph._create_op_internal(op.type, list(inputs), name=op.name, attrs=attrs)
    if node.device:
        new._set_device(node.device)
    if after:
        new._add_control_inputs(list(dict.fromkeys(after)))
    native.copy_stack_trace(op._c_op, new._c_op)
    new._gradient_function = op._gradient_function
    for note in _NOTES:
        if hasattr(op, note):
            setattr(new, note, getattr(op, note))
    return new


def _copy_type(old: tf.Tensor, new: tf.Tensor) -> None:
    if old.shape.rank is not None and not new.shape.is_fully_defined():
        new.set_shape(old.shape)
    internals.handle_data_util.copy_handle_data(old, new)
