"""Makes a `Loop` or a `Cond` from Python code that builds its ops."""

import contextlib
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

import tensorflow as tf

from tf_sluice.ir import graphs
from tf_sluice.ir.block import Block
from tf_sluice.ir.constructs import Carry, Cond, Invariant, Loop, Options
from tf_sluice.ir.replay import Replay
from tf_sluice.ir.tensor_map import TensorMap, TensorSet


class LoopBuilder:
    """Builds a body inside `with`. Outer tensors that it uses become invariants.

        with LoopBuilder(options, limit=n) as builder:
            total = builder.carry(tf.zeros([]))
            builder.update(total, total + tf.gather(x, builder.counter))
        finals = stage.run_loop(builder.loop())

    The loop ends after `limit` iterations, or when the test given to `only_while` fails.
    """

    def __init__(
        self, options: Options, limit: int | tf.Tensor | None = None, order_effects: bool = True
    ) -> None:
        self.options = options
        self._order_effects = order_effects
        self._outer_graph = tf.compat.v1.get_default_graph()
        self._zero = tf.constant(0, name="counter")
        self._is_limited = limit is not None
        self._outer_limit = tf.convert_to_tensor(-1 if limit is None else limit, tf.int32)
        self._initials: TensorMap[tf.Tensor] = TensorMap()
        self._nexts: TensorMap[tf.Tensor] = TensorMap()
        self._test: tf.Tensor | None = None
        self._test_effects: Sequence[tf.Operation] = ()
        self.graph = graphs.new_graph(graphs.WhileBodyFuncGraph, options, "body")
        with self.graph.as_default():
            self.counter = graphs.placeholder(self._zero)
            self._limit = graphs.placeholder(self._outer_limit)

    def __enter__(self) -> "LoopBuilder":
        self._scope = graphs.building(self.graph, self._order_effects)
        self._effects = self._scope.__enter__()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._scope.__exit__(kind, error, trace)

    def outside(self) -> contextlib.AbstractContextManager[Any]:
        """A scope for ops that run before the loop."""
        return self._outer_graph.as_default()

    def carry(self, initial: tf.Tensor, shape: tf.TensorShape | None = None) -> tf.Tensor:
        """Adds a carry and returns its value at the start of an iteration."""
        with self.graph.as_default():
            current = graphs.placeholder(initial, shape)
        self._initials[current] = initial
        return current

    def update(self, current: tf.Tensor, value: tf.Tensor) -> None:
        self._nexts[current] = self.graph.capture(value)

    def add(self, carry: Carry) -> tf.Tensor:
        """Adds a carry that was made in this builder's graph."""
        self._initials[carry.current] = carry.initial
        self._nexts[carry.current] = carry.next
        return carry.current

    def only_while(self, test: Callable[..., tf.Tensor], *currents: tf.Tensor) -> None:
        """Continues while `test(*currents)` holds. Call it outside the `with`.

        `currents` are carries, or the counter.
        """
        graph = graphs.new_graph(graphs.WhileCondFuncGraph, self.options, "cond")
        with graphs.building(graph, self._order_effects) as effects:
            arguments = [graphs.placeholder(t) for t in currents]
            result = graph.capture(test(*arguments))
        captures = [(i.inner, i.outer) for i in graphs.captures_of(graph)]
        for op in graph.function_captures.control:
            self.graph.function_captures.control.add(op)
        with self.graph.as_default():
            replay = Replay([*zip(arguments, currents), *captures])
            self._test = self.graph.capture(replay.run([result], effects)[0])
        self._test_effects = replay.copies_of(effects)

    def loop(self) -> Loop:
        with self.graph.as_default():
            predicate = self._test
            if self._is_limited:
                below = tf.raw_ops.Less(x=self.counter, y=self._limit)
                predicate = below if predicate is None else tf.logical_and(below, predicate)
            step = tf.raw_ops.AddV2(x=self.counter, y=1)
        return Loop(
            graph=self.graph,
            counter=Carry(self._zero, self.counter, step),
            limit=Invariant(self._outer_limit, self._limit),
            carries=tuple(
                Carry(initial, current, self._nexts.get(current, current))
                for current, initial in self._initials.items()
            ),
            invariants=tuple(graphs.captures_of(self.graph)),
            predicate=predicate,
            predicate_effects=tuple(self._test_effects),
            effects=tuple(self._effects),
            options=self.options,
        )


class Branch:
    """A traced branch, whose `result` is whatever its function returned."""

    def __init__(
        self, build: Callable[[], Any], options: Options, role: str, order_effects: bool = True
    ) -> None:
        self.graph = graphs.new_graph(graphs.CondBranchFuncGraph, options, role)
        with graphs.building(self.graph, order_effects) as self.effects:
            self.result = build()


def join_branches(
    selector: tf.Tensor,
    by_index: bool,
    branches: Sequence[Branch],
    outputs: Sequence[Sequence[tf.Tensor]],
    options: Options,
) -> Cond:
    """The conditional whose branches give `outputs`, on the union of what they capture."""
    inner_outputs = [tuple(map(b.graph.capture, results)) for b, results in zip(branches, outputs)]
    captures = [
        TensorMap((i.outer, i.inner) for i in graphs.captures_of(b.graph)) for b in branches
    ]
    inputs = TensorSet(outer for captured in captures for outer in captured)
    ordered = sorted(inputs, key=lambda t: t.dtype == tf.resource)
    blocks = []
    for branch, captured, results in zip(branches, captures, inner_outputs):
        with branch.graph.as_default():
            arguments = [captured[t] if t in captured else graphs.placeholder(t) for t in ordered]
        blocks.append(Block(branch.graph, tuple(arguments), results, tuple(branch.effects)))
    return Cond(selector, by_index, tuple(ordered), tuple(blocks), options)


def build_cond(
    selector: tf.Tensor,
    by_index: bool,
    builders: Sequence[Callable[[], Sequence[tf.Tensor]]],
    options: Options,
) -> Cond:
    branches = [Branch(build, options, f"branch{k}") for k, build in enumerate(builders)]
    return join_branches(selector, by_index, branches, [b.result for b in branches], options)
