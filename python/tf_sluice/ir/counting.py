"""Which integers of a loop advance in equal steps, and how often the loop can run."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tf_sluice.ir import static
from tf_sluice.ir.block import skip_identities
from tf_sluice.ir.constructs import Carry, Loop
from tf_sluice.ir.tensor_map import TensorMap

_INT32_MAX = int(np.iinfo(np.int32).max)
_INT64_MAX = int(np.iinfo(np.int64).max)
_SIGNS = {"Add": 1, "AddV2": 1, "Sub": -1}
# For each comparison of a and b: the sign of b - a while it holds, and whether a == b counts.
_COMPARISONS = {"Less": (1, 0), "LessEqual": (1, 1), "Greater": (-1, 0), "GreaterEqual": (-1, 1)}
_DEEPEST_EXPRESSION = 12


@dataclasses.dataclass(frozen=True, eq=False)
class Progression:
    """`step * counter + constant + sum(factor * tensor)`, over outer scalar tensors."""

    step: int
    constant: int = 0
    terms: tuple[tuple[int, tf.Tensor], ...] = ()

    def plus(self, other: "Progression", sign: int) -> "Progression":
        scaled = other.times(sign)
        return Progression(
            self.step + scaled.step, self.constant + scaled.constant, self.terms + scaled.terms
        )

    def times(self, factor: int) -> "Progression":
        terms = tuple((factor * k, t) for k, t in self.terms)
        return Progression(self.step * factor, self.constant * factor, terms)

    @property
    def is_counter(self) -> bool:
        return self.step == 1 and self.constant == 0 and not self.terms

    def start(self, dtype: tf.DType) -> tf.Tensor:
        """Builds the value in the first iteration."""
        value = tf.constant(self.constant, dtype)
        for factor, tensor in self.terms:
            value += tf.cast(tensor, dtype) * factor
        return value

    def at(self, counter: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        """Builds the value in iteration `counter`, which may be a vector."""
        counter = tf.cast(counter, dtype)
        return counter if self.is_counter else counter * self.step + self.start(dtype)


class Counting:
    """The progressions and trip count of one loop."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._outer = loop.outer_values()
        self.inductions: TensorMap[Progression] = TensorMap()
        for carry in loop.all_carries:
            if (step := self._step_of(carry)) is not None:
                start = _invariant(carry.initial)
                self.inductions[carry.current] = dataclasses.replace(start, step=step)
        tests = list(map(self._margin_of, _conjuncts(loop.predicate)))
        self._margins = [margin for margin in tests if margin is not None]
        # Whether the trip count is known when the loop starts.
        self.is_counted = len(self._margins) == len(tests)

    def progression(self, tensor: tf.Tensor, depth: int = 0) -> Progression | None:
        if not _is_index(tensor) or depth > _DEEPEST_EXPRESSION:
            return None
        if tensor in self.inductions:
            return self.inductions[tensor]
        if tensor in self._outer:
            return _invariant(self._outer[tensor])
        op = tensor.op
        if op.type not in (*_SIGNS, "Mul", "Identity", "Cast"):
            value = static.integer_of(tensor)
            return None if value is None else Progression(0, value)
        operands = [self.progression(t, depth + 1) for t in op.inputs]
        first, last = operands[0], operands[-1]
        if first is None or last is None:
            return None
        if op.type in _SIGNS:
            return first.plus(last, _SIGNS[op.type])
        if op.type == "Mul":
            for factor, other in ((first, last), (last, first)):
                if not factor.step and not factor.terms:
                    return other.times(factor.constant)
            return None
        is_narrowing = tensor.dtype.size < op.inputs[0].dtype.size
        return None if is_narrowing else first

    def static_count(self) -> int | None:
        """The trip count, if it is the same in every run."""
        is_static = self.is_counted and not any(margin.terms for margin in self._margins)
        return self.static_bound() if is_static else None

    def static_bound(self) -> int | None:
        """The most iterations that any run can take, if that is known."""
        bounds = [max(0, -(m.constant // m.step)) for m in self._margins if not m.terms]
        bounds += [b for m in self._margins if (b := _static_cap(m)) is not None]
        return min(bounds) if bounds and min(bounds) <= _INT32_MAX else None

    def count(self) -> int | tf.Tensor:
        """Builds the trip count of a counted loop."""
        count = self.static_count()
        return _least(self._margins) if count is None else count

    def compile_time_bound(self) -> int | tf.Tensor | None:
        """Builds a bound on the trip count that XLA can size a buffer by, if there is one."""
        margins = [capped for m in self._margins if (capped := _compile_time_part(m))]
        if all(not margin.terms for margin in margins):
            return self.static_bound()
        return _least(margins)

    def _step_of(self, carry: Carry) -> int | None:
        op = skip_identities(carry.next).op
        if not _is_index(carry.current) or op.type not in _SIGNS:
            return None
        for own, other in (op.inputs, op.inputs[::-1])[: 1 if op.type == "Sub" else 2]:
            if skip_identities(own) is carry.current:
                step = static.integer_of(self._outer.get(other, other))
                return None if step is None else step * _SIGNS[op.type]
        return None

    def _margin_of(self, test: tf.Tensor) -> Progression | None:
        """A falling progression that is positive exactly while `test` holds."""
        if test.op.type not in _COMPARISONS:
            return None
        left, right = map(self.progression, test.op.inputs)
        if left is None or right is None:
            return None
        sign, slack = _COMPARISONS[test.op.type]
        margin = right.plus(left, -1).times(sign).plus(Progression(0, slack), 1)
        return margin if margin.step < 0 else None


def _is_index(tensor: tf.Tensor) -> bool:
    return tensor.dtype in (tf.int32, tf.int64) and tensor.shape.rank == 0


def _invariant(tensor: tf.Tensor) -> Progression:
    value = static.integer_of(tensor)
    return Progression(0, 0, ((1, tensor),)) if value is None else Progression(0, value)


def _conjuncts(predicate: tf.Tensor) -> Iterator[tf.Tensor]:
    predicate = skip_identities(predicate)
    if predicate.op.type == "LogicalAnd":
        for operand in predicate.op.inputs:
            yield from _conjuncts(operand)
    elif predicate.op.type != "Const" or not np.all(static.value_of(predicate)):
        yield predicate


def _least(margins: list[Progression]) -> tf.Tensor:
    """Builds the first iteration in which one of the margins is no longer positive."""
    count = None
    for margin in margins:
        bound = _sole_bound(margin)
        if bound is None or bound.dtype != tf.int32:
            longest = min(_INT32_MAX * -margin.step, _INT64_MAX)
            distance = tf.clip_by_value(margin.start(tf.int64), 0, longest)
            bound = tf.cast(_divided_up(distance, -margin.step), tf.int32)
        count = bound if count is None else tf.minimum(count, bound)
    return tf.maximum(count, 0)


def _divided_up(distance: tf.Tensor, stride: int) -> tf.Tensor:
    """The exact ceiling of a quotient below 2**31. TFLite can divide neither int64 nor float64."""
    if stride == 1:
        return distance
    roughly = lambda rest: tf.cast(tf.cast(rest, tf.float32) * (1 / stride), tf.int64)
    quotient = roughly(distance)
    quotient += roughly(distance - quotient * stride)
    rest = distance - quotient * stride
    return quotient - 1 + sum(tf.cast(rest > edge, tf.int64) for edge in (-stride, 0, stride))


def _sole_bound(margin: Progression) -> tf.Tensor | None:
    """`n`, if the margin is that of `counter < n`."""
    is_plain = (margin.step, margin.constant, len(margin.terms)) == (-1, 0, 1)
    return margin.terms[0][1] if is_plain and margin.terms[0][0] == 1 else None


def _caps(margin: Progression) -> list[tf.Tensor]:
    """`a` and `b`, if the margin is that of `counter < minimum(a, b)`."""
    bound = _sole_bound(margin)
    if bound is None:
        return []
    source = skip_identities(static.source_of(bound))
    is_minimum = tf.is_symbolic_tensor(source) and source.op.type == "Minimum"
    return list(source.op.inputs) if is_minimum else []


def _static_cap(margin: Progression) -> int | None:
    caps = [cap for cap in map(static.integer_of, _caps(margin)) if cap is not None]
    return max(0, min(caps)) if caps else None


def _compile_time_part(margin: Progression) -> Progression | None:
    if all(static.is_fixed_at_compile_time(t) for _, t in margin.terms):
        return margin
    for cap in filter(static.is_fixed_at_compile_time, _caps(margin)):
        return dataclasses.replace(_invariant(cap), step=-1)
    return None
