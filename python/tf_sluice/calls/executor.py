"""Sends eager calls of functions with our control flow to the executor in `cc/kernels`.

TensorFlow's executor wakes another thread for every call and sleeps until that is done, which takes
longer than a short loop does.
"""

import enum
import functools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sluice.ir.constructs import CONSTRUCT_OPS
from tf_sluice.library import native


class Flow(enum.IntEnum):
    """The control flow in a function and in those that it calls."""

    NONE = 0
    STOCK = 1
    SLUICE = 2

    def is_ours(self) -> bool:
        return self is Flow.SLUICE or (self is Flow.STOCK and native.is_enabled())


class _Watch(threading.local):
    """While a list, `calls` collects this thread's calls of such functions, with their inputs."""

    calls: list[tuple[Any, tuple[tf.Tensor, ...]]] | None = None


watch = _Watch()


def flow_of(function: Any) -> Flow:
    """Takes an `AtomicFunction`."""
    if function._sluice_flow is not None:
        return function._sluice_flow
    found: set[str] = set()
    seen, pending = {function.name}, [function]
    while pending:
        current = pending.pop()
        found |= CONSTRUCT_OPS & {node.op for node in current.cached_definition.node_def}
        children = getattr(current, "children", ())  # A TF1 `Defun` lists none.
        callees = {child.name: child for child in children if child.name not in seen}
        seen |= callees.keys()
        pending += callees.values()
    is_sluice = any(op.startswith("Sluice") for op in found)
    function._sluice_flow = Flow.SLUICE if is_sluice else Flow.STOCK if found else Flow.NONE
    return function._sluice_flow


def executor_for(context: Any, requested: str | None) -> str:
    # The other processes of a cluster may not have the plugin.
    return requested or (native.EXECUTOR if context._server_def is None else "")


def with_executor(stock_call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the method through which every `AtomicFunction` is run."""
    no_flow = Flow.NONE

    @functools.wraps(stock_call)
    def call(function: Any, *inputs: tf.Tensor) -> Any:
        if function._sluice_flow is no_flow:
            return stock_call(function, *inputs)
        context = function._bound_context
        if not context.executing_eagerly() or not flow_of(function).is_ours():
            return stock_call(function, *inputs)
        if watch.calls is not None:
            watch.calls.append((function, inputs))
        options = context.function_call_options
        requested = options.executor_type
        options.executor_type = executor_for(context, requested)
        try:
            return stock_call(function, *inputs)
        finally:
            options.executor_type = requested

    return call
