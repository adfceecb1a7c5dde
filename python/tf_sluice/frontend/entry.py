"""What every public function does first: check its keywords and choose how to run."""

import operator
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from tf_sluice.frontend import structure
from tf_sluice.ir import graphs
from tf_sluice.ir.constructs import Options

F = TypeVar("F", bound=Callable[..., Any])

_LIBRARY_FOLDERS = tuple(
    os.path.dirname(path) + os.sep for path in (tf.__file__, os.path.dirname(__file__))
)


def public(function: F) -> F:
    """Keeps AutoGraph from rewriting Sluice, without turning it off for the user's functions."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def check_callable(**functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"`{name}` must be callable, but is {function!r}.")


def options_for(
    name: str,
    jit_compile: bool | None = None,
    checkpoints: int | None = None,
    parallel_iterations: int = 10,
    stock_names: bool = False,
) -> Options:
    if jit_compile not in (None, True, False):
        raise TypeError(f"`jit_compile` must be None, True or False, but is {jit_compile!r}.")
    if checkpoints is not None and (checkpoints := operator.index(checkpoints)) < 1:
        raise ValueError(f"`checkpoints` must be at least 1, but is {checkpoints}.")
    if parallel_iterations < 1:
        raise TypeError(f"`parallel_iterations` must be positive, but is {parallel_iterations}.")
    is_eager = tf.executing_eagerly()
    inside_xla = not is_eager and graphs.is_for_xla()
    return Options(
        name=name.strip("/"),
        source="" if is_eager else _caller(),
        parallel_iterations=parallel_iterations,
        jit_compile=None if inside_xla or jit_compile is None else bool(jit_compile),
        checkpoints=checkpoints,
        for_xla=inside_xla or bool(jit_compile),
        stock_names=stock_names,
    )


def needs_graph(options: Options) -> bool:
    """Whether an eager call asks for something that a Python loop cannot give."""
    return tf.executing_eagerly() and bool(options.jit_compile or options.checkpoints)


def run_traced(call: Callable[[], Any]) -> Any:
    """Runs `call` as a graph, even under `tf.config.run_functions_eagerly`."""
    results: list[Any] = []

    def flat_call() -> list[tf.Tensor]:
        results[:] = [call()]
        return structure.components(tf.nest.flatten(results[0]))

    tensors = tf.function(flat_call, autograph=False).get_concrete_function()()
    # A tf.function would return a TensorArray as its bare list.
    types = [structure.LeafType.of(leaf) for leaf in tf.nest.flatten(results[0])]
    return structure.pack(results[0], types, tensors)


def _caller() -> str:
    """The innermost line of user code on the stack, as it was before AutoGraph."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    if frame is None:
        return ""
    place = (frame.f_code.co_filename, frame.f_lineno)
    outer = frame
    while outer is not None and "converted_f" not in _locals_of_autograph(outer):
        outer = outer.f_back
    if outer is not None:
        origin = outer.f_locals["converted_f"].ag_source_map.get(place)
        place = (origin.loc.filename, origin.loc.lineno) if origin else place
    return f"{place[0]}:{place[1]}"


def _locals_of_autograph(frame: Any) -> dict[str, Any]:
    return frame.f_locals if frame.f_code.co_name == "converted_call" else {}
