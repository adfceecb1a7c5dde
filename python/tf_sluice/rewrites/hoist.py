"""Moves work that is the same in every iteration ahead of the loop."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_sluice.ir import emit, functions, graphs, rows, static
from tf_sluice.ir.builder import build_cond
from tf_sluice.ir.constructs import Invariant
from tf_sluice.ir.effects import (
    Effect,
    effect_of,
    holds_custom_gradient,
    inner_operations,
    strongest,
    written_resources,
)
from tf_sluice.ir.replay import Replay
from tf_sluice.ir.tensor_map import TensorMap, TensorSet
from tf_sluice.rewrites.outcome import Declined, Facts, Rewritten, count_of
from tf_sluice.rewrites.speculation import is_harmless

# A larger constant is stored once outside, and not in each function that is derived from the body.
_LARGEST_CONSTANT = 16 << 10
# Effects that cannot change a variable which they are not given.
_LOCAL_EFFECTS = ("Assign", "ResourceApply", "ResourceScatter", "Rng", "PrintV2")


def hoist_invariants(facts: Facts) -> Rewritten | Declined:
    """Computes invariant tensors once, so that a gradient also keeps them once.

    Requires: pure ops, or reads of variables that the loop leaves alone. Unless the loop is sure
      to run, those that could fail run under a test of its predicate.
    Costs: their results stay live until the loop ends.
    """
    loop = facts.loop
    outer = loop.outer_values()
    is_entered = bool(facts.counting.static_count()) or loop.options.tier == "block"
    tested = set(loop.predicate_operations())
    steady = _steady_variables(facts)
    constants, free, guarded = TensorSet(), TensorSet(outer), TensorSet()
    for op in facts.operations:
        if not all(t in free or t in guarded or t in constants for t in op.inputs):
            continue
        if op.type == "ReadVariableOp" and op.inputs[0] in steady and not op.control_inputs:
            free.update(op.outputs)
        elif not _is_movable(op):
            continue
        elif op.type == "Const" and (static.byte_size(op.outputs[0]) or 0) > _LARGEST_CONSTANT:
            free.update(op.outputs)
        elif all(t in constants for t in op.inputs):
            if is_entered or is_harmless(op):
                constants.update(op.outputs)  # Every engine folds these where they are.
        elif is_entered or op in tested or is_harmless(op):
            (guarded if any(t in guarded for t in op.inputs) else free).update(op.outputs)
        elif _can_guard(op) and strongest(tested) == Effect.NONE:
            guarded.update(op.outputs)

    staying = [
        op for op in facts.operations if not any(t in free or t in guarded for t in op.outputs)
    ]
    used = [t for t in rows.use_counts(loop, staying) if t not in outer]
    plain = [t for t in used if t in free and not _only_renames(t, outer)]
    tried = [t for t in used if t in guarded and _can_guard(t.op)]
    if not plain and not tried:
        return Declined("no work is the same in every iteration")
    replay = Replay(outer.items(), recorded=True)
    values = replay.run(plain) + (_if_entered(facts, replay.values, tried) if tried else [])
    hoisted = loop.plus(invariants=map(Invariant, values, plain + tried))
    return Rewritten(hoisted, count_of(values, "tensor"))


def _is_movable(op: tf.Operation) -> bool:
    if op._is_stateful or op.control_inputs or effect_of(op) != Effect.NONE:
        return False
    if op.type in functions.CALL_OPS or op.type == "FakeParam" or holds_custom_gradient(op):
        return False
    # A list made in the body is written in place there.
    return bool(op.outputs) and all(t.dtype not in (tf.variant, tf.resource) for t in op.outputs)


def _only_renames(tensor: tf.Tensor, outer: TensorMap[tf.Tensor]) -> bool:
    while tensor not in outer and tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor in outer


def _can_guard(op: tf.Operation) -> bool:
    """Whether zeros can stand in for the results. XLA would lose integers that are constants."""
    return all(static.byte_size(t) is not None and t.dtype.is_floating for t in op.outputs)


def _if_entered(
    facts: Facts, known: TensorMap[tf.Tensor], tensors: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """The values of `tensors` if the loop runs at all, and otherwise zeros."""
    loop = facts.loop
    initials = [(c.current, c.initial) for c in loop.all_carries]
    is_entered = Replay([*known.items(), *initials])(loop.predicate)
    branches = [
        lambda: Replay(known.items()).run(tensors),
        lambda: [tf.zeros(t.shape, t.dtype) for t in tensors],
    ]
    options = dataclasses.replace(loop.options.named("entered"), jit_compile=None)
    return list(
        emit.emit_cond(build_cond(graphs.local(is_entered), False, branches, options)).outputs
    )


def _steady_variables(facts: Facts) -> TensorSet:
    """The handles of variables whose value can be read before the loop."""
    handles = [i for i in facts.loop.invariants if i.inner.dtype == tf.resource]
    # In a TF1 graph nothing would order the read after the writes that the loop waits for.
    if not handles or not tf.compat.v1.get_default_graph()._add_control_dependencies:
        return TensorSet()
    if not _has_only_local_effects(facts.operations):
        return TensorSet()
    inner_writes = written_resources(facts.operations)
    if any(handle not in facts.loop.outer_values() for handle in inner_writes):
        return TensorSet()
    written = TensorSet(i.outer for i in handles if i.inner in inner_writes)
    reads = [op.outputs[0] for op in facts.operations if op.type == "ReadVariableOp"]
    # A loop that runs until told to stop may be polling a flag that another thread sets.
    flags = TensorSet(
        t.op.inputs[0] for t in reads if not t.dtype.is_floating or t.shape.num_elements() == 1
    )
    is_counted = facts.counting.is_counted
    return TensorSet(
        i.inner for i in handles if i.outer not in written and (is_counted or i.inner not in flags)
    )


def _has_only_local_effects(operations: Sequence[tf.Operation]) -> bool:
    for op in operations:
        if effect_of(op) == Effect.WRITES and not op.type.startswith(_LOCAL_EFFECTS):
            inner = inner_operations(op)
            if not inner or not _has_only_local_effects(inner):
                return False
    return True
