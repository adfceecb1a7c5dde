"""`enable` and `disable`. This is the only module that patches TensorFlow.

While enabled, TensorFlow's control flow is traced, differentiated and batched by Sluice but
written with stock op names, and the graph pass moves stock ops onto Sluice's kernels.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import batching, dialect
from tf_sluice import tf_internals as internals
from tf_sluice.calls import executor, shortcuts
from tf_sluice.derivatives import accumulators, forward_calls, registration
from tf_sluice.frontend import conditionals, loops, sequences
from tf_sluice.frontend.entry import options_for, public
from tf_sluice.ir import graphs
from tf_sluice.ir.constructs import CASE_OPS
from tf_sluice.library import native

_options = functools.partial(options_for, stock_names=True)
_stock_indexed_case = internals.cond_v2.indexed_case
_stock_call_attrs = internals.context.FunctionCallOptions.as_attrs

# A setting that nothing reads. Serialized protos merge when they are joined.
_CONFIG_MARK = tf.compat.v1.ConfigProto(graph_options={"timeline_step": 1}).SerializeToString()
_CACHED_GRAPHS = ("_cond_graph", "_body_graph", "_true_graph", "_false_graph")


@public
def _cond(pred: Any, true_fn: Any, false_fn: Any, name: str | None = "cond") -> Any:
    return conditionals.choose(pred, true_fn, false_fn, _options(name or "cond"))


@public
def _indexed_case(
    branch_index: Any,
    branch_fns: Sequence[Any],
    name: str | None = "indexed_case",
    lower_using_switch_merge: bool | None = None,
) -> Any:
    if lower_using_switch_merge is False:
        # A choice between implementations by device, which Grappler resolves by its exact form.
        return _stock_indexed_case(branch_index, branch_fns, name, lower_using_switch_merge)
    return conditionals.choose_by_index(branch_index, branch_fns, _options(name or "indexed_case"))


@public
def _while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    loop_vars: Any,
    shape_invariants: Any = None,
    parallel_iterations: int = 10,
    maximum_iterations: Any = None,
    name: str | None = None,
    return_same_structure: bool = True,
    back_prop: bool = True,
) -> Any:
    options = _options(name or "while", parallel_iterations=parallel_iterations)
    result = loops.repeat(
        cond, body, loop_vars, shape_invariants, maximum_iterations, back_prop, options
    )
    leaves = tf.nest.flatten(result, expand_composites=True)
    return result if return_same_structure or len(leaves) != 1 else leaves[0]


def _under_xla(ours: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    """Stock's `scan` and `map_fn` keep their rows in lists, which XLA cannot pass to a gradient.

    Elsewhere they are left to reach us through `while_loop`.
    """

    @public
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        is_for_xla = not args and not tf.executing_eagerly() and graphs.is_for_xla()
        return ours(**kwargs) if is_for_xla else stock(*args, **kwargs)

    return dispatch


@public
def _scan(fn: Any, elems: Any, initializer: Any = None, **rest: Any) -> Any:
    options = _options(rest.get("name") or "scan")
    reverse = rest.get("reverse", False)
    result = sequences.accumulate(fn, elems, initializer, options, reverse=reverse, keep_all=True)
    return result if rest.get("back_prop", True) else loops.without_gradient(result)


@public
def _map_fn(fn: Any, elems: Any, **rest: Any) -> Any:
    signature = rest.get("fn_output_signature")
    signature = rest.get("dtype") if signature is None else signature
    result = sequences.map_rows(fn, elems, signature, _options(rest.get("name") or "map"))
    return result if rest.get("back_prop", True) else loops.without_gradient(result)


def _gradient(recorded: Any, *gradients: Any) -> list[Any]:
    """The gradient of an op that stock TensorFlow traced or loaded."""
    op = recorded.outputs[0].op  # A tape passes a stand-in for the op.
    # The op may now be enlarged. Stock's gradient must not meet its old functions afterwards.
    branches = len(op.get_attr("branches")) if op.type in CASE_OPS else 0
    for name in (*_CACHED_GRAPHS, *(f"_branch_graph_{k}" for k in range(branches))):
        setattr(op, name, None)
    return registration.graph_gradient(op, *gradients)


def _call_attrs(options: Any) -> dict[str, Any]:
    """Keeps kernels made with Sluice apart from those made without, in TensorFlow's caches.

    A function that has already run is thereby moved by `enable`, and moved back by `disable`.
    """
    attrs = _stock_call_attrs(options)
    if tf.executing_eagerly():
        attrs["config_proto"] = tf.compat.as_bytes(attrs["config_proto"]) + _CONFIG_MARK
    return attrs


def _patch_tensorflow(undo: contextlib.ExitStack) -> None:
    def set_attribute(owner: object, name: str, value: Any) -> None:
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def set_entry(table: MutableMapping[str, Any], key: str, value: Any) -> None:
        undo.callback(table.__setitem__, key, table[key])
        table[key] = value

    native.set_enabled(True)
    undo.callback(native.set_enabled, False)
    set_attribute(internals.cond_v2, "cond_v2", _cond)
    set_attribute(internals.cond_v2, "indexed_case", _indexed_case)
    set_attribute(internals.while_v2, "while_loop", _while_loop)
    set_attribute(
        internals.functional_ops, "scan", _under_xla(_scan, internals.functional_ops.scan)
    )
    set_attribute(internals.map_fn, "map_fn", _under_xla(_map_fn, internals.map_fn.map_fn))
    set_attribute(internals.context.FunctionCallOptions, "as_attrs", _call_attrs)
    for op_type in dialect.SLUICE_NAMES:
        set_entry(internals.ops.gradient_registry._registry[op_type], "type", _gradient)
        set_entry(internals.pfor._pfor_converter_registry, op_type, batching.convert)
    # pfor's own rule gives a wrong shape, in the gradient of a scan or fold with no initializer.
    set_entry(internals.pfor._pfor_converter_registry, "TensorListElementShape", batching.convert)


class _Switch:
    """Keeps the patches in place while any call to `enable` is in force."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._undo = contextlib.ExitStack()
        self._holders = 0
        self._resets = 0

    def hold(self) -> Callable[[], None]:
        """Returns the function that lets go again. It does nothing after a `reset`."""
        with self._lock:
            if not self._holders:
                _patch_tensorflow(self._undo)
            self._holders += 1
            return functools.partial(self._release, self._resets)

    def _release(self, resets_at_hold: int) -> None:
        with self._lock:
            if resets_at_hold == self._resets:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()

    def reset(self) -> None:
        with self._lock:
            self._holders = 0
            self._resets += 1
            self._undo.close()


_switch = _Switch()
# Forward mode needs these two with or without `enable`. The first differs from TensorFlow's rule
# only inside Sluice's bodies and where that raises, the second only for functions with our loops.
internals.pywrap_tfe.TFE_Py_RegisterJVPFunction(accumulators.plain_op_tangents)
_Concrete = internals.concrete_function.ConcreteFunction
_Concrete._call_flat = forward_calls.with_forward_mode(_Concrete._call_flat)

# These pass on every call of a function that has no control flow of ours.
_Atomic = internals.atomic_function.AtomicFunction
_Function = internals.polymorphic_function.Function
_Atomic._sluice_flow = None
_Atomic.call_flat = executor.with_executor(_Atomic.call_flat)
_Concrete.__call__ = shortcuts.with_shortcuts(_Concrete.__call__)
_tracebacks = internals.traceback_utils
_Function.__call__ = _tracebacks.filter_traceback(
    shortcuts.with_shortcuts(_Function.__call__.__wrapped__)
)
_tracebacks._EXCLUDED_PATHS += (executor.__file__, shortcuts.__file__, forward_calls.__file__)


@public
def enable() -> contextlib.AbstractContextManager[Any]:
    """Puts Sluice under TensorFlow's own control flow, at once and in every thread.

    Graphs traced from now on get Sluice's derivatives, batching and rewrites, and hold stock ops
    only. All functions and sessions, loaded ones included, run their loops on Sluice's kernels.

    Returns:
      A context manager that withdraws this call when its block ends. Sluice stays enabled while
      another call, in any thread, is still in force.
    """
    block = contextlib.ExitStack()
    block.callback(_switch.hold())
    return block


@public
def disable() -> None:
    """Undoes every call to `enable`. Functions traced meanwhile still run and differentiate."""
    _switch.reset()
