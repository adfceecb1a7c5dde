"""Connects the batching rules to pfor, the engine of `tf.vectorized_map` and of Jacobians."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.batching import kinds, list_rules
from tf_sluice.batching.batcher import Batcher, Shared
from tf_sluice.batching.item_types import ItemTypes
from tf_sluice.batching.lanes import Kind, Lanes, Value
from tf_sluice.batching.originals import Originals
from tf_sluice.ir import graphs, rows
from tf_sluice.ir.constructs import CONSTRUCT_OPS, Options
from tf_sluice.ir.read import options_of
from tf_sluice.ir.recording import Rules
from tf_sluice.ir.tensor_map import TensorMap


def convert(pfor_input: Any) -> Any:
    """pfor's converter for a construct, Sluice's or stock, and for the list ops that follow it."""
    pfor, op = pfor_input.pfor, pfor_input.op
    if not hasattr(pfor, "_sluice_bridge"):
        pfor._sluice_bridge = _Bridge(pfor)
    return pfor._sluice_bridge.convert(op)


class _Bridge:
    """Remembers what pfor cannot: which lists are ragged, and which outputs are uniform."""

    def __init__(self, pfor: Any) -> None:
        self._pfor = pfor
        self._shared = Shared(pfor, ItemTypes(pfor.pfor_ops))
        self._options = Options("batched")  # Those of the latest construct.
        self._originals = Originals(pfor.pfor_ops, self._shared.item_types)
        self._values: TensorMap[Value] = TensorMap()

    def convert(self, op: tf.Operation) -> Any:
        size = tf.get_static_value(self._pfor.loop_len_vector)
        if op.type in CONSTRUCT_OPS:
            own = options_of(op)
            for_xla = own.for_xla or graphs.is_for_xla()
            self._options = dataclasses.replace(
                own, for_xla=for_xla, checkpoints=None, tier="whole"
            )
        options = self._options
        lanes = Lanes(self._pfor.loop_len_vector[0] if size is None else int(size[0]), options)
        batcher = Batcher(self._shared, lanes)
        inputs = [self._value_of(t, batcher) for t in op.inputs]
        version = tf.compat.v1.get_default_graph().version
        results = batcher.convert(op, inputs, lambda t: True)
        if op.type in CONSTRUCT_OPS and op._is_stateful:
            self._originals.retire(op)
        if not op.outputs:
            with tf.control_dependencies(batcher.effects_since(version, op)):
                return tf.no_op()
        wrapped = []
        for tensor, value in zip(op.outputs, results):
            self._values[tensor] = value
            if value.is_list:
                self._claim(tensor.consumers())
            if value.is_list and value.kind:
                value = batcher.widened(value, Kind.BATCHED, tensor)
                _declare_list(value.tensor, tensor)
            wrapped.append(internals.pfor.wrap(graphs.local(value.tensor), value.is_batched))
        return wrapped

    def _value_of(self, tensor: tf.Tensor, batcher: Batcher) -> Value:
        if tensor in self._values:
            return self._values[tensor]
        op = tensor.op
        # pfor batches every new list, and forgets the shape of its items.
        if op in self._pfor.pfor_ops and op.type in _REMADE and tensor.dtype == tf.variant:
            inputs = [self._value_of(t, batcher) for t in op.inputs]
            return self._values.setdefault(tensor, batcher.convert(op, inputs, lambda t: True)[0])
        converted = self._pfor._conversion_map[tensor]
        return Value(converted.t, converted.is_stacked)

    def _claim(self, consumers: Sequence[tf.Operation]) -> None:
        for op in consumers:
            if op.type in CONSTRUCT_OPS or kinds.is_call(op) or list_rules.rule_for(op):
                op.pfor_converter = convert


_REMADE = frozenset(["TensorListReserve", "TensorListFromTensor", "Identity"])


def _declare_list(items: tf.Tensor, original: tf.Tensor) -> None:
    """pfor tells a list from a batch of variants by its handle data."""
    if not internals.pfor._is_variant_with_internal_stacking(items):
        data = internals.handle_data_util.create_handle_data(
            tf.TensorShape(None), rows.item_dtype(original)
        )
        data.shape_and_type[0].type.type_id = internals.pfor.full_type_pb2.TFT_ARRAY
        internals.handle_data_util.set_handle_data(items, data)


Rules.batch = convert
for _op_type in sorted(CONSTRUCT_OPS):
    if _op_type.startswith("Sluice"):
        internals.pfor.RegisterPFor(_op_type)(convert)
