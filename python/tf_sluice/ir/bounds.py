"""Proves how large an integer carry can become, so that a buffer can be sized before its loop."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from tf_sluice.ir import static
from tf_sluice.ir.constructs import CONSTRUCT_OPS, LOOP_OPS, Carry, Loop
from tf_sluice.ir.counting import Counting
from tf_sluice.ir.emit import positions_of
from tf_sluice.ir.read import read_cond, read_loop
from tf_sluice.ir.tensor_map import TensorMap

Size: TypeAlias = int | tf.Tensor


class Unbounded(Exception):
    """No bound could be proved. The message says why, as a clause."""


def known(tensor: tf.Tensor) -> Size:
    value = static.integer_of(tensor)
    return tf.cast(tensor, tf.int32) if value is None else value


def maximum(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else tf.maximum(a, b)


def largest(loop: Loop, carry: Carry, outer_bounds: TensorMap[Size]) -> Size:
    """Builds a bound on `carry`. An outer tensor bounds itself unless `outer_bounds` has it."""
    counting = Counting(loop)
    trips = counting.compile_time_bound()
    if trips is None and not counting.is_counted:
        raise Unbounded("the loop has none")
    entry = lambda t: _Bound(outer_bounds[t] if t in outer_bounds else known(t))
    return _after_loop(loop, carry, counting.count() if trips is None else trips, entry).fixed


@dataclasses.dataclass(frozen=True, eq=False)
class _Bound:
    """At most `fixed`, or at most `growth` more than the largest carry as the iteration began."""

    fixed: Size
    growth: int | None = None

    def join(self, other: "_Bound") -> "_Bound":
        growths = [g for g in (self.growth, other.growth) if g is not None]
        return _Bound(maximum(self.fixed, other.fixed), max(growths, default=None))

    def plus(self, other: "_Bound") -> "_Bound | None":
        if self.growth is None and other.growth is None:
            return _Bound(self.fixed + other.fixed)
        growing, term = (other, self) if self.growth is None else (self, other)
        if term.growth is not None or growing.growth is None or not isinstance(term.fixed, int):
            return None
        return _Bound(growing.fixed + term.fixed, growing.growth + term.fixed)


Lookup = Callable[[tf.Tensor], _Bound]


def _after_loop(loop: Loop, target: Carry, trips: Size, entry: Lookup) -> _Bound:
    inductions, outer = Counting(loop).inductions, loop.outer_values()
    carries = TensorMap((c.current, c) for c in loop.all_carries)
    growing, starts = [target], [entry(target.initial)]

    def of_input(tensor: tf.Tensor) -> _Bound:
        start = entry(outer[tensor] if tensor in outer else carries[tensor].initial)
        if start.growth is None and tensor in outer:
            return start
        if start.growth is None and tensor in inductions:
            return _Bound(start.fixed + max(inductions[tensor].step, 0) * (trips - 1))
        if tensor in carries and carries[tensor] not in growing:
            growing.append(carries[tensor])
        starts.append(start)
        return _Bound(0, 0)

    bound, step = _bounds_within(of_input), _Bound(0, 0)
    for carry in growing:
        step = step.join(bound(carry.next))
    start = functools.reduce(_Bound.join, starts, _Bound(step.fixed))
    total = start.plus(_Bound(step.growth * trips if step.growth else 0))
    assert total is not None  # Only the outermost loop has a tensor for `trips`.
    return total


def _bounds_within(of_input: Lookup) -> Lookup:
    found: TensorMap[_Bound] = TensorMap()

    def bound(tensor: tf.Tensor) -> _Bound:
        if tensor not in found:
            value, op = static.integer_of(tensor), tensor.op
            if value is not None:
                result: _Bound | None = _Bound(value)
            elif op.type == "Placeholder":
                result = of_input(tensor)
            elif op.type in CONSTRUCT_OPS:
                result = _after_construct(tensor, bound)
            else:
                result = _after_arithmetic(op, bound)
            if result is None:
                raise Unbounded(f"it depends on {op.name} ({op.type}), which has none")
            found[tensor] = result
        return found[tensor]

    return bound


def _after_construct(output: tf.Tensor, bound: Lookup) -> _Bound | None:
    op, position = output.op, output.value_index
    if op.type in LOOP_OPS:
        loop, inner = read_loop(op), list(positions_of(op))[position]
        carry = next((c for c in loop.all_carries if c.current is inner), None)
        if carry is None:
            return bound(op.inputs[position])
        trips = Counting(loop).static_bound()
        return None if trips is None else _after_loop(loop, carry, trips, bound)
    cond = read_cond(op)
    outer = TensorMap(pair for b in cond.branches for pair in zip(b.inputs, cond.inputs))
    inside = _bounds_within(lambda t: bound(outer[t]))
    return functools.reduce(_Bound.join, (inside(b.outputs[position]) for b in cond.branches))


def _after_arithmetic(op: tf.Operation, bound: Lookup) -> _Bound | None:
    if op.type == "Cast" and op.inputs[0].dtype == tf.bool:
        return _Bound(1)
    if not op.inputs or not op.inputs[-1].dtype.is_integer:
        return None
    first, last = op.inputs[0], op.inputs[-1]
    if op.type in ("Identity", "Cast"):
        return bound(first)
    if op.type in ("Add", "AddV2"):
        return bound(first).plus(bound(last))
    if op.type in ("Maximum", "Select", "SelectV2"):
        return bound(op.inputs[-2]).join(bound(last))
    if op.type in ("Minimum", "Mul") and static.integer_of(first) is not None:
        first, last = last, first
    constant = static.integer_of(last)
    if constant is None:
        return bound(first) if op.type == "Minimum" else None
    if op.type == "Sub":
        return bound(first).plus(_Bound(-constant))
    if op.type in ("Minimum", "FloorMod"):
        return _Bound(max(constant, 0))
    if op.type == "FloorDiv" and constant > 0:
        return bound(first).join(_Bound(0))
    if op.type == "Mul" and constant >= 0 and bound(first).growth is None:
        return _Bound(bound(first).fixed * constant)
    return None
