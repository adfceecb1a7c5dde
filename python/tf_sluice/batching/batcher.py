"""Copies ops into the current graph so that they run on all rows at once."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.batching import (
    closures,
    conds,
    kinds,
    list_rules,
    lists,
    loops,
    op_rules,
)
from tf_sluice.batching.item_types import ItemType, ItemTypes
from tf_sluice.batching.lanes import Kind, Lanes, Value
from tf_sluice.ir import rows
from tf_sluice.ir.block import Block, operations_between
from tf_sluice.ir.constructs import CONSTRUCT_OPS, LOOP_OPS
from tf_sluice.ir.effects import Effect, effect_of
from tf_sluice.ir.replay import Replay
from tf_sluice.ir.tensor_map import TensorMap, TensorSet


@dataclasses.dataclass(eq=False)
class Shared:
    """What all batchers of one `vectorized_map` have in common."""

    pfor: Any
    item_types: ItemTypes
    # Whether a list with a length for each row has become an item of another list.
    has_dropped_lengths: bool = False


class Batcher:
    """Batches ops on demand, each at most once, for one set of lanes."""

    def __init__(
        self,
        shared: Shared,
        lanes: Lanes,
        values: Iterable[tuple[tf.Tensor, Value]] = (),
        parent: "Batcher | None" = None,
    ) -> None:
        self.shared = shared
        self.lanes = lanes
        self.values: TensorMap[Value] = TensorMap(values)
        self.parent = parent
        shared_values = ((t, value.tensor) for t, value in self.values.items() if not value.kind)
        self._replay = Replay(shared_values, has_run=lambda op: True)
        self._converted: dict[tf.Operation, list[tf.Operation]] = {}

    def within(self, lanes: Lanes, values: Iterable[tuple[tf.Tensor, Value]]) -> "Batcher":
        return Batcher(self.shared, lanes, values, self)

    def apply(self, lanes: Lanes, block: Block, arguments: Sequence[Value]) -> list[Value]:
        return self.within(lanes, zip(block.inputs, arguments)).run(block.outputs, block.effects)

    def run(
        self, outputs: Sequence[tf.Tensor], effects: Sequence[tf.Operation] = ()
    ) -> list[Value]:
        """The values of `outputs`, with `effects` batched as well."""
        operations = operations_between(self.values, outputs, effects)
        used = TensorSet([*outputs, *(t for op in operations for t in op.inputs)])
        graph = tf.compat.v1.get_default_graph()
        for op in operations:
            if op in self._converted:
                continue
            after = [new for old in op.control_inputs for new in self._converted.get(old, ())]
            version = graph.version
            with graph.control_dependencies(after), graph._original_op(op):
                results = self.convert(op, [self.values[t] for t in op.inputs], used.__contains__)
            self._converted[op] = [*after, *self.effects_since(version, op)]
            for tensor, value in zip(op.outputs, results):
                self.values.setdefault(tensor, value)
        self._replay.copy_spares()
        return [self.values[t] for t in outputs]

    def convert(
        self, op: tf.Operation, inputs: Sequence[Value], is_used: Callable[[tf.Tensor], bool]
    ) -> Sequence[Value]:
        """The outputs of one op. Those of a loop that are not used may be wrong."""
        if not any(value.kind for value in inputs) and not kinds.acts_per_row(op):
            return self._copy(op, inputs)
        results: Sequence[Value]
        with tf.name_scope(op.name.rsplit("/", 1)[-1]):
            if op.type in LOOP_OPS:
                results = loops.batch_loop(self, op, inputs, is_used)
            elif op.type in CONSTRUCT_OPS:
                results = conds.batch_cond(self, op, inputs)
            elif kinds.is_call(op):
                results = self.apply(self.lanes, kinds.called_block(op), inputs)
            elif closures.has_closure(op):
                results = closures.batch_custom_gradient(self, op, inputs)
            elif op.type == "IdentityN":
                results = inputs
            elif rows.is_capacity(op):
                results = [Value(rows.capacity(self.lanes.mirrored(inputs[0]).tensor))]
            elif (rule := list_rules.rule_for(op)) is not None:
                results = rule(self, op, inputs)
            else:
                may_loop = self.shared.pfor.fallback_to_while_loop
                results = op_rules.convert(self.lanes, op, inputs, lambda: self._pfor, may_loop)
        for tensor, value in zip(op.outputs, results):
            if is_used(tensor) and not value.is_list and tf.is_symbolic_tensor(value.tensor):
                value.tensor.set_shape(self.shape_of(tensor, value.kind))
        return results

    def _copy(self, op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
        replay = self._replay
        replay.values.update(zip(op.inputs, (value.tensor for value in inputs)))
        replay.copy(op)
        is_new = not any(value.is_list for value in inputs)
        return [Value(replay.values[t], lanes=self.lanes if is_new else None) for t in op.outputs]

    def effects_since(self, version: int, original: tf.Operation) -> list[tf.Operation]:
        """The ops that do what `original` did, if the graph had `version` before it was batched."""
        if effect_of(original) == Effect.NONE:
            return []
        added = tf.compat.v1.get_default_graph().get_operations()[version:]
        return [op for op in added if effect_of(op) != Effect.NONE]

    def shape_of(self, original: tf.Tensor, kind: Kind) -> tf.TensorShape:
        """The static shape that a value of this kind has in place of `original`."""
        has_rows = Kind.BATCHED in kind and original.dtype != tf.variant
        return self.lanes.shape_for(original.shape) if has_rows else original.shape

    def typed(self, original: tf.Tensor) -> Callable[[], ItemType]:
        return lambda: self.shared.item_types.of(original)

    def widened(self, value: Value, kind: Kind, original: tf.Tensor) -> Value:
        return lists.widened(self.lanes, value, kind, self.typed(original))

    @functools.cached_property
    def _pfor(self) -> Any:
        """What pfor's converters ask for the number of rows."""
        outer = self.shared.pfor
        with tf.control_dependencies(None):
            size = tf.convert_to_tensor(self.lanes.size)
            return internals.pfor.PFor(outer.loop_var, size, [], outer.fallback_to_while_loop)
