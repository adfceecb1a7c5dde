"""Gives a TensorArray with `dynamic_size` a fixed buffer, which is all that XLA can loop over.

The outermost loop that writes the array enlarges it beforehand by as much as it can ever grow,
carries its true length as an integer, and cuts it to that length afterwards.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import stage
from tf_sluice import tf_internals as internals
from tf_sluice.ir import bounds, emit, graphs, rows, static
from tf_sluice.ir.block import Block, skip_identities
from tf_sluice.ir.bounds import Size
from tf_sluice.ir.constructs import CONSTRUCT_OPS, LOOP_OPS, Carry, Finals, Invariant, Loop
from tf_sluice.ir.counting import Counting
from tf_sluice.ir.read import read_cond, read_loop
from tf_sluice.ir.tensor_map import TensorMap

_WRITE = "TensorListSetItem"
_IGNORE_LENGTH = frozenset(["TensorListGetItem", "TensorListGather", "TensorListElementShape"])


@dataclasses.dataclass(frozen=True, eq=False)
class _Roomy:
    """A list of `capacity` rows that stands for its first `length`."""

    items: tf.Tensor
    length: Size
    capacity: Size

    def trimmed(self) -> tf.Tensor:
        items = rows.as_list(rows.stacked(self.items)[: self.length])
        items.op._sluice_roomy = self
        # TensorFlow's gradient would make a compiled function return the cut tensor a second
        # time, and XLA loses the size of the second one.
        items.op._gradient_function = lambda op, given: (rows.stacked(given, items), None)
        return items

    def enlarged(self, capacity: Size) -> tf.Tensor:
        dense = rows.stacked(self.items)
        spare = tf.concat([[capacity - self.capacity], tf.shape(dense)[1:]], 0)
        return rows.as_list(tf.concat([dense, tf.zeros(spare, dense.dtype)], 0))


def run_loop(loop: Loop, leaves: Sequence[Any]) -> Finals:
    """`stage.run_loop`, for a loop whose user passed `leaves`."""
    if not loop.options.for_xla:
        return stage.run_loop(loop)
    passed = TensorMap(
        (v.flow, v) for v in leaves if isinstance(v, tf.TensorArray) and v.flow.dtype == tf.variant
    )
    carries, arrays = [], []
    for carry in loop.carries:
        array = passed.get(carry.initial, None)
        carries.append(carry if array is None else _declare_rows(carry, array))
        if array is not None and array.dynamic_size and _starts_here(array.flow):
            arrays.append(carries[-1])
    loop = dataclasses.replace(loop, carries=tuple(carries))
    if not arrays:
        return stage.run_loop(loop)
    sizes = [_sizes(c.initial) for c in arrays]
    initials = TensorMap((c.current, tf.convert_to_tensor(s[0])) for c, s in zip(arrays, sizes))
    lengths = None
    try:
        loop, lengths = _with_lengths(loop, initials)
        most = TensorMap((initials[c.current], s[1]) for c, s in zip(arrays, sizes))
        capacities = [bounds.largest(loop, lengths[c.current], most) for c in arrays]
    except bounds.Unbounded as error:
        if loop.options.jit_compile and lengths is not None:
            return stage.run_loop(loop)  # An op that compiles itself starts again with more room.
        raise ValueError(
            f"{loop.options.name} ({loop.options.source}): under XLA a TensorArray with "
            f"dynamic_size=True needs a bound on its size, but {error}. Give the loop a constant "
            "`maximum_iterations`, or the array a fixed `size`."
        ) from None
    roomy = {c: _with_room(c.initial, capacity) for c, capacity in zip(arrays, capacities)}
    carries = [dataclasses.replace(c, initial=roomy.get(c, c.initial)) for c in loop.carries]
    finals = stage.run_loop(dataclasses.replace(loop, carries=tuple(carries)))
    for array, capacity in zip(arrays, capacities):
        length = _final_length(loop, lengths[array.current], finals)
        finals[array.current] = _Roomy(finals[array.current], length, capacity).trimmed()
    return finals


def _declare_rows(carry: Carry, array: tf.TensorArray) -> Carry:
    """Gives a new list the row shape that tracing found, so that XLA can allocate it at once."""
    op, shape = _origin(array.flow).op, array.element_shape
    if op.type != "TensorListReserve" or not shape.is_fully_defined():
        return carry
    declared = rows.lists.tensor_list_reserve(shape, op.inputs[1], array.dtype)
    return dataclasses.replace(carry, initial=declared)


def keep_growing(result: Any) -> Any:
    """Lets the arrays that a loop returned take further writes."""
    for array in tf.nest.flatten(result):
        if isinstance(array, tf.TensorArray) and (roomy := _roomy_of(array.flow)):
            array._implementation.write = _appender(array, roomy)
    return result


def _appender(array: tf.TensorArray, roomy: _Roomy) -> Any:
    write = array._implementation.write

    def append(index: Any, value: Any, name: str | None = None) -> tf.TensorArray:
        if tf.compat.v1.get_default_graph() is not roomy.items.graph:
            return write(index, value, name)
        index, value = tf.cast(index, tf.int32), tf.convert_to_tensor(value, array.dtype)
        capacity = bounds.maximum(roomy.capacity, static.integer_of(index) or 0) + 1
        # An index known only at run time may lie further out. The kernel then makes room or raises.
        is_at_end = index.op.type == "TensorListLength" and _roomy_of(index.op.inputs[0]) is roomy
        may_grow = not is_at_end and static.integer_of(index) is None
        items = roomy.enlarged(capacity)
        items = rows.lists.tensor_list_set_item(items, index, value, may_grow, name)
        flow = _Roomy(items, tf.maximum(roomy.length, index + 1), capacity).trimmed()
        return keep_growing(internals.tensor_array_ops.build_ta_with_new_flow(array, flow))

    return append


def _origin(items: tf.Tensor) -> tf.Tensor:
    return skip_identities(static.source_of(skip_identities(items)))


def _roomy_of(items: tf.Tensor) -> _Roomy | None:
    items = _origin(items)
    return getattr(items.op, "_sluice_roomy", None) if tf.is_symbolic_tensor(items) else None


def _starts_here(items: tf.Tensor) -> bool:
    """Whether the list is not, or not made from, a variable of a loop further out."""
    items = _origin(items)
    if items.op.type in (_WRITE, *CONSTRUCT_OPS):
        return all(_starts_here(t) for t in items.op.inputs if t.dtype == tf.variant)
    return items.op.type != "Placeholder"


def _sizes(items: tf.Tensor) -> tuple[Size, Size]:
    """The length of a list from before the loop, and a bound on that."""
    op = _origin(items).op
    if roomy := _roomy_of(items):
        return roomy.length, roomy.capacity
    if op.type == _WRITE:
        end = bounds.known(op.inputs[1]) + 1
        length, most = _sizes(op.inputs[0])
        return bounds.maximum(length, end), bounds.maximum(most, end)
    is_new = op.type == "TensorListReserve"
    length = bounds.known(op.inputs[1] if is_new else rows.lists.tensor_list_length(items))
    return length, length


def _with_room(items: tf.Tensor, capacity: Size) -> tf.Tensor:
    """Repeats the writes that made `items`, which lost those past its end, on a longer list."""
    op = _origin(items).op
    if op.type == _WRITE:
        return rows.lists.tensor_list_set_item(_with_room(op.inputs[0], capacity), *op.inputs[1:])
    if op.type == "TensorListReserve":
        element = rows.element_spec(op.outputs[0])
        return rows.lists.tensor_list_reserve(element.shape, capacity, element.dtype)
    return (_roomy_of(items) or _Roomy(items, *_sizes(items))).enlarged(capacity)


def _with_lengths(loop: Loop, initials: TensorMap[tf.Tensor]) -> tuple[Loop, TensorMap[Carry]]:
    """Adds the length of each of the given inner inputs, which are lists, to the loop."""
    with loop.graph.as_default():
        entering = TensorMap((t, graphs.placeholder(length)) for t, length in initials.items())
    lengths = _Lengths(entering, loop.operations())
    added = TensorMap(
        (c.current, Carry(initials[c.current], entering[c.current], lengths.of(c.next)))
        for c in loop.carries
        if c.current in initials
    )
    for carry in loop.carries:
        if carry.next in lengths.known and carry.current not in added:
            _refuse(carry.next.op)
    carries = [
        dataclasses.replace(c, next=lengths.true[c.next]) if c.next in lengths.true else c
        for c in loop.carries
    ]
    fixed = [Invariant(initials[t], entering[t]) for t in initials if t not in added]
    loop = dataclasses.replace(loop, carries=tuple(carries))
    return loop.plus([carry for _, carry in added.items()], fixed), added


class _Lengths:
    """Computes the lengths of lists beside the ops of a block, and makes `size()` report them."""

    def __init__(self, entering: TensorMap[tf.Tensor], operations: Sequence[tf.Operation]) -> None:
        self.known = TensorMap(entering.items())
        self.true: TensorMap[tf.Tensor] = TensorMap()  # For the results of `size()`.
        for op in operations:
            for position, tensor in enumerate(op.inputs):
                if tensor in self.true:
                    op._update_input(position, self.true[tensor])
            if any(t in self.known for t in op.inputs):
                with graphs.beside(op):
                    self._follow(op)

    def of(self, items: tf.Tensor) -> tf.Tensor:
        return self.known[items] if items in self.known else _refuse(items.op)

    def _follow(self, op: tf.Operation) -> None:
        if op.type in LOOP_OPS:
            loop = read_loop(op)
            inner = zip(emit.positions_of(op), op.inputs)
            initials = TensorMap(
                (t, self.known[outer]) for t, outer in inner if outer in self.known
            )
            loop, added = _with_lengths(loop, initials)
            finals = emit.enlarge_loop(op, loop)
            for items, initial in initials.items():
                self.known[finals[items]] = (
                    finals[added[items].current] if items in added else initial
                )
        elif op.type in CONSTRUCT_OPS:
            self._follow_cond(op)
        elif op.type == _WRITE:
            length, index = self.of(op.inputs[0]), op.inputs[1]
            is_appended = skip_identities(index) is length
            self.known[op.outputs[0]] = length + 1 if is_appended else tf.maximum(length, index + 1)
        elif op.type in ("Identity", "StopGradient"):
            self.known[op.outputs[0]] = self.known[op.inputs[0]]
        elif op.type == "TensorListLength":
            self.true[op.outputs[0]] = self.known[op.inputs[0]]
        elif op.type not in _IGNORE_LENGTH:
            _refuse(op)

    def _follow_cond(self, op: tf.Operation) -> None:
        cond = read_cond(op)
        given = [k for k, t in enumerate(cond.inputs) if t in self.known]
        passed = [self.known[cond.inputs[k]] for k in given]
        branches = []
        returned: list[int] = []
        for branch in cond.branches:
            with branch.graph.as_default():
                arguments = list(map(graphs.placeholder, passed))
            entering = TensorMap(zip((branch.inputs[k] for k in given), arguments))
            lengths = _Lengths(entering, branch.operations())
            returned = returned or [k for k, t in enumerate(branch.outputs) if t in lengths.known]
            outputs = [lengths.true.get(t, t) for t in branch.outputs]
            outputs += [lengths.of(branch.outputs[k]) for k in returned]
            inputs = (*branch.inputs, *arguments)
            branches.append(Block(branch.graph, inputs, tuple(outputs), branch.effects))
        count = len(op.outputs)
        if any(len(branch.outputs) != count + len(returned) for branch in branches):
            _refuse(op)
        inputs = (*cond.inputs, *passed)
        emit.enlarge_cond(op, dataclasses.replace(cond, inputs=inputs, branches=tuple(branches)))
        self.known.update(zip((op.outputs[k] for k in returned), op.outputs[count:]))


def _refuse(op: tf.Operation) -> Any:
    raise bounds.Unbounded(f"its size cannot be followed through {op.name} ({op.type})")


def _final_length(loop: Loop, length: Carry, finals: Finals) -> Size:
    """Follows from the trip count where it can, so that XLA knows it if it knows that."""
    counting, tensor, ends = Counting(loop), length.next, []
    while tensor.op.type == "Maximum":
        tensor, end = tensor.op.inputs
        ends.append(end)
    found = [
        counting.progression(t) for t in (ends if tensor is length.current else [*ends, tensor])
    ]
    if not counting.is_counted or None in found:
        return finals[length.current]
    count = counting.count()
    reached = [p.at(i, tf.int32) for p in found if p is not None for i in (0, count - 1)]
    return bounds.known(
        tf.reduce_max(tf.where(count > 0, [length.initial, *reached], length.initial))
    )
