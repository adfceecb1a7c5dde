"""Batches a conditional.

If each row has its own selector, the branches run one after the other, each for the rows that
chose it and not at all if there are none.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import tensorflow as tf

from tf_sluice import stage
from tf_sluice.batching import kinds, lists, working_set
from tf_sluice.batching.lanes import Kind, Lanes, Value, merge, select
from tf_sluice.ir import rows
from tf_sluice.ir.block import Block
from tf_sluice.ir.builder import Branch, build_cond, join_branches
from tf_sluice.ir.constructs import Cond
from tf_sluice.ir.read import read_cond

if TYPE_CHECKING:
    from tf_sluice.batching.batcher import Batcher


def batch_cond(batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    cond = read_cond(op)
    cond = dataclasses.replace(cond, options=batcher.lanes.options_for(cond.options))
    plan = kinds.plan_of(op, [value.kind for value in inputs])
    rule = _batch_masked if plan.is_masked else _batch_uniform
    return rule(batcher, op, cond, plan.outputs, inputs[0], list(inputs[1:]))


def _batch_uniform(
    batcher: "Batcher",
    op: tf.Operation,
    cond: Cond,
    wanted: Sequence[Kind],
    selector: Value,
    arguments: list[Value],
) -> list[Value]:
    def build(block: Block) -> list[tf.Tensor]:
        results = batcher.apply(batcher.lanes, block, arguments)
        tensors = []
        for original, output, value, kind in zip(block.outputs, op.outputs, results, wanted):
            if kind and kinds.is_undefined(original):
                tensors += _stand_in(batcher, output, kind).tensors()
            else:
                tensors += batcher.widened(value, kind, output).tensors()
        return tensors

    builders = [functools.partial(build, block) for block in cond.branches]
    tensors = iter(
        stage.run_cond(build_cond(selector.tensor, cond.by_index, builders, cond.options))
    )
    return [Value.take(kind, tensors, None) for kind in wanted]


def _stand_in(batcher: "Batcher", original: tf.Tensor, kind: Kind) -> Value:
    """A value for rows that will never read it."""
    lanes, shape = batcher.lanes, original.shape
    # A FakeParam takes the static shape of the other branch, and merging may ask for its own.
    is_measured = shape.is_fully_defined() or not (shape.rank is None or lanes.options.for_xla)
    if original.dtype == tf.variant and not lanes.options.for_xla:
        tensor = rows.lists.empty_tensor_list(None, rows.item_dtype(original))
    elif original.dtype not in (tf.variant, tf.resource) and is_measured:
        sizes = [size or 0 for size in shape]
        tensor = tf.zeros(lanes.sized(sizes) if Kind.BATCHED in kind else sizes, original.dtype)
    else:
        shape = batcher.shape_of(original, kind)
        is_sized = lanes.options.for_xla and shape.rank is not None
        sizes = [size or 0 for size in shape] if is_sized else [0]
        tensor = tf.raw_ops.FakeParam(dtype=original.dtype, shape=sizes)
    lengths = tf.zeros([lanes.size], tf.int32) if Kind.RAGGED in kind else None
    return Value(tensor, Kind.BATCHED in kind, lengths)


def _masks(cond: Cond, selector: tf.Tensor, original: tf.Tensor) -> list[tf.Tensor]:
    """The rows that choose each branch."""
    if original.shape.rank != 0:
        selector = tf.reshape(selector, [-1])
    if not cond.by_index:
        truth = selector if selector.dtype == tf.bool else selector != tf.zeros([], selector.dtype)
        return [truth, tf.logical_not(truth)]
    last = len(cond.branches) - 1
    return [*(tf.equal(selector, k) for k in range(last)), (selector < 0) | (selector >= last)]


def _batch_masked(
    batcher: "Batcher",
    op: tf.Operation,
    cond: Cond,
    wanted: Sequence[Kind],
    selector: Value,
    arguments: list[Value],
) -> list[Value]:
    lanes = batcher.lanes
    # Rows of different branches never meet, so each branch can write to the previous one's list.
    threads = {k: j for k, (j, _) in kinds.threaded_lists(op).items()}
    for k, j in threads.items():
        arguments[j] = batcher.widened(arguments[j], wanted[k], op.outputs[k])
    results: dict[int, Value] = {}
    served: dict[int, tf.Tensor] = {}
    masks = map(lanes.among_active, _masks(cond, selector.tensor, cond.selector))
    for block, mask in zip(cond.branches, masks):
        defined = {
            k: kind
            for k, (t, kind) in enumerate(zip(block.outputs, wanted))
            if k in threads or not (kinds.is_undefined(t) or _is_filler(cond, k, block))
        }
        idle = {k: arguments[j] for k, j in threads.items()}
        found = _run_branch(batcher, cond, block, mask, arguments, defined, idle)
        for k, value in found.items():
            if k in threads:
                results[k] = _with_lengths(mask, value, arguments[threads[k]])
                arguments[threads[k]] = results[k]
            elif k not in results:
                results[k], served[k] = _with_lengths(mask, value, None), mask
            else:
                results[k] = _merged(batcher, op, k, mask, value, results[k], served[k])
                served[k] = served[k] | mask
    return [
        results[k] if k in results else _stand_in(batcher, output, kind)
        for k, (output, kind) in enumerate(zip(op.outputs, wanted))
    ]


def _is_filler(cond: Cond, position: int, block: Block) -> bool:
    """Whether a branch returns an empty list where another returns one with items."""
    others = (branch.outputs[position] for branch in cond.branches)
    has_items = any(not (kinds.is_empty_list(t) or kinds.is_undefined(t)) for t in others)
    first = next(b for b in cond.branches if not kinds.is_undefined(b.outputs[position]))
    return kinds.is_empty_list(block.outputs[position]) and (has_items or block is not first)


def _run_branch(
    batcher: "Batcher",
    cond: Cond,
    block: Block,
    mask: tf.Tensor,
    arguments: Sequence[Value],
    wanted: dict[int, Kind],
    idle: dict[int, Value],
) -> dict[int, Value]:
    """Some outputs of a branch for the rows in `mask`. With no such row they are `idle`."""
    outputs = [block.outputs[k] for k in wanted]
    operations = Block(block.graph, block.inputs, tuple(outputs), block.effects).operations()
    needed = {id(t) for t in (*outputs, *(t for op in operations for t in op.inputs))}
    inputs = [(t, value) for t, value in zip(block.inputs, arguments) if id(t) in needed]

    def compute(lanes: Lanes, values: Sequence[tuple[tf.Tensor, Value]]) -> list[Value]:
        inner = batcher.within(lanes, values)
        found = inner.run(outputs, block.effects)
        return list(map(inner.widened, found, wanted.values(), outputs))

    if not block.effects and all(op.type in ("Const", "Identity") for op in operations):
        return dict(zip(wanted, compute(batcher.lanes, inputs)))
    moved = [t for t, value in inputs if value.kind]
    moved += [t for t, kind in zip(outputs, wanted.values()) if kind]

    def run() -> list[tf.Tensor]:
        if not working_set.pays(batcher.lanes, operations, moved, runs=1):
            return [t for v in compute(batcher.lanes.only(mask), inputs) for t in v.tensors()]
        subset = working_set.WorkingSet(batcher.lanes, mask)
        lanes = subset.lanes.only(subset.gather(mask))
        found = compute(lanes, [(t, subset.narrowed(value)) for t, value in inputs])
        return [subset.spread(v.tensor) if v.kind else v.tensor for v in found]

    def skip() -> list[tf.Tensor]:
        values = (
            idle.get(k) or _stand_in(batcher, block.outputs[k], kind) for k, kind in wanted.items()
        )
        return [t for value in values for t in value.tensors()]

    branches = [Branch(run, cond.options, "rows"), Branch(skip, cond.options, "no_rows")]
    guarded = join_branches(
        tf.reduce_any(mask), False, branches, [b.result for b in branches], cond.options
    )
    tensors = iter(stage.run_cond(guarded))
    return {k: Value.take(kind, tensors, None) for k, kind in wanted.items()}


def _with_lengths(mask: tf.Tensor, value: Value, before: Value | None) -> Value:
    if value.lengths is None:
        return value
    others = 0 if before is None else before.lengths
    return dataclasses.replace(value, lengths=tf.where(mask, value.lengths, others))


def _merged(
    batcher: "Batcher",
    op: tf.Operation,
    position: int,
    mask: tf.Tensor,
    new: Value,
    old: Value,
    served: tf.Tensor,
) -> Value:
    options = batcher.lanes.options
    if new.is_list:
        item = batcher.typed(op.outputs[position])()
        items = lists.selected(mask, new.tensor, old.tensor, item, options)
        return _with_lengths(mask, dataclasses.replace(new, tensor=items), old)
    if any(rows.may_be_padded(branch.outputs[position]) for branch in read_cond(op).branches):
        shape = op.outputs[position].shape
        return Value(select(mask, *_padded_alike(new.tensor, old.tensor, shape)), True)
    return Value(merge(mask, new.tensor, old.tensor, served, options), True)


def _padded_alike(first: tf.Tensor, second: tf.Tensor, shape: tf.TensorShape) -> list[tf.Tensor]:
    """Appends zeros to the shorter batch. Either may be an empty stand-in of any rank."""
    rank = shape.rank + 1
    sizes = [tf.pad(tf.shape(t), [[0, rank - tf.rank(t)]]) for t in (first, second)]
    most = tf.maximum(*sizes)
    padded = [
        tf.pad(tf.reshape(t, own), tf.stack([tf.zeros_like(own), most - own], 1))
        for t, own in zip((first, second), sizes)
    ]
    return [tf.ensure_shape(t, [None, *shape]) for t in padded]
