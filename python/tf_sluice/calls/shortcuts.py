"""Repeats a call without searching for its trace again.

On each call TensorFlow binds the arguments three times and builds their trace types, which takes
about 100 µs. For functions with our control flow, one call is watched to see which trace it runs on
which inputs, and later calls with like arguments go straight there. Anything that could select
another trace, or that observes calls, takes TensorFlow's way.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.calls import arguments, executor
from tf_sluice.calls.arguments import EagerTensor
from tf_sluice.calls.executor import Flow

Call = Callable[..., Any]

_MAX_DESCRIPTIONS = 256
# Watching costs a little, so a call is watched only once it has proved to recur.
_SEEN_ONCE, _HAS_NO_SHORTCUT = object(), object()
_Function = internals.polymorphic_function.Function


def _are_tensors(captured: Iterable[Any]) -> bool:
    """Other captures are closures or distributed variables, which each call has to resolve."""
    return set(map(type, captured)) <= {EagerTensor}


class _Shortcut:
    """Runs one trace on some of a call's leaves."""

    def __init__(self, concrete: Any, positions: Sequence[int], leaves: Sequence[Any]) -> None:
        self.concrete = weakref.ref(concrete)  # It may own this object.
        function = concrete._inference_function
        self._context = function._bound_context
        self._name = function.name.decode()
        self._count = len(function.function_type.flat_outputs)
        self._pack = function.function_type.output.from_tensors
        self._positions = None if positions == list(range(len(leaves))) else positions
        self._arrays = [k for k, leaf in enumerate(leaves) if type(leaf) is np.ndarray]

    def run(self, concrete: Any, leaves: list[Any]) -> Any:
        for k in self._arrays:
            leaves[k] = tf.convert_to_tensor(leaves[k])
        inputs = leaves if self._positions is None else [leaves[k] for k in self._positions]
        if captured := concrete._captured_inputs:
            if not _are_tensors(captured):
                return concrete._call_flat(inputs, concrete.captured_inputs)
            inputs += captured
        context = self._context
        options = context.function_call_options.as_attrs()
        name = executor.executor_for(context, options["executor_type"])
        attrs = ("executor_type", name, "config_proto", options["config_proto"])
        try:
            outputs = internals.execute.execute(self._name, self._count, inputs, attrs, context)
        except tf.errors.OpError:
            # Adds the source lines of the op that failed.
            with internals.atomic_function.InterpolateRuntimeError(concrete._inference_function):
                raise
        return self._pack(iter(outputs))


@dataclasses.dataclass
class _Table:
    """What is known of the calls of one function, while it has the same traces."""

    traces: Collection[Any]  # A live view.
    trace_count: int
    flow: Flow
    literals: frozenset[type] = arguments.FLAGS
    unreported_calls: int = 0
    entries: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the function starts afresh.


def _new_table(function: Any, old: _Table | None) -> _Table:
    if not isinstance(function, _Function):
        return _Table((), 0, executor.flow_of(function._inference_function))
    traces = function._function_cache._primary.values()
    known = list(traces)
    flow = max((executor.flow_of(t._inference_function) for t in known), default=Flow.NONE)
    # These two select the trace as arguments do, but can change unseen.
    has_side_inputs = function._function_captures.capture_types or not all(
        type(default) in arguments.LITERALS for default in (function._default_values or {}).values()
    )
    unreported = old.unreported_calls if old else 0
    literals = arguments.LITERALS if function.input_signature is None else arguments.FLAGS
    return _Table(traces, len(known), Flow.NONE if has_side_inputs else flow, literals, unreported)


def _is_plain_eager_call(
    context: Callable[[], Any] = internals.context.context,
    could_record: Callable[[], bool] = internals.record.could_possibly_record,
    is_profiling: Callable[[], bool] = internals.trace.enabled,
) -> bool:
    if not context().executing_eagerly():
        return False
    graph = internals.ops.get_default_graph()
    return not (
        could_record()
        or graph._distribution_strategy_stack
        or graph.building_function
        or internals.eager_function_run.RUN_FUNCTIONS_EAGERLY
        or internals.save_context.in_save_context()
        or internals.cancellation.context() is not None
        or is_profiling()
    )


def _report_calls(function: Any, table: _Table) -> None:
    """Keeps TensorFlow from warning that most calls trace, when it has only seen those that do."""
    module = internals.polymorphic_function
    count, table.unreported_calls = table.unreported_calls, 0
    for _ in range(min(count, module.FREQUENT_TRACING_WARNING_MAX_CALL_HISTORY + 1)):
        module._frequent_tracing_detector_manager.called_without_tracing(
            function._key_for_call_stats
        )


def _call_and_learn(
    call: Call, traces: Iterable[Any], args: Any, kwargs: Any, leaves: list[Any]
) -> tuple[Any, Any]:
    """Makes the call, and returns its result with the entry for calls like it."""
    tensors = arguments.distinct_tensors(leaves)
    own_args, own_kwargs = arguments.substitute((args, kwargs), iter(tensors))
    calls: list[Any] = []
    outer, executor.watch.calls = executor.watch.calls, calls
    try:
        result = call(*own_args, **own_kwargs)
    except (TypeError, ValueError):
        if calls or not any(type(leaf) is np.ndarray for leaf in leaves):
            raise
        # A signature asks for the arrays as another type. Nothing has run.
        return call(*args, **kwargs), _HAS_NO_SHORTCUT
    finally:
        executor.watch.calls = outer
    if len(calls) != 1:
        return result, _HAS_NO_SHORTCUT
    ((function, inputs),) = calls
    concrete = next((trace for trace in traces if trace._inference_function is function), None)
    if (
        concrete is None
        or not _are_tensors(concrete._captured_inputs)
        or any(output.dtype._handle_data for output in function.function_type.flat_outputs)
    ):
        return result, _HAS_NO_SHORTCUT
    position_of = {id(tensor): k for k, tensor in enumerate(tensors)}
    passed = inputs[: len(inputs) - len(concrete._captured_inputs)]
    if not all(id(tensor) in position_of for tensor in passed):
        return result, _HAS_NO_SHORTCUT
    return result, _Shortcut(concrete, [position_of[id(tensor)] for tensor in passed], leaves)


def with_shortcuts(stock_call: Call) -> Call:
    """Wraps `__call__` of `tf.function`s, or of concrete functions."""

    @functools.wraps(stock_call)
    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        table = function.__dict__.get("_sluice_shortcuts")
        if table is None or table.trace_count != len(table.traces):
            table = function._sluice_shortcuts = _new_table(function, table)
        if not table.flow:
            return stock_call(function, *args, **kwargs)
        leaves: list[Any] = []
        key, entry = None, _HAS_NO_SHORTCUT
        if table.flow.is_ours() and _is_plain_eager_call():
            try:
                values = (args, kwargs) if kwargs else args
                key = arguments.describe(values, table.literals, leaves), bool(kwargs)
                entry = table.entries.get(key)
            except arguments.UnknownArgumentError:
                pass
        if type(entry) is _Shortcut and (concrete := entry.concrete()) is not None:
            table.unreported_calls += 1
            return entry.run(concrete, leaves)
        if table.unreported_calls and isinstance(function, _Function):
            _report_calls(function, table)
        if entry is _SEEN_ONCE:
            bound, traces = functools.partial(stock_call, function), [*table.traces] or [function]
            result, table.entries[key] = _call_and_learn(bound, traces, args, kwargs, leaves)
            return result
        result = stock_call(function, *args, **kwargs)
        if entry is not _HAS_NO_SHORTCUT:
            if len(table.entries) >= _MAX_DESCRIPTIONS:
                table.entries.clear()
            table.entries[key] = _SEEN_ONCE
        return result

    return call
