"""How far an op reaches beyond its outputs, which decides whether it may be moved or repeated."""

import enum
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.ir import functions
from tf_sluice.ir.block import Block, has_custom_gradient
from tf_sluice.ir.constructs import CONSTRUCT_OPS
from tf_sluice.ir.tensor_map import TensorSet


class Effect(enum.IntEnum):
    NONE = 0
    READS = 1  # The result depends on a resource, which is left as it was.
    CHECKS = 2  # May raise, and must run for that reason alone.
    RANDOM = 3
    WRITES = 4  # Or does anything else that is unknown.


_EFFECTS = {
    **dict.fromkeys(internals.auto_control_deps.LEGACY_RANDOM_OPS, Effect.RANDOM),
    **dict.fromkeys(internals.auto_control_deps._ALLOWLIST_STATELESS_OPS, Effect.WRITES),
    **dict.fromkeys(internals.auto_control_deps_utils.RESOURCE_READ_OPS, Effect.READS),
    "LookupTableFindV2": Effect.READS,
    "LookupTableSizeV2": Effect.READS,
    "Assert": Effect.CHECKS,
    "CheckNumerics": Effect.CHECKS,
    "CheckNumericsV2": Effect.CHECKS,
}
_RUN_ONLY_THEIR_FUNCTIONS = functions.CALL_OPS | {"If", "Case", "While"}


def effect_of(op: tf.Operation) -> Effect:
    if op.type in _EFFECTS:
        return _EFFECTS[op.type]
    if not op._is_stateful:
        return Effect.NONE
    if not hasattr(op, "_sluice_effect"):
        is_transparent = op.type in _RUN_ONLY_THEIR_FUNCTIONS or op.type.startswith("Sluice")
        op._sluice_effect = strongest(inner_operations(op)) if is_transparent else Effect.WRITES
    return op._sluice_effect


def strongest(operations: Iterable[tf.Operation]) -> Effect:
    return max(map(effect_of, operations), default=Effect.NONE)


def inner_operations(op: tf.Operation) -> list[tf.Operation]:
    """The ops of the functions that `op` calls, one level down."""
    blocks: tuple[Block, ...] | None = getattr(op, "_sluice_blocks", None)
    if blocks is None:
        blocks = tuple(functions.block_of(f, op.graph) for f in functions.functions_of(op))
    return [inner for block in blocks for inner in block.operations()]


def holds_custom_gradient(op: tf.Operation) -> bool:
    """Whether a gradient function in `op` may refer to tensors around it."""
    if op.type not in CONSTRUCT_OPS:
        return has_custom_gradient(op)
    if not hasattr(op, "_sluice_custom"):
        if hasattr(op, "_sluice_blocks"):
            op._sluice_custom = any(map(holds_custom_gradient, inner_operations(op)))
        else:
            op._sluice_custom = _names_custom_gradient(op.node_def, op.graph)
    return op._sluice_custom


def _names_custom_gradient(node: Any, graph: tf.Graph) -> bool:
    """Reads the definitions of a construct's functions, which is far quicker than parsing them."""
    if node.op not in CONSTRUCT_OPS:
        return node.op != "Const" and "_gradient_op_type" in node.attr
    names = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
    definitions = (functions.find(graph, name).cached_definition for name in filter(None, names))
    return any(_names_custom_gradient(inner, graph) for f in definitions for inner in f.node_def)


def written_resources(operations: Iterable[tf.Operation]) -> TensorSet:
    """The resource tensors that `operations` may write, or pass on to ops that may."""
    written = TensorSet()
    for op in operations:
        if any(t.dtype == tf.resource for t in op.inputs):
            written.update(internals.auto_control_deps_utils.get_read_write_resource_inputs(op)[1])
    return written
