"""Immutable descriptions of a loop and of a conditional.

A construct names tensors of two graphs: outer ones, where it runs, and inner ones, in the graph of
its body. Only `emit` and `read` know at which position of an op each of them stands.
"""

import dataclasses
from collections.abc import Iterable

import tensorflow as tf

from tf_sluice.ir.block import Block, operations_between
from tf_sluice.ir.tensor_map import TensorMap, TensorSet

LOOP_OPS = frozenset(
    ["SluiceWhile", "SluiceStatelessWhile", "SluiceXlaWhile", "While", "StatelessWhile"]
)
IF_OPS = frozenset(["SluiceIf", "SluiceStatelessIf", "SluiceXlaIf", "If", "StatelessIf"])
CASE_OPS = frozenset(["SluiceCase", "SluiceStatelessCase", "Case", "StatelessCase"])
CONSTRUCT_OPS = LOOP_OPS | IF_OPS | CASE_OPS


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user asked of a construct. Constructs derived from it inherit these."""

    name: str
    source: str = ""
    parallel_iterations: int = 10
    jit_compile: bool | None = None
    checkpoints: int | None = None
    for_xla: bool = False  # XLA will compile it, by `jit_compile` here or further out.
    stock_names: bool = False
    # "blocks" for a loop that a rewrite split, and "block" for the short loop inside that one.
    tier: str = "whole"

    def named(self, suffix: str) -> "Options":
        return dataclasses.replace(self, name=f"{self.name}_{suffix}")


@dataclasses.dataclass(frozen=True, eq=False)
class Invariant:
    outer: tf.Tensor
    inner: tf.Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Carry:
    initial: tf.Tensor  # outer
    current: tf.Tensor  # inner: the value as an iteration begins, and the carry's identity
    next: tf.Tensor  # inner


# The value of each carry after its loop, keyed by `Carry.current`.
Finals = TensorMap[tf.Tensor]


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """Runs while `predicate` holds. The predicate and the body are slices of one graph.

    Scanned inputs and stacked outputs are invariants and carries used in a certain way, which
    `rows` recognises, so that loops written by hand have them too.
    """

    graph: tf.Graph
    counter: Carry  # Counts iterations from zero.
    limit: Invariant | None  # The second input of the op. The predicate tests it, if it applies.
    carries: tuple[Carry, ...]
    invariants: tuple[Invariant, ...]
    predicate: tf.Tensor
    predicate_effects: tuple[tf.Operation, ...]
    effects: tuple[tf.Operation, ...]
    options: Options

    @property
    def all_carries(self) -> tuple[Carry, ...]:
        return (self.counter, *self.carries)

    @property
    def all_invariants(self) -> tuple[Invariant, ...]:
        return (self.limit, *self.invariants) if self.limit else self.invariants

    def outer_values(self) -> TensorMap[tf.Tensor]:
        """The outer tensor for each inner invariant."""
        return TensorMap((i.inner, i.outer) for i in self.all_invariants)

    def inputs(self) -> TensorSet:
        return TensorSet([*(c.current for c in self.all_carries), *self.outer_values()])

    def body_operations(self) -> list[tf.Operation]:
        return operations_between(self.inputs(), [c.next for c in self.all_carries], self.effects)

    def predicate_operations(self) -> list[tf.Operation]:
        return operations_between(self.inputs(), [self.predicate], self.predicate_effects)

    def operations(self) -> list[tf.Operation]:
        return list(dict.fromkeys(self.predicate_operations() + self.body_operations()))

    def plus(self, carries: Iterable[Carry] = (), invariants: Iterable[Invariant] = ()) -> "Loop":
        return dataclasses.replace(
            self, carries=(*self.carries, *carries), invariants=(*self.invariants, *invariants)
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Cond:
    """Applies one branch to `inputs`.

    With `by_index`, the selector is an int32 and any value out of range picks the last branch.
    Otherwise the branches are those for true and for false.
    """

    selector: tf.Tensor
    by_index: bool
    inputs: tuple[tf.Tensor, ...]
    branches: tuple[Block, ...]
    options: Options
