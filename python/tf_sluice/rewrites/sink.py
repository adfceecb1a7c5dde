"""Takes products that the loop only sums or stacks out of it, as one product afterwards."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_sluice.ir import rows, static
from tf_sluice.ir.block import is_plain
from tf_sluice.ir.constructs import Carry, Finals
from tf_sluice.ir.tensor_map import TensorMap, TensorSet
from tf_sluice.rewrites import budget
from tf_sluice.rewrites.outcome import Declined, Facts, Rewritten, count_of
from tf_sluice.rewrites.sequence import Sequences, as_matrix, times_matrix

_ADDITIONS = frozenset(["Add", "AddN", "AddV2"])
_GUESSED_ROWS = 16


@dataclasses.dataclass(frozen=True, eq=False)
class _Sum:
    """A carry to which each iteration adds terms, and which nothing reads."""

    carry: Carry
    products: list[tf.Operation]
    others: list[tf.Tensor]


class Plan:
    def __init__(self, facts: Facts) -> None:
        self.sums: list[_Sum] = []
        self.stacks: list[rows.Stack] = []
        if not any(op.type == "MatMul" for op in facts.operations):
            return
        self._facts = facts
        self._inputs = facts.loop.inputs()
        self._uses = rows.use_counts(facts.loop, facts.operations)
        self.sums = [found for carry in facts.loop.carries if (found := self._as_sum(carry))]
        self.stacks = list(filter(self._is_projection, rows.stacks_of(facts.loop, facts.counting)))

    def operands(self) -> TensorSet:
        summed = [t for found in self.sums for op in found.products for t in op.inputs]
        return TensorSet([*summed, *(stack.value.op.inputs[0] for stack in self.stacks)])

    @property
    def demand(self) -> budget.Demand:
        matrices = [found.carry.current for found in self.sums if found.products]
        matrices += [stack.value.op.inputs[1] for stack in self.stacks]
        # Each operand is held as a list, and then as a dense tensor.
        return budget.Demand([*self.operands()] * 2, matrices)

    def _as_sum(self, carry: Carry) -> _Sum | None:
        shape = carry.current.shape
        if not carry.current.dtype.is_floating or not shape.is_fully_defined():
            return None
        terms, pending = [], [carry.next]
        while pending:
            tensor = pending.pop()
            is_link = tensor.op.type in _ADDITIONS or tensor.op.type == "Identity"
            if (
                self._is_private(tensor)
                and is_link
                and all(t.shape == shape for t in tensor.op.inputs)
            ):
                pending += tensor.op.inputs
            else:
                terms.append(tensor)
        if self._uses.get(carry.current, 0) != 1 or not any(t is carry.current for t in terms):
            return None
        terms = [t for t in terms if t is not carry.current]
        products = [
            t.op for t in terms if self._is_private(t) and _is_worth_summing(self._facts, t.op)
        ]
        return _Sum(carry, products, [t for t in terms if t.op not in products])

    def _is_private(self, tensor: tf.Tensor) -> bool:
        return tensor not in self._inputs and self._uses[tensor] == 1 and is_plain(tensor.op)

    def _is_projection(self, stack: rows.Stack) -> bool:
        """Whether the loop fills a whole new list with `state @ matrix`."""
        op, count = stack.value.op, self._facts.counting.static_count()
        if op.type != "MatMul" or not self._is_private(stack.value) or op.get_attr("transpose_a"):
            return False
        if op.inputs[1] not in self._facts.loop.outer_values() or count is None:
            return False
        if not all(t.shape.is_fully_defined() for t in op.inputs) or stack.progression.terms:
            return False
        order = (stack.progression.step, stack.progression.constant)
        is_whole = (
            order in ((1, 0), (-1, count - 1)) and rows.reserved_size(stack.carry.initial) == count
        )
        return is_whole and _pays(self._facts, op.inputs[1], op.inputs[0].shape[0])


def sink_products(facts: Facts) -> Rewritten | Declined:
    """Replaces `total += a.T @ b`, and stacked outputs `h @ W`, by one product of stacked rows.

    Sums of an operand's rows, as for a bias, move with it.

    Requires: a counted loop that does not read the total or the outputs.
    Costs: the operands of all iterations, within the budget.
    """
    if refusal := budget.refusal(facts):
        return refusal
    plan = Plan(facts)
    if not (operands := plan.operands()):
        return Declined("no small product is only summed or stacked")
    if not plan.demand.fits(facts):
        return budget.OVER_BUDGET
    loop, gathered = facts.loop, _Gathered(facts, operands)
    carries = {carry: carry for carry in loop.carries}
    sunk_sums = []
    for found in plan.sums:
        row_sums = [t for t in found.others if _summed_operand(t, operands) is not None]
        if not found.products and not row_sums:
            continue
        rest = [t for t in found.others if not any(t is s for s in row_sums)]
        sunk_sums.append((found, row_sums, bool(rest)))
        if not rest:
            del carries[found.carry]
            continue
        with loop.graph.as_default():
            total = functools.reduce(tf.add, rest, found.carry.current)
        carries[found.carry] = dataclasses.replace(found.carry, next=total)
    for stack in plan.stacks:
        del carries[stack.carry]

    def finish(finals: Finals) -> None:
        matrix_of = functools.partial(gathered.matrix, finals)
        for found, row_sums, has_rest in sunk_sums:
            terms = [_contract(op, matrix_of) for op in found.products]
            for term in row_sums:
                stacked = matrix_of(_summed_operand(term, operands), False)
                terms.append(tf.reshape(tf.reduce_sum(stacked, 0), term.shape))
            terms.append(finals[found.carry.current] if has_rest else found.carry.initial)
            finals[found.carry.current] = functools.reduce(tf.add, terms)
        for stack in plan.stacks:
            finals[stack.carry.current] = rows.as_list(_project(stack, gathered, finals))

    remaining = dataclasses.replace(loop, carries=(*carries.values(), *gathered.carries()))
    products = [op for found in plan.sums for op in found.products] + plan.stacks
    return Rewritten(remaining, count_of(products, "product"), finish)


class _Gathered:
    """All iterations' values of the operands: computed outside where possible, else stacked."""

    def __init__(self, facts: Facts, operands: TensorSet) -> None:
        self.outer = facts.loop.outer_values()
        self._count, self._capacity = facts.count, facts.capacity
        self._sequences = Sequences(facts)
        counter = facts.loop.counter.current
        self._stacks = TensorMap(
            (t, rows.new_stack(t, counter, self._capacity))
            for t in operands
            if t not in self._sequences.scanned
        )
        self._values: TensorMap[tf.Tensor] = TensorMap()

    def carries(self) -> list[Carry]:
        return [carry for _, carry in self._stacks.items()]

    def values(self, finals: Finals, operand: tf.Tensor) -> tf.Tensor:
        if operand not in self._stacks:
            values = self._sequences.of(operand)
            if isinstance(self._count, int):
                return values
            is_run = tf.range(self._capacity) < self._count
            return tf.where(is_run[:, None, None], values, tf.zeros([], values.dtype))
        if operand not in self._values:
            items = finals[self._stacks[operand].current]
            self._values[operand] = rows.as_dense(items, operand, self._capacity)
        return self._values[operand]

    def matrix(self, finals: Finals, operand: tf.Tensor, transpose: bool) -> tf.Tensor:
        """The rows, or with `transpose` the columns, of all iterations, one below the other."""
        if operand in self._stacks and not operand.shape.is_fully_defined():
            if operand not in self._values:
                items = finals[self._stacks[operand].current]
                self._values[operand] = rows.concatenated(items, operand)
            return self._values[operand]
        values = self.values(finals, operand)
        if transpose and operand.shape[1] == 1:
            return tf.squeeze(values, 2)
        return as_matrix(tf.transpose(values, [0, 2, 1]) if transpose else values)


def _pays(facts: Facts, matrix: tf.Tensor, rows_per_iteration: int | None) -> bool:
    factor, overhead = facts.engine.sink_factor, facts.engine.sink_overhead
    height, width = matrix.shape
    stacked = (height + width) * (rows_per_iteration or _GUESSED_ROWS)
    return rows_per_iteration != 0 and height * width >= factor * stacked + overhead


def _is_worth_summing(facts: Facts, op: tf.Operation) -> bool:
    """Whether `op` is a product over a short axis, which stacking makes long."""
    if op.type != "MatMul" or any(t.shape.rank != 2 for t in op.inputs):
        return False
    is_by_rows = op.get_attr("transpose_a") and not op.get_attr("transpose_b")
    # Operands whose number of rows may vary can be joined only along those rows.
    if not is_by_rows and not all(t.shape.is_fully_defined() for t in op.inputs):
        return False
    return _pays(facts, op.outputs[0], op.inputs[0].shape[0 if op.get_attr("transpose_a") else 1])


def _contract(op: tf.Operation, matrix_of: Callable[[tf.Tensor, bool], tf.Tensor]) -> tf.Tensor:
    left = matrix_of(op.inputs[0], not op.get_attr("transpose_a"))
    right = matrix_of(op.inputs[1], op.get_attr("transpose_b"))
    return tf.raw_ops.MatMul(a=left, b=right, transpose_a=True)


def _project(stack: rows.Stack, gathered: _Gathered, finals: Finals) -> tf.Tensor:
    op = stack.value.op
    states = gathered.values(finals, op.inputs[0])
    result = times_matrix(states, gathered.outer[op.inputs[1]], op.get_attr("transpose_b"))
    return result if stack.progression.step == 1 else tf.reverse(result, [0])


def _summed_operand(term: tf.Tensor, operands: TensorSet) -> tf.Tensor | None:
    """The operand, if any, whose rows `term` adds up."""
    op = term.op.inputs[0].op if term.op.type == "Reshape" else term.op
    if op.type not in ("Sum", "BiasAddGrad") or op.inputs[0] not in operands:
        return None
    axes = static.value_of(op.inputs[1]) if op.type == "Sum" else [0]
    return op.inputs[0] if axes is not None and np.array_equal(np.ravel(axes), [0]) else None
