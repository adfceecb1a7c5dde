"""A copy of a loop body that can run any number of times, at any time, with the same results.

Variables become values that the copy takes and returns, and other side effects are left out. What
cannot be repeated, such as a random draw, becomes an input, which the forward loop has to save.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from tf_sluice.derivatives import cotangents, variables
from tf_sluice.ir import emit, functions, graphs
from tf_sluice.ir.block import Block, operations_between
from tf_sluice.ir.builder import LoopBuilder, build_cond
from tf_sluice.ir.constructs import CONSTRUCT_OPS, LOOP_OPS, Loop
from tf_sluice.ir.effects import Effect, effect_of
from tf_sluice.ir.read import read_cond, read_loop
from tf_sluice.ir.replay import Replay
from tf_sluice.ir.tensor_map import TensorMap, TensorSet

# The value of each variable that is followed, by the loop's own handle of it.
Contents = TensorMap[tf.Tensor]


@dataclasses.dataclass(frozen=True, eq=False)
class PureBody:
    # The copy of each tensor of the body. Those of the loop's inputs and of `lost` are inputs.
    copies: TensorMap[tf.Tensor]
    lost: TensorSet
    before: Contents  # Inputs too.
    after: Contents


def pure_body(loop: Loop, wanted: Sequence[tf.Tensor]) -> PureBody:
    """Copies the body of `loop`, and the ops in its graph that compute `wanted`."""
    handles = variables.handles_of(loop)
    followed = TensorSet(h for _, h in handles.items() if variables.is_variable(h))
    results = (*wanted, *(carry.next for carry in loop.all_carries))
    block = Block(loop.graph, tuple(loop.inputs()), results, loop.effects)
    changed_by_test = variables.written_by(loop.predicate_operations(), handles)
    followed = TensorSet(h for h in followed if h not in changed_by_test)
    while True:
        graph = graphs.new_graph(graphs.WhileBodyFuncGraph, loop.options, "pure")
        with graphs.building(graph, order_effects=False):
            before = TensorMap((h, cotangents.placeholder_for(h)) for h in followed)
            inputs = [(t, graphs.placeholder(t)) for t in block.inputs if t.dtype != tf.resource]
            copier = _Copier(inputs, handles.items(), before.items(), can_save=True)
            try:
                copier.copy_block(block)
            except _CannotFollow as error:
                followed = TensorSet(h for h in followed if h not in error.handles)
            else:
                return PureBody(copier.replay.values, copier.lost, before, copier.contents)


def recomputation(values: Iterable[tuple[tf.Tensor, tf.Tensor]]) -> Replay:
    """A replay that drops control edges, as the ops have run once already."""
    return Replay(values, has_run=lambda op: True)


class _CannotFollow(Exception):
    """These variables change in a way that the copy cannot reproduce, so reads must be saved."""

    def __init__(self, handles: Iterable[tf.Tensor]) -> None:
        self.handles = TensorSet(handles)


class _Unrepeatable(Exception):
    """The results of a nested construct or call depend on something that cannot be repeated."""


class _Copier:
    """Copies one block into the current graph.

    Args:
      values: the copies of its inputs.
      handles: for each of its resource inputs, the loop's own handle of that resource.
      contents: the values of the variables on entry.
      can_save: whether lost tensors become inputs. Otherwise what depends on them is lost too.
    """

    def __init__(
        self,
        values: Iterable[tuple[tf.Tensor, tf.Tensor]],
        handles: Iterable[tuple[tf.Tensor, tf.Tensor]],
        contents: Iterable[tuple[tf.Tensor, tf.Tensor]],
        can_save: bool = False,
    ) -> None:
        self.replay = recomputation(values)
        self.handles = TensorMap(handles)
        self.contents: Contents = TensorMap(contents)
        self.lost = TensorSet()
        self._can_save = can_save

    def copy_block(self, block: Block) -> None:
        program_order = sorted(block.operations(), key=lambda op: op._id)
        for op in operations_between(TensorSet(block.inputs), [], program_order):
            try:
                self._copy(op)
            except _Unrepeatable:
                self._lose(op)

    def results(self, tensors: Iterable[tf.Tensor]) -> list[tf.Tensor]:
        tensors = list(tensors)
        if not all(t in self.replay.values for t in tensors):
            raise _Unrepeatable
        return [self.replay.values[t] for t in tensors]

    def _copy(self, op: tf.Operation) -> None:
        resources = [t for t in op.inputs if t.dtype == tf.resource]
        if op.type == "Identity" and op.inputs[0] in self.handles:
            self.handles[op.outputs[0]] = self.handles[op.inputs[0]]
        elif not resources and (
            effect_of(op) == Effect.NONE or op.type.startswith("CheckNumerics")
        ):
            self.results(op.inputs)
            self.replay.copy(op)
        elif op.type in variables.ACCESSES:
            self._copy_access(op)
        elif op.type in LOOP_OPS:
            self._copy_loop(op)
        elif op.type in CONSTRUCT_OPS:
            self._copy_cond(op)
        elif op.type in functions.CALL_OPS:
            callee = functions.block_of(functions.functions_of(op)[0], op.graph)
            inner = self._inside(callee.inputs, op.inputs)
            inner.copy_block(callee)
            self._define(op.outputs, inner.results(callee.outputs[: len(op.outputs)]))
            self.contents = inner.contents
        else:
            raise _Unrepeatable

    def _lose(self, op: tf.Operation) -> None:
        if written := self._written_by([op]):
            raise _CannotFollow(written)
        for output in op.outputs:
            if output not in self.handles:
                self.lost.add(output)
                if self._can_save and output.dtype != tf.resource:
                    self.replay.values[output] = graphs.placeholder(output)

    def _written_by(self, operations: Sequence[tf.Operation]) -> list[tf.Tensor]:
        written = variables.written_by(operations, self.handles, everything=self.contents)
        return [handle for handle in written if handle in self.contents]

    def _define(self, tensors: Iterable[tf.Tensor], copies: Iterable[tf.Tensor]) -> None:
        for tensor, copy in zip(tensors, copies):
            copy = tf.identity(copy)  # A tensor of its own, to take the original's shape.
            copy.set_shape(tensor.shape)
            self.replay.values[tensor] = copy

    def _copy_access(self, op: tf.Operation) -> None:
        handle = self.handles.get(op.inputs[0], None)
        if handle is None or handle not in self.contents:
            raise _Unrepeatable
        before = self.contents[handle]
        outputs, after = variables.ACCESSES[op.type](op, before, *self.results(op.inputs[1:]))
        if after is not before:
            if cotangents.is_differentiable(before) and not before.shape.is_fully_defined():
                raise _Unrepeatable
            self.contents[handle] = variables.assigned(after, before)
        self._define(op.outputs, outputs)

    def _inside(self, inner: Sequence[tf.Tensor], outer: Sequence[tf.Tensor]) -> "_Copier":
        """A copier for a block whose inputs `inner` are the tensors `outer` of this one."""
        pairs, values = list(zip(inner, outer)), self.replay.values
        return _Copier(
            [(i, values[o]) for i, o in pairs if o in values],
            [(i, self.handles[o]) for i, o in pairs if o in self.handles],
            self.contents.items(),
        )

    def _copy_cond(self, op: tf.Operation) -> None:
        cond, written = read_cond(op), self._written_by([op])

        def builder_of(branch: Block) -> Callable[[], list[tf.Tensor]]:
            def build() -> list[tf.Tensor]:
                inner = self._inside(branch.inputs, cond.inputs)
                inner.copy_block(branch)
                return [*(inner.contents[h] for h in written), *inner.results(branch.outputs)]

            return build

        (selector,) = self.results([cond.selector])
        builders = list(map(builder_of, cond.branches))
        outputs = emit.emit_cond(
            build_cond(selector, cond.by_index, builders, cond.options)
        ).outputs
        self.contents.update(zip(written, outputs))
        self._define(op.outputs, outputs[len(written) :])

    def _copy_loop(self, op: tf.Operation) -> None:
        loop, written = read_loop(op), self._written_by([op])
        carried = [carry.current for carry in loop.all_carries]
        fixed = loop.outer_values()
        builder = LoopBuilder(loop.options, order_effects=False)
        initials = self.results(c.initial for c in loop.carries)
        currents = [builder.carry(t, c.current.shape) for t, c in zip(initials, loop.carries)]
        held = [builder.carry(self.contents[handle]) for handle in written]

        def copied(arguments: Sequence[tf.Tensor], block: Block) -> _Copier:
            inner = self._inside(list(fixed), [outer for _, outer in fixed.items()])
            inner.replay.values.update(zip(carried, arguments))
            inner.contents.update(zip(written, arguments[len(carried) :]))
            if block.outputs[0] is loop.predicate and (changed := inner._written_by(block.effects)):
                raise _CannotFollow(changed)
            inner.copy_block(block)
            return inner

        inputs, nexts = tuple(loop.inputs()), tuple(carry.next for carry in loop.all_carries)
        test = Block(loop.graph, inputs, (loop.predicate,), loop.predicate_effects)
        arguments = [builder.counter, *currents, *held]
        builder.only_while(lambda *ts: copied(ts, test).results(test.outputs)[0], *arguments)
        with builder:
            body = copied(arguments, Block(loop.graph, inputs, nexts, loop.effects))
            values = [*body.results(nexts[1:]), *(body.contents[handle] for handle in written)]
            for current, value in zip(arguments[1:], values):
                builder.update(current, value)
        finals = emit.emit_loop(builder.loop())[1]
        self.contents.update(zip(written, (finals[current] for current in held)))
        copies = TensorMap(zip(carried, (finals[current] for current in arguments)))
        for inner, outer, output in zip(emit.positions_of(op), op.inputs, op.outputs):
            if outer in self.handles:
                self.handles[output] = self.handles[outer]
            elif inner in copies or outer in self.replay.values:
                self._define([output], [copies[inner] if inner in copies else self.replay(outer)])
