"""`while_loop`, and the tracing that all loops share."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.frontend import growing_arrays, structure
from tf_sluice.frontend.conditionals import orders_effects, resource_variables, truth
from tf_sluice.frontend.entry import check_callable, needs_graph, options_for, public, run_traced
from tf_sluice.frontend.structure import LeafType
from tf_sluice.ir.builder import LoopBuilder
from tf_sluice.ir.constructs import Finals, Options

_INT32_MAX = 2**31 - 1


@public
def while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    loop_vars: Sequence[Any],
    shape_invariants: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    maximum_iterations: Any = None,
    name: str | None = None,
    *,
    jit_compile: bool | None = None,
    checkpoints: int | None = None,
) -> Any:
    """Repeats `loop_vars = body(*loop_vars)` while `cond(*loop_vars)` holds, like `tf.while_loop`.

    Args:
      cond: returns a scalar.
      body: returns values with the structure and dtypes of `loop_vars`.
      loop_vars: a list or tuple of nested values.
      shape_invariants: shapes or TypeSpecs that the variables keep. Where none is given it is
        inferred, and `body` is traced again each time that a shape has to be relaxed.
      parallel_iterations: how many iterations may overlap.
      back_prop: if false, no gradient flows through the loop.
      swap_memory: accepted and ignored, as in TensorFlow 2.
      maximum_iterations: ends the loop after this many iterations.
      name: a name for the op.
      jit_compile: True compiles with XLA or raises, False never compiles, None lets Sluice pick.
      checkpoints: the gradient keeps at most this many states and recomputes the rest.
    """
    del swap_memory
    options = options_for(name or "while", jit_compile, checkpoints, parallel_iterations)
    return repeat(cond, body, loop_vars, shape_invariants, maximum_iterations, back_prop, options)


def repeat(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    loop_vars: Sequence[Any],
    shape_invariants: Any,
    maximum_iterations: Any,
    back_prop: bool,
    options: Options,
) -> Any:
    """`while_loop`, once its keywords are checked."""
    check_callable(cond=cond, body=body)
    if not isinstance(loop_vars, Sequence) or isinstance(loop_vars, (str, bytes)):
        raise TypeError(f"`loop_vars` must be a list or tuple, but is {loop_vars!r}.")
    if needs_graph(options):
        arguments = (cond, body, loop_vars, shape_invariants, maximum_iterations, back_prop)
        return run_traced(lambda: repeat(*arguments, options))

    def step(state: Any) -> Any:
        return _as_loop_vars(body(*state), loop_vars)

    limit = _limit(maximum_iterations)
    if tf.executing_eagerly():
        result = _run_eagerly(cond, step, loop_vars, limit, Names(body, "loop_vars", options))
    else:
        with tf.name_scope(options.name):
            result, _ = trace_loop(
                lambda builder, state: step(state),
                loop_vars,
                Names(body, "loop_vars", options),
                limit,
                test=lambda state: truth(cond(*state)),
                shape_invariants=shape_invariants,
            )
    return result if back_prop else without_gradient(result)


@dataclasses.dataclass(frozen=True)
class Names:
    """How an error refers to a loop."""

    body: Callable[..., Any]
    state: str
    options: Options

    def mismatch(self, rows: list[tuple[str, Any, Any]], remedy: str) -> Exception:
        place = f" ({self.options.source})" if self.options.source else ""
        headline = (
            f"{self.options.name}{place}: {structure.describe(self.body)} changes the type or "
            "structure of a loop variable."
        )
        return structure.mismatch(headline, rows, ("on entry", "after one iteration"), remedy)

    def different(self, before: Any, after: Any) -> Exception:
        rows = structure.differing_leaves(self.state, before, after)
        return self.mismatch(rows, structure.SAME_TYPES_REMEDY)


def trace_loop(
    step: Callable[[LoopBuilder, Any], Any],
    state: Any,
    names: Names,
    limit: int | tf.Tensor | None,
    test: Callable[[Any], tf.Tensor] | None = None,
    shape_invariants: Any = None,
) -> tuple[Any, Finals]:
    """Adds a loop of `state = step(builder, state)` to the current graph.

    Returns:
      The final state, and the final values of any carries that `step` added to its builder.
    """
    leaves = [structure.to_leaf(v, "a loop variable") for v in tf.nest.flatten(state)]
    declared = _declared_types(state, leaves, shape_invariants, names.state)
    types = [kind or LeafType.of(leaf) for kind, leaf in zip(declared, leaves)]
    initials = structure.components(leaves)
    while True:
        builder = LoopBuilder(names.options, limit, orders_effects())
        shapes = [shape for kind in types for shape in kind.shapes()]
        currents = [builder.carry(initial, shape) for initial, shape in zip(initials, shapes)]
        with resource_variables():
            if test is not None:
                builder.only_while(lambda *ts: test(structure.pack(state, types, ts)), *currents)  # noqa: B023
            with builder:
                before = structure.pack(state, types, currents)
                after = step(builder, structure.pack(state, types, currents))
                if not structure.is_same_structure(before, after):
                    raise names.different(before, after)
                results = [structure.to_leaf(value) for value in tf.nest.flatten(after)]
                types = list(map(_with_filled_in_type, types, tf.nest.flatten(state)))
                relaxed = _relax(types, declared, before, results, names)
                if all(new is old for new, old in zip(relaxed, types)):
                    for current, value in zip(currents, structure.components(results)):
                        builder.update(current, value)
                    break
        types = relaxed
    finals = growing_arrays.run_loop(builder.loop(), leaves)
    outputs = [finals[current] for current in currents]
    if not tf.inside_function():
        # A Session cannot fetch from an op that is lowered.
        outputs = [tf.identity(t) for t in outputs]
    return growing_arrays.keep_growing(structure.pack(state, types, outputs)), finals


def without_gradient(result: Any) -> Any:
    leaves = tf.nest.flatten(result)
    arrays = [isinstance(v, tf.TensorArray) and tf.executing_eagerly() for v in leaves]
    stopped = [
        leaf
        if is_eager_array
        else LeafType.of(leaf).pack(map(tf.stop_gradient, structure.components([leaf])))
        for leaf, is_eager_array in zip(leaves, arrays)
    ]
    return tf.nest.pack_sequence_as(result, stopped)


def _with_filled_in_type(kind: LeafType, initial: Any) -> LeafType:
    """Keras starts a loop with an untyped empty Optional, and types it as the body is traced."""
    is_untyped = isinstance(kind.spec, tf.OptionalSpec) and kind.spec._element_spec is None
    return LeafType.of(initial) if is_untyped and initial.element_spec is not None else kind


def _relax(
    types: Sequence[LeafType],
    declared: Sequence[LeafType | None],
    before: Any,
    results: Sequence[Any],
    names: Names,
) -> list[LeafType]:
    """The types that also cover `results`."""
    relaxed, rows = [], []
    remedies: dict[str, None] = {}
    for kind, given, path, result in zip(types, declared, structure.paths_of(before), results):
        found = LeafType.of(result)
        joined = kind.joined(found)
        where = structure.show_path(names.state, path)
        if joined is None:
            remedies[structure.SAME_TYPES_REMEDY] = None
        elif joined is not kind and given is not None:
            if kind.admits(found):
                relaxed.append(kind)
                continue
            shape = getattr(joined.spec, "shape", joined)
            remedy = f"To let {where} vary, give it the shape invariant {shape}, or none."
            remedies[remedy] = None
        else:
            relaxed.append(joined)
            continue
        rows.append((where, kind, found))
    if rows:
        raise names.mismatch(rows, "\n".join(remedies))
    return relaxed


def _declared_types(
    state: Any, leaves: Sequence[Any], shape_invariants: Any, root: str
) -> list[LeafType | None]:
    if shape_invariants is None:
        return [None] * len(leaves)
    invariants = internals.nest.flatten_up_to(state, shape_invariants, check_types=False)
    declared: list[LeafType | None] = []
    for path, leaf, invariant in zip(structure.paths_of(state), leaves, invariants):
        if invariant is None or leaf is None or isinstance(leaf, tf.TensorArray):
            declared.append(None)
            continue
        if isinstance(invariant, tf.TypeSpec):
            spec = invariant
        elif isinstance(leaf, tf.Tensor):
            spec = tf.TensorSpec(invariant, leaf.dtype)
        else:
            spec = leaf._shape_invariant_to_type_spec(tf.TensorShape(invariant))
        if not spec.is_compatible_with(leaf):
            raise structure.MismatchError(
                f"{structure.show_path(root, path)} is {LeafType.of(leaf)} on entry, which does "
                f"not fit its shape invariant {LeafType(spec)}."
            )
        declared.append(LeafType(spec))
    return declared


def _as_loop_vars(result: Any, loop_vars: Sequence[Any]) -> Any:
    """Accepts a bare result from a body with one variable, and None from one with none."""
    if not loop_vars:
        return loop_vars if result is None or isinstance(result, tf.Operation) else result
    if len(loop_vars) == 1 and not structure.is_same_structure(result, loop_vars):
        return [result] if structure.is_same_structure(result, loop_vars[0]) else result
    return result


def _limit(maximum_iterations: Any) -> tf.Tensor | None:
    if maximum_iterations is None:
        return None
    limit = tf.convert_to_tensor(maximum_iterations, name="maximum_iterations")
    if not limit.dtype.is_integer:
        raise TypeError(f"`maximum_iterations` must be an integer, but is {limit.dtype.name}.")
    if limit.shape.rank not in (0, None):
        raise ValueError(f"`maximum_iterations` must be a scalar, but has shape {limit.shape}.")
    if limit.dtype != tf.int32:
        limit = tf.cast(tf.clip_by_value(tf.cast(limit, tf.int64), 0, _INT32_MAX), tf.int32)
    return limit if limit.shape.rank == 0 else tf.reshape(limit, [])


def _run_eagerly(
    cond: Callable[..., Any],
    step: Callable[[Any], Any],
    loop_vars: Sequence[Any],
    limit: tf.Tensor | None,
    names: Names,
) -> Any:
    state = internals.variable_utils.convert_variables_to_tensors(loop_vars)
    remaining = float("inf") if limit is None else int(limit)
    while remaining > 0 and cond(*state):
        result = step(state)
        if not structure.is_same_structure(state, result):
            raise names.different(state, result)
        state = result
        remaining -= 1
    return tf.nest.pack_sequence_as(loop_vars, list(map(structure.to_leaf, tf.nest.flatten(state))))
