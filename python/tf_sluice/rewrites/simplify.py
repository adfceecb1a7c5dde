"""Rewrites that cost nothing and let the later ones see more."""

import dataclasses
import functools
from collections.abc import Callable

import tensorflow as tf

from tf_sluice.ir import functions, rows
from tf_sluice.ir.block import attribute, skip_identities
from tf_sluice.ir.constructs import Carry, Finals, Invariant, Loop
from tf_sluice.ir.effects import Effect, effect_of
from tf_sluice.ir.graphs import WhileBodyFuncGraph, local, new_graph, placeholder
from tf_sluice.ir.replay import Replay
from tf_sluice.rewrites.outcome import (
    Declined,
    Facts,
    Rewritten,
    count_of,
    substitute,
)

# Attributes by which a function asks to be compiled, swapped or kept as a whole.
_KEEPS_FUNCTION = ("_XlaMustCompile", "_noinline", "api_implements", "_implements")


def inline_calls(facts: Facts) -> Rewritten | Declined:
    """Replaces calls of `tf.function`s by their ops."""
    calls = list(filter(_may_inline, facts.operations))
    if not calls:
        return Declined("the body calls no plain function")
    loop, finish = copy_loop(facts.loop, _may_inline)
    return Rewritten(loop, count_of(calls, "call"), finish)


def copy_loop(
    loop: Loop, inlines: Callable[[tf.Operation], bool] = lambda op: False
) -> tuple[Loop, Callable[[Finals], None]]:
    """The same loop in a graph of its own, and how to key its finals as those of `loop`."""
    graph = new_graph(WhileBodyFuncGraph, loop.options, "body")
    graph.function_captures.control.update(loop.graph.function_captures.control)
    with graph.as_default():
        arguments = [(t, placeholder(t)) for t in loop.inputs()]
        test, body = Replay(arguments, inlines=inlines), Replay(arguments, inlines=inlines)
        (predicate,) = test.run([loop.predicate], loop.predicate_effects)
        body.run([c.next for c in loop.all_carries], loop.effects)
    counter, *carries = (Carry(c.initial, body(c.current), body(c.next)) for c in loop.all_carries)
    moved = lambda invariant: Invariant(invariant.outer, body(invariant.inner))
    lasting = lambda ops: tuple(op for op in dict.fromkeys(ops) if effect_of(op) > Effect.READS)
    copied = Loop(
        graph=graph,
        counter=counter,
        limit=loop.limit and moved(loop.limit),
        carries=tuple(carries),
        invariants=tuple(map(moved, loop.invariants)),
        predicate=predicate,
        predicate_effects=lasting(test.copies_of(loop.predicate_effects)),
        effects=lasting(body.copies_of(loop.effects)),
        options=loop.options,
    )

    def finish(finals: Finals) -> None:
        finals.update((c.current, finals[body(c.current)]) for c in loop.all_carries)

    return copied, finish


def _may_inline(op: tf.Operation) -> bool:
    if op.type not in functions.CALL_OPS or attribute(op, "_XlaMustCompile", False):
        return False
    (function,) = functions.functions_of(op)
    attrs = function.cached_definition.attr
    return not any(name in attrs and (attrs[name].b or attrs[name].s) for name in _KEEPS_FUNCTION)


def remove_idle_carries(facts: Facts) -> Rewritten | Declined:
    """Turns carries that pass through unchanged into invariants.

    Carries whose results go unused are removed when the graph is run, as only then is that known.
    """
    loop = facts.loop
    idle = [c for c in loop.carries if skip_identities(c.next) is c.current]
    if not idle:
        return Declined("every carry changes")
    rest = dataclasses.replace(loop, carries=tuple(c for c in loop.carries if c not in idle))

    def finish(finals: Finals) -> None:
        # In a TF1 graph, fetching any result is what runs the loop.
        is_ordered = tf.compat.v1.get_default_graph()._add_control_dependencies
        with tf.control_dependencies([] if is_ordered else [finals[loop.counter.current]]):
            finals.update((c.current, tf.identity(local(c.initial))) for c in idle)

    invariants = [Invariant(c.initial, c.current) for c in idle]
    return Rewritten(rest.plus(invariants=invariants), count_of(idle, "value"), finish)


def read_dense_rows(facts: Facts) -> Rewritten | Declined:
    """Reads rows straight from the tensor that a TensorArray was unstacked from."""
    outer = facts.loop.outer_values()
    replacements = {}
    for op in facts.operations:
        if op.type == "TensorListGetItem" and not op.control_inputs:
            items = skip_identities(op.inputs[0])
            dense = rows.dense_source(outer[items]) if items in outer else None
            if dense is not None:
                replacements[op] = functools.partial(_read_dense, dense)
    if not replacements:
        return Declined("the body reads no unstacked TensorArray")
    return Rewritten(substitute(facts, replacements), count_of(list(replacements), "read"))


def _read_dense(dense: tf.Tensor, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    return [rows.read_row(dense, inputs[1])]


def without_unused_invariants(facts: Facts) -> Loop:
    loop = facts.loop
    if facts.has_custom_gradient:  # It may use what the forward pass does not.
        return loop
    uses = rows.use_counts(loop, facts.operations)
    return dataclasses.replace(
        loop, invariants=tuple(i for i in loop.invariants if i.inner in uses)
    )
