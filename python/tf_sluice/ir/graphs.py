"""The graphs that hold bodies and branches, and the scope in which ops are added to them."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.ir import static
from tf_sluice.ir.constructs import Invariant, Options
from tf_sluice.ir.effects import Effect, effect_of
from tf_sluice.ir.tensor_map import TensorMap

_STOCK = internals.control_flow_v2_func_graphs
_LARGEST_INLINED_CONSTANT = 16


class InnerGraph(_STOCK.ControlFlowFuncGraph):  # type: ignore[name-defined]
    """Shares the caller's collections, container, devices, colocation and name scope."""

    def __init__(self, name: str, collections: Any = None, **kwargs: Any) -> None:
        outer = tf.compat.v1.get_default_graph()
        collections = outer._collections if collections is None else collections
        super().__init__(name, collections=collections, **kwargs)
        self._container = outer._container
        self._inlined: TensorMap[tf.Tensor] = TensorMap()
        self.outer_accumulators = _accumulator_count()

    def hides_from_accumulators(self) -> bool:
        """Enclosing ForwardAccumulators see the finished construct, and not its inside."""
        return 0 < _accumulator_count() <= self.outer_accumulators

    def capture(self, tensor: tf.Tensor, name: str | None = None, shape: Any = None) -> tf.Tensor:
        is_own = tf.is_symbolic_tensor(tensor) and tensor.graph is self
        if is_own or not self.hides_from_accumulators():
            return super().capture(tensor, name, shape)
        with internals.record.stop_recording():
            inner = super().capture(tensor, name, shape)
        internals.record.record_operation_backprop_only(
            "captured_value", [inner], [tensor], lambda gradient: [gradient]
        )
        return inner

    @property
    def _captured(self) -> tuple[()]:
        """Exists only while a TF1 TensorArray from outside is being given a new flow.

        TensorFlow refuses that in a function unless it finds this attribute. If it always did,
        `tf.cond` and new TensorArrays in this graph would be of the TF1 kind too.
        """
        asking = sys._getframe(2)
        array = asking.f_locals.get("old_ta")
        handle = asking.f_locals.get("handle") if array is None else array.handle
        if handle is None or asking.f_globals is not vars(internals.tensor_array_ops):
            raise AttributeError("_captured")
        return ()

    def _capture_helper(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        """Copies small integer constants in, where shape inference and XLA can see them."""
        if tensor in self._inlined:
            return self._inlined[tensor]
        size = tensor.shape.num_elements()
        is_small = size is not None and size <= _LARGEST_INLINED_CONSTANT
        # Constants of a TF1 graph can be fed.
        if is_small and tensor.dtype.is_integer and tensor.graph.building_function:
            value = static.value_of(tensor)
            if value is not None:
                with self.as_default(), self.control_dependencies(None):
                    return self._inlined.setdefault(tensor, tf.constant(value, tensor.dtype))
        return super()._capture_helper(tensor, name)


def _accumulator_count() -> int:
    return len(internals.forwardprop_util.pack_tangents([]).indices)


# TensorFlow decides how to make zeros, cache variables and reduce across devices by these bases.
class CondBranchFuncGraph(InnerGraph, _STOCK.CondBranchFuncGraph):  # type: ignore[name-defined]
    """Holds one branch of a conditional."""


class WhileCondFuncGraph(InnerGraph, _STOCK.WhileCondFuncGraph):  # type: ignore[name-defined]
    """Holds the predicate of a loop."""


class WhileBodyFuncGraph(InnerGraph, _STOCK.WhileBodyFuncGraph):  # type: ignore[name-defined]
    """Holds the body of a loop."""


def unique_fn_name(scope: str, name: str) -> str:
    """A function name that no other function of this process has."""
    return f"{scope}{name}_{internals.ops.uid()}".replace("/", "_")


def is_for_xla(graph: tf.Graph | None = None) -> bool:
    """Whether `graph`, by default the current one, is being traced for XLA."""
    graph = graph or tf.compat.v1.get_default_graph()
    return internals.control_flow_util.GraphOrParentsInXlaContext(graph)


def new_graph(kind: type[InnerGraph], options: Options, role: str) -> InnerGraph:
    graph = kind(unique_fn_name(options.name, f"_{role}"))
    if options.for_xla:
        # The caller's own mark is gone once its trace ends, but gradients add ops later.
        graph._set_control_flow_context(internals.control_flow_ops.XLAControlFlowContext())
    return graph


@contextlib.contextmanager
def building(graph: tf.Graph, order_effects: bool = True) -> Iterator[list[tf.Operation]]:
    """Makes `graph` the default. On exit the list holds the new ops that must always run.

    With `order_effects`, those ops also get control edges that keep them in program order.
    """
    effects: list[tf.Operation] = []
    # Without one running count, a global seed gives the first draw of every graph the same value.
    draws = internals.random_seed._graph_to_seed_dict
    outer = tf.compat.v1.get_default_graph()
    draws[graph] = max(draws.get(graph, 0), draws.get(outer, 0))
    graph.outer_accumulators = _accumulator_count()
    ordering = internals.auto_control_deps.AutomaticControlDependencies()
    with contextlib.ExitStack() as stack:
        stack.enter_context(graph.as_default())
        # An accumulator that is busy with this construct would hide the tapes opened in it.
        stack.enter_context(internals.forwardprop_util.push_forwardprop_state())
        if order_effects:
            stack.enter_context(ordering)
        yield effects
        if order_effects:
            _skip_leading_pure_ops(ordering, graph)
    draws[outer] = draws[graph]
    must_run = sorted(ordering.ops_which_must_run, key=lambda op: op._id)
    effects += [op for op in must_run if effect_of(op) > Effect.READS]


def _skip_leading_pure_ops(ordering: Any, graph: tf.Graph) -> None:
    """Most bodies are pure, and ordering them would be a fifth of their trace time."""
    for op in graph.get_operations()[ordering._n_operations :]:
        if effect_of(op) != Effect.NONE or op._is_stateful:
            return
        ordering._n_operations += 1


@contextlib.contextmanager
def clear_control_inputs() -> Iterator[None]:
    """Suspends `tf.control_dependencies`, but stays in the current TF1 or XLA context."""
    graph = tf.compat.v1.get_default_graph()
    context = graph._get_control_flow_context()
    with graph.control_dependencies(None):
        graph._set_control_flow_context(context)
        yield


@contextlib.contextmanager
def beside(op: tf.Operation) -> Iterator[None]:
    """Adds ops to the graph of `op`, free of the control edges of the code that runs now."""
    with op.graph.as_default(), clear_control_inputs():
        op.graph._set_control_flow_context(op._control_flow_context)
        yield


def placeholder(like: tf.Tensor, shape: tf.TensorShape | None = None) -> tf.Tensor:
    """A new input of the current graph with the type of `like`."""
    shape = like.shape if shape is None else shape
    tensor = placeholder_of(like.dtype.base_dtype, shape)
    internals.handle_data_util.copy_handle_data(like, tensor)
    return tensor


def placeholder_of(dtype: tf.DType, shape: tf.TensorShape) -> tf.Tensor:
    value = internals.attr_value_pb2.AttrValue
    attrs = {"dtype": value(type=dtype.as_datatype_enum), "shape": value(shape=shape.as_proto())}
    graph = tf.compat.v1.get_default_graph()
    with graph.control_dependencies(None):
        return graph._create_op_internal("Placeholder", [], name="arg", attrs=attrs).outputs[0]


def captures_of(graph: tf.Graph, known: TensorMap[tf.Tensor] | None = None) -> list[Invariant]:
    """What `graph` took from outside, except for inner tensors in `known`."""
    known = known or TensorMap()
    pairs = list(graph.captures)
    for closure, inner in zip(graph.deferred_external_captures, graph.deferred_internal_captures):
        inners = tf.nest.flatten(inner, expand_composites=True)
        if inners and inners[0] not in known:
            pairs += zip(tf.nest.flatten(closure(), expand_composites=True), inners)
    return [Invariant(outer, inner) for outer, inner in pairs if inner not in known]


def reroute(old: tf.Tensor, new: tf.Tensor) -> None:
    """Makes every op that uses `old` use `new`."""
    for consumer in old.consumers():
        for position in [k for k, t in enumerate(consumer.inputs) if t is old]:
            consumer._update_input(position, new)


def local(tensor: tf.Tensor) -> tf.Tensor:
    """`tensor` as a tensor of the current graph."""
    graph = tf.compat.v1.get_default_graph()
    return graph.capture(tensor) if graph.building_function else tf.convert_to_tensor(tensor)
