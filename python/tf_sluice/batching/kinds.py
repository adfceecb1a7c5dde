"""Predicts which tensors of a construct differ from row to row, before any of it is batched.

A prediction may be more general than the value turns out to be, but never less.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.batching.lanes import Kind
from tf_sluice.ir import functions, op_kinds, rows, static
from tf_sluice.ir.block import Block, fixpoint, has_custom_gradient, skip_identities
from tf_sluice.ir.constructs import CONSTRUCT_OPS, LOOP_OPS
from tf_sluice.ir.counting import Counting
from tf_sluice.ir.effects import Effect, effect_of
from tf_sluice.ir.read import blocks_of, options_of, read_loop
from tf_sluice.ir.tensor_map import TensorMap

UNIFORM, BATCHED, RAGGED = Kind.UNIFORM, Kind.BATCHED, Kind.RAGGED

_SAME_FOR_ALL_ROWS = static.SHAPE_OPS | {"TensorListElementShape"}
_SET, _GROW, _POP = "set", "grow", "pop"


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """How a construct is batched."""

    outputs: Sequence[Kind]
    is_masked: bool  # Whether the rows may take different paths through it.
    inner: TensorMap[Kind]  # For a loop, the kind of each inner tensor.
    # An index, falling by steps, at which each row of a loop reads a list. See `loops`.
    key: tf.Tensor | None = None


def acts_per_row(op: tf.Operation) -> bool:
    """Whether `op` must run for each row even if all rows give it the same inputs."""
    return (
        effect_of(op) >= Effect.RANDOM
        and op.type not in internals.pfor.passthrough_stateful_ops
        and not (not op.inputs and any(t.dtype == tf.resource for t in op.outputs))
    )


def is_sized_per_row(op: tf.Operation, given: Sequence[Kind]) -> bool:
    """Whether the size of the result of `op` follows a value that differs from row to row."""
    first = op_kinds.SIZED_BY_VALUES.get(op.type)
    if first is None or rows.row_read(op) is not None:
        return False
    return any(given[first:]) and not op.outputs[0].shape.is_fully_defined()


def is_call(op: tf.Operation) -> bool:
    return op.type in functions.CALL_OPS or op.graph._is_function(op.type)


def called_block(op: tf.Operation) -> Block:
    """The function of a call, with as many outputs as the call has now."""
    known = getattr(op, "_sluice_callee", None)
    if known is None or len(known.outputs) != len(op.outputs):
        block = functions.block_of(functions.functions_of(op)[0], op.graph)
        op._sluice_callee = dataclasses.replace(block, outputs=block.outputs[: len(op.outputs)])
    return op._sluice_callee


def is_undefined(tensor: tf.Tensor) -> bool:
    """Whether a branch output only stands in for a residual of another branch."""
    return skip_identities(tensor).op.type in ("FakeParam", "OptionalNone")


def is_empty_list(tensor: tf.Tensor) -> bool:
    return skip_identities(tensor).op.type == "EmptyTensorList"


def plan_of(op: tf.Operation, given: Sequence[Kind]) -> Plan:
    # Enlarging an op replaces its blocks, so plans kept with them never go stale.
    plans = vars(blocks_of(op)[-1]).setdefault("_batching_plans", {})
    if tuple(given) not in plans:
        plans[tuple(given)] = (_plan_loop if op.type in LOOP_OPS else _plan_cond)(op, given)
    return plans[tuple(given)]


def _spread(
    operations: Iterable[tf.Operation], inputs: Iterable[tuple[tf.Tensor, Kind]]
) -> TensorMap[Kind]:
    kinds = TensorMap(inputs)
    for op in operations:
        kinds.update(zip(op.outputs, _output_kinds(op, [kinds[t] for t in op.inputs])))
    return kinds


def _results(block: Block, given: Sequence[Kind]) -> list[Kind]:
    kinds = _spread(block.operations(), zip(block.inputs, given))
    return [kinds[t] for t in block.outputs]


def _output_kinds(op: tf.Operation, given: Sequence[Kind]) -> Sequence[Kind]:
    is_shared = op.type in _SAME_FOR_ALL_ROWS or rows.is_capacity(op)
    if is_shared or not (any(given) or acts_per_row(op)):
        return [UNIFORM] * len(op.outputs)
    if op.type in CONSTRUCT_OPS:
        return plan_of(op, given).outputs
    if is_call(op):
        return _results(called_block(op), given)
    if op.type == "IdentityN" and has_custom_gradient(op):
        return [
            k if t.dtype in (tf.variant, tf.resource) else BATCHED for t, k in zip(op.inputs, given)
        ]
    if op.type in ("Identity", "IdentityN", "StopGradient"):
        return given
    if op.type == "ZerosLike":
        return given if op.outputs[0].dtype == tf.variant else [UNIFORM]
    if op.type == "TensorListLength":
        return [BATCHED if RAGGED in given[0] else UNIFORM]
    if op.type in ("TensorListReserve", "EmptyTensorList"):
        return [RAGGED if given[1] and op.type == "TensorListReserve" else UNIFORM]
    if op.type == "TensorListResize":
        return [given[0] | (RAGGED if given[1] else UNIFORM)]
    joined = _joined(given)
    if op.type in ("TensorListGetItem", "TensorListStack") and joined == RAGGED:
        joined = UNIFORM if op.type == "TensorListGetItem" else BATCHED
    elif op.type in ("TensorListPushBack", "TensorListPopBack") and RAGGED in given[0]:
        joined |= BATCHED
    elif op.type in ("TensorListPushBack", "TensorListSetItem"):
        # A list that becomes an item of another leaves its lengths behind.
        joined = given[0] | (_joined(given[1:]) & BATCHED)
        joined |= RAGGED if _write_of(op) == _GROW and len(given) == 3 and given[1] else UNIFORM
    is_item = op.type in ("TensorListGetItem", "TensorListPopBack")
    return [
        joined
        if t.dtype == tf.variant and not (is_item and t is op.outputs[-1])
        else (BATCHED if joined or acts_per_row(op) else UNIFORM)
        for t in op.outputs
    ]


def _joined(kinds: Iterable[Kind]) -> Kind:
    return functools.reduce(operator.or_, kinds, UNIFORM)


def _plan_loop(op: tf.Operation, given: Sequence[Kind]) -> Plan:
    loop = read_loop(op)
    operations, arguments = loop.operations(), blocks_of(op)[1].inputs
    entry = TensorMap((t, UNIFORM) for t in loop.inputs())
    entry.update(zip(arguments, given))
    writes = {c: writes_between(c.current, c.next) for c in loop.all_carries}

    def spread(flags: frozenset) -> TensorMap[Kind]:
        kinds = TensorMap(entry.items())
        for carry, flag in flags:
            kinds[carry.current] |= flag
        return _spread(operations, kinds.items())

    def find_key(kinds: TensorMap[Kind]) -> tf.Tensor | None:
        if any(w is None or w - {_SET} for c, w in writes.items() if _is_list(c.current)):
            return None
        indices: Iterable[tf.Tensor] = ()
        if any(is_sized_per_row(o, [kinds[t] for t in o.inputs]) for o in operations):
            indices = (t for o in loop.body_operations() for t in o.outputs)
        elif not loop.options.for_xla:  # XLA's lists are dense, so it reads any rows at once.
            indices = (o.inputs[1] for o in operations if o.type == "TensorListGetItem")
        counting = Counting(loop)
        steps = ((t, counting.progression(t)) for t in indices if kinds[t])
        return next((t for t, progression in steps if progression and progression.step < 0), None)

    def grow(flags: frozenset) -> Iterable[tuple]:
        kinds = spread(flags)
        is_masked = bool(kinds[loop.predicate])
        waits = is_masked and find_key(kinds) is not None
        for carry, written in writes.items():
            kind = kinds[carry.next]
            if _is_list(carry.current) and is_masked:
                kind |= _masked_list_kind(written, loop.options.for_xla, in_step=True)
            elif waits:
                kind |= BATCHED
            yield from ((carry, flag) for flag in (BATCHED, RAGGED) if flag in kind)

    inner = spread(fixpoint([], grow))
    is_masked = bool(inner[loop.predicate])
    finals = TensorMap((t, inner[t]) for t in arguments)
    for carry, written in writes.items() if is_masked else ():
        if not _is_list(carry.current):
            finals[carry.current] = BATCHED
        elif written and _GROW in written:
            finals[carry.current] |= RAGGED
    key = find_key(inner) if is_masked else None
    return Plan([finals[t] for t in arguments], is_masked, inner, key)


def _masked_list_kind(written: frozenset[str] | None, for_xla: bool, in_step: bool) -> Kind:
    """What a list must be so that only some rows can write to it. XLA's lists have one length."""
    if written is None:
        return BATCHED if for_xla else BATCHED | RAGGED
    kind = BATCHED if _SET in written else UNIFORM
    return BATCHED | RAGGED if _POP in written or (_GROW in written and not in_step) else kind


def _plan_cond(op: tf.Operation, given: Sequence[Kind]) -> Plan:
    branches, for_xla = blocks_of(op), options_of(op).for_xla
    is_masked, inputs = bool(given[0]), list(given[1:])
    threads = threaded_lists(op) if is_masked else {}

    def spread(flags: frozenset) -> list[list[Kind]]:
        kinds = [kind | _joined(f for j, f in flags if j == k) for k, kind in enumerate(inputs)]
        return [_results(branch, kinds) for branch in branches]

    def grow(flags: frozenset) -> Iterable[tuple]:
        results = spread(flags)
        for k, (j, written) in threads.items():
            kind = _masked_list_kind(written, for_xla, in_step=False) | inputs[j]
            kind |= _joined(own[k] for own in results)
            yield from ((j, flag) for flag in (BATCHED, RAGGED) if flag in kind)

    flags = fixpoint([], grow) if threads else frozenset()
    outputs = []
    for k, kinds in enumerate(zip(*spread(flags))):
        kind, column = _joined(kinds), [branch.outputs[k] for branch in branches]
        defined = [t for t in column if not is_undefined(t)]
        if k in threads:
            kind |= _joined(f for j, f in flags if j == threads[k][0])
        elif is_masked and len(defined) > 1:
            kind |= BATCHED if sum(not is_empty_list(t) for t in defined) > 1 else UNIFORM
            kind |= RAGGED if _is_list(defined[0]) and not for_xla else UNIFORM
        outputs.append(kind)
    return Plan(outputs, is_masked, TensorMap())


def threaded_lists(op: tf.Operation) -> dict[int, tuple[int, frozenset[str]]]:
    """For each output that all branches make by writing to one input: that input and the writes."""
    threads: dict[int, tuple[int, frozenset[str]]] = {}
    for k in range(len(op.outputs)):
        found = _source_of_output(op, k) if _is_list(op.outputs[k]) else None
        if found and all(j != found[0] - 1 for j, _ in threads.values()):
            threads[k] = (found[0] - 1, found[1])
    return threads


def writes_between(source: tf.Tensor, result: tf.Tensor) -> frozenset[str] | None:
    """The kinds of write that turn the list `source` into `result`, if writes alone do."""
    origin, written = _origin(result)
    return written if origin is source else None


def _origin(items: tf.Tensor) -> tuple[tf.Tensor, frozenset[str]]:
    written: frozenset[str] = frozenset()
    while _is_list(items):
        op = items.op
        if op.type in CONSTRUCT_OPS or is_call(op):
            if (found := _source_of_output(op, items.value_index)) is None:
                break
            items, written = op.inputs[found[0]], written | found[1]
        elif op.type == "Identity":
            items = op.inputs[0]
        elif (write := _write_of(op)) and items.value_index == 0:
            sets = {_SET} if op.type == "TensorListSetItem" else set()
            items, written = op.inputs[0], written | {write} | sets
        else:
            break
    return items, written


def _source_of_output(op: tf.Operation, k: int) -> tuple[int, frozenset[str]] | None:
    blocks = [called_block(op)] if is_call(op) else blocks_of(op)[op.type in LOOP_OPS :]
    origins = [_origin(block.outputs[k]) for block in blocks]
    places = {
        next((j for j, t in enumerate(block.inputs) if t is origin), None)
        for block, (origin, _) in zip(blocks, origins)
    }
    place = places.pop()
    if places or place is None or (op.type in LOOP_OPS and place != k):
        return None
    first = len(op.inputs) - len(blocks[0].inputs)
    return first + place, frozenset().union(*(written for _, written in origins))


def _write_of(op: tf.Operation) -> str | None:
    if op.type == "TensorListSetItem":
        return _GROW if op.get_attr("resize_if_index_out_of_bounds") else _SET
    return {"TensorListPushBack": _GROW, "TensorListPopBack": _POP}.get(op.type)


def grows(written: frozenset[str] | None) -> bool:
    return written is not None and _GROW in written


def _is_list(tensor: tf.Tensor) -> bool:
    return tensor.dtype == tf.variant
