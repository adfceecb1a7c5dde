"""If, Case and While applied to concrete functions and explicit inputs.

The functions may capture tensors and variables, and may also be `tf.function`s or TF1 `Defun`s.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sluice.frontend import conditionals, loops, structure
from tf_sluice.frontend.entry import check_callable, options_for, public

__all__ = ["Case", "If", "While"]

Function = Callable[..., Any]


@public
def If(
    cond: Any,
    inputs: Sequence[Any],
    then_branch: Function,
    else_branch: Function,
    name: str | None = None,
) -> Any:
    """`then_branch(*inputs) if cond else else_branch(*inputs)`.

    A scalar `cond` is true when it is non-zero or a non-empty string. Any other tensor is true
    when it has elements.
    """
    check_callable(then_branch=then_branch, else_branch=else_branch)

    def build(cond: tf.Tensor, *inputs: Any) -> Any:
        true, false = (functools.partial(_call, f, inputs) for f in (then_branch, else_branch))
        return conditionals.choose(_truth(cond), true, false, options_for(name or "If"))

    return _run(build, [then_branch, else_branch], [tf.convert_to_tensor(cond), *inputs])


@public
def Case(
    branch_index: Any, inputs: Sequence[Any], branches: Sequence[Function], name: str | None = None
) -> Any:
    """`branches[branch_index](*inputs)`. An index out of range picks the last branch."""
    if not branches:
        raise ValueError("`branches` must hold at least one function.")
    check_callable(**{f"branch {k}": fn for k, fn in enumerate(branches)})

    def build(index: tf.Tensor, *inputs: Any) -> Any:
        thunks = [functools.partial(_call, f, inputs) for f in branches]
        return conditionals.choose_by_index(index, thunks, options_for(name or "Case"))

    return _run(build, branches, [tf.convert_to_tensor(branch_index), *inputs])


@public
def While(input_: Sequence[Any], cond: Function, body: Function, name: str | None = None) -> Any:
    """Repeats `input_ = body(*input_)` while `cond(*input_)` is true in the sense of `If`."""
    check_callable(cond=cond, body=body)

    def build(*inputs: Any) -> Any:
        test = lambda *state: _truth(tf.nest.flatten(_call(cond, state))[0])
        step = lambda *state: _call(body, state)
        return loops.repeat(
            test, step, list(inputs), None, None, True, options_for(name or "While")
        )

    return _run(build, [body, cond], input_)


def _truth(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.shape.rank is None:
        return tf.raw_ops.ToBool(input=tensor)
    return conditionals.truth(tensor if tensor.shape.rank == 0 else tf.size(tensor))


def _call(function: Any, inputs: Sequence[Any]) -> Any:
    if not isinstance(function, tf.types.experimental.ConcreteFunction):
        return function(*inputs)
    tensors = [tf.convert_to_tensor(t) for t in tf.nest.flatten(inputs, expand_composites=True)]
    captured = function.captured_inputs
    wanted = [t.dtype.name for t in function.inputs[: len(function.inputs) - len(captured)]]
    if (given := [t.dtype.name for t in tensors]) != wanted:
        raise TypeError(f"`{function.graph.name}` takes tensors of types {wanted}, not {given}.")
    return function._call_flat(tensors, captured)


def _run(build: Function, functions: Sequence[Any], inputs: Sequence[Any]) -> Any:
    """Builds the op. Eagerly that takes a trace, which lives as long as the first function."""
    if not all(isinstance(t, tf.Tensor) for t in inputs):
        inputs = tf.nest.map_structure(structure.to_leaf, list(inputs))
    if not tf.executing_eagerly():
        return build(*inputs)
    traces = vars(functions[0]).setdefault("_sluice_traces", {})
    key = (build.__qualname__, *functions[1:])
    if key not in traces:
        traces[key] = tf.function(build, autograph=False)
    return traces[key](*inputs)
