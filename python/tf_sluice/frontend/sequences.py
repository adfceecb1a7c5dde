"""`scan`, `map_fn`, `foldl` and `foldr`: loops over the first axis of their inputs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.frontend import structure
from tf_sluice.frontend.entry import check_callable, needs_graph, options_for, public, run_traced
from tf_sluice.frontend.loops import Names, trace_loop, without_gradient
from tf_sluice.ir import rows, static
from tf_sluice.ir.builder import LoopBuilder
from tf_sluice.ir.constructs import Options

# Maps a state and one row of each input to the next state and one row of each output.
Step = Callable[[Any, list[tf.Tensor]], tuple[Any, Sequence[tf.Tensor]]]


@public
def scan(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    reverse: bool = False,
    name: str | None = None,
    *,
    jit_compile: bool | None = None,
    checkpoints: int | None = None,
) -> Any:
    """Stacks every value of `state = fn(state, row)` over the rows of `elems`, like `tf.scan`.

    Without an `initializer`, the first row is the first state. With `reverse`, the rows are
    visited last to first and each result keeps its row's place. For the other arguments see
    `while_loop`.
    """
    del swap_memory, infer_shape
    options = options_for(name or "scan", jit_compile, checkpoints, parallel_iterations)
    result = accumulate(fn, elems, initializer, options, reverse=reverse, keep_all=True)
    return result if back_prop else without_gradient(result)


@public
def foldl(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
    *,
    jit_compile: bool | None = None,
    checkpoints: int | None = None,
) -> Any:
    """The last state of `scan` from the first row to the last, like `tf.foldl`."""
    del swap_memory
    options = options_for(name or "foldl", jit_compile, checkpoints, parallel_iterations)
    result = accumulate(fn, elems, initializer, options, reverse=False, keep_all=False)
    return result if back_prop else without_gradient(result)


@public
def foldr(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
    *,
    jit_compile: bool | None = None,
    checkpoints: int | None = None,
) -> Any:
    """The last state of `scan` from the last row to the first, like `tf.foldr`."""
    del swap_memory
    options = options_for(name or "foldr", jit_compile, checkpoints, parallel_iterations)
    result = accumulate(fn, elems, initializer, options, reverse=True, keep_all=False)
    return result if back_prop else without_gradient(result)


@public
def map_fn(
    fn: Callable[[Any], Any],
    elems: Any,
    dtype: Any = None,
    parallel_iterations: int | None = None,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    name: str | None = None,
    fn_output_signature: Any = None,
    *,
    jit_compile: bool | None = None,
    checkpoints: int | None = None,
) -> Any:
    """Stacks `fn(row)` over the rows of `elems`, like `tf.map_fn`.

    `fn_output_signature` (or `dtype`) gives the dtypes or TypeSpecs of what `fn` returns. It is
    needed only to stack results as ragged tensors. For the other arguments see `while_loop`.
    """
    del swap_memory, infer_shape
    options = options_for(name or "map", jit_compile, checkpoints, parallel_iterations or 10)
    signature = dtype if fn_output_signature is None else fn_output_signature
    result = map_rows(fn, elems, signature, options)
    return result if back_prop else without_gradient(result)


def accumulate(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any,
    options: Options,
    *,
    reverse: bool,
    keep_all: bool,
) -> Any:
    """`scan` or a fold, once its keywords are checked."""
    check_callable(fn=fn)
    if needs_graph(options):
        arguments = (fn, elems, initializer, options)
        return run_traced(lambda: accumulate(*arguments, reverse=reverse, keep_all=keep_all))
    names = Names(fn, "state", options)

    def step(state: Any, row: list[tf.Tensor]) -> tuple[Any, list[tf.Tensor]]:
        result = fn(state, tf.nest.pack_sequence_as(elems, row))
        if not structure.is_same_structure(state, result):
            raise names.different(state, result)
        if not keep_all:
            return result, []
        result = tf.nest.map_structure(tf.convert_to_tensor, result)
        return result, tf.nest.flatten(result)

    with tf.name_scope(options.name):
        inputs = [tf.convert_to_tensor(t) for t in tf.nest.flatten(elems)]
        count = _row_count(inputs)
        if initializer is None:
            if isinstance(count, int) and count == 0:
                raise ValueError(f"{options.name} over zero rows needs an `initializer`.")
            firsts = [rows.read_row(t, count - 1 if reverse else 0) for t in inputs]
            state = tf.nest.pack_sequence_as(elems, firsts)
            sweep = _Sweep(inputs, count - 1, reverse, skipped=0 if reverse else 1)
        else:
            # As in TensorFlow, an eager fold lets a Python number take the dtype that it meets.
            is_raw = tf.executing_eagerly() and not keep_all
            state = initializer if is_raw else tf.nest.map_structure(structure.to_leaf, initializer)
            sweep = _Sweep(inputs, count, reverse)
        final, stacked = sweep.run(step, state, names, outputs_are_state=keep_all)
        if not keep_all:
            return final
        if initializer is None:
            stacked = [
                tf.concat([rest, first[None]] if reverse else [first[None], rest], 0)
                for first, rest in zip(firsts, stacked)
            ]
        return tf.nest.pack_sequence_as(state, stacked)


def map_rows(fn: Callable[[Any], Any], elems: Any, signature: Any, options: Options) -> Any:
    """`map_fn`, once its keywords are checked."""
    check_callable(fn=fn)
    if needs_graph(options):
        return run_traced(lambda: map_rows(fn, elems, signature, options))
    if not tf.executing_eagerly():
        fn = internals.autograph.tf_convert(fn, internals.ag_ctx.control_status_ctx())
    with tf.name_scope(options.name):
        leaves = [structure.to_leaf(v, "an entry of `elems`") for v in tf.nest.flatten(elems)]
        specs = [_batchable(tf.type_spec_from_value(leaf)) for leaf in leaves]
        inputs = [t for spec, v in zip(specs, leaves) for t in spec._to_batched_tensor_list(v)]
        count = _row_count(inputs)
        row_specs = [spec._unbatch() for spec in specs]
        results = _MapResults(signature, leaves, fn, options)

        def step(state: Any, row: list[tf.Tensor]) -> tuple[Any, list[tf.Tensor]]:
            return state, results.encode(fn(_decode(elems, row_specs, row)))

        if tf.executing_eagerly() and count == 0:
            # There is no row to call `fn` on, so only a trace can tell what it returns.
            return run_traced(lambda: map_rows(fn, elems, signature, options))
        _, stacked = _Sweep(inputs, count).run(step, (), Names(fn, "state", options))
        known = count if isinstance(count, int) else None
        return _decode(results.structure, [s._batch(known) for s in results.specs], stacked)


class _MapResults:
    """Turns each result of a mapped function into tensors that can be stacked."""

    def __init__(
        self, signature: Any, elems: list[Any], fn: Callable[..., Any], options: Options
    ) -> None:
        self._signature = signature
        self._elems = elems
        self._headline = (
            f"{options.name}: {structure.describe(fn)} returns other types than "
            "`fn_output_signature` declares."
        )
        self.structure = signature
        self.specs: list[Any] = []

    def encode(self, result: Any) -> list[tf.Tensor]:
        if self._signature is None:
            leaves = [structure.to_leaf(value) for value in tf.nest.flatten(result)]
            self.structure, self.specs = result, list(map(_general_spec, leaves))
            # Dense results for the rows of a ragged input are stacked as ragged again.
            for k, elem in enumerate(self._elems if len(leaves) == len(self._elems) else ()):
                if isinstance(elem, tf.RaggedTensor) and leaves[k].shape.rank != 0:
                    row_spec = _general_spec(elem)._unbatch()
                    if row_spec.is_compatible_with(leaves[k]):
                        self.specs[k] = row_spec
        else:
            leaves = self._checked(result)
        return [t for spec, leaf in zip(self.specs, leaves) for t in spec._to_tensor_list(leaf)]

    def _checked(self, result: Any) -> list[Any]:
        self.specs = [
            _batchable(kind) if isinstance(kind, tf.TypeSpec) else tf.TensorSpec(None, kind)
            for kind in tf.nest.flatten(self._signature)
        ]
        leaves, differing = [], []
        if not structure.is_same_structure(self._signature, result):
            differing.append(("result", self._signature, result))
        paths = structure.paths_of(result)
        for path, spec, value in zip(paths, self.specs, tf.nest.flatten(result)):
            if isinstance(spec, tf.TensorSpec) and not tf.is_tensor(value):
                value = tf.convert_to_tensor(value, dtype_hint=spec.dtype)
            leaves.append(structure.to_leaf(value))
            if not spec.is_compatible_with(leaves[-1]):
                kinds = structure.LeafType(spec), structure.LeafType.of(leaves[-1])
                differing.append((structure.show_path("result", path), *kinds))
        if differing:
            remedy = "Correct `fn_output_signature`, or leave it out."
            raise structure.mismatch(self._headline, differing, ("declared", "returned"), remedy)
        return leaves


def _general_spec(leaf: Any) -> Any:
    """A type that covers the results for all rows, whose sizes may differ."""
    if isinstance(leaf, tf.RaggedTensor):
        return leaf._shape_invariant_to_type_spec(tf.TensorShape(None))
    if isinstance(leaf, tf.Tensor):
        return tf.TensorSpec(None, leaf.dtype)
    return _batchable(tf.type_spec_from_value(leaf))


def _batchable(spec: Any) -> Any:
    if not hasattr(spec, "_unbatch"):
        raise TypeError(f"map_fn cannot split or stack values of type {spec}.")
    return spec


def _decode(like: Any, specs: Sequence[Any], tensors: Sequence[tf.Tensor]) -> Any:
    remaining = iter(tensors)
    leaves = [
        spec._from_compatible_tensor_list([next(remaining) for _ in spec._flat_tensor_specs])
        for spec in specs
    ]
    return tf.nest.pack_sequence_as(like, leaves)


def _row_count(inputs: Sequence[tf.Tensor]) -> int | tf.Tensor:
    if not inputs:
        raise ValueError("`elems` must hold at least one tensor.")
    if any(t.shape.rank == 0 for t in inputs):
        raise ValueError("The tensors in `elems` must be 1+ dimensional, not scalars.")
    sizes = {t.shape[0] for t in inputs if t.shape.rank} - {None}
    if len(sizes) > 1:
        raise ValueError(
            f"The tensors in `elems` differ in their first dimension: {sorted(sizes)}."
        )
    return static.dimension(inputs[0], 0)


@dataclasses.dataclass(frozen=True, eq=False)
class _Sweep:
    """A visit to `count` rows of the inputs, which start after `skipped` rows."""

    inputs: Sequence[tf.Tensor]
    count: int | tf.Tensor
    reverse: bool = False
    skipped: int = 0

    def run(
        self, step: Step, state: Any, names: Names, outputs_are_state: bool = False
    ) -> tuple[Any, list[tf.Tensor]]:
        """The final state, and the outputs of all steps in the order of the rows."""
        if tf.executing_eagerly():
            return self._run_eagerly(step, state, outputs_are_state)
        # Gather has no gradient for the variants that encode ragged rows.
        sources = [rows.as_list(t) if t.dtype == tf.variant else t for t in self.inputs]
        stacks: list[tuple[tf.Tensor, tf.Tensor]] = []

        def traced_step(builder: LoopBuilder, state: Any) -> Any:
            place = self.count - 1 - builder.counter if self.reverse else builder.counter
            index = place + self.skipped if self.skipped else place
            row = [_read(source, t, index) for source, t in zip(sources, self.inputs)]
            state, outputs = step(state, row)
            outputs = list(map(builder.graph.capture, outputs))
            with builder.outside():
                stacks[:] = [
                    (builder.add(rows.new_stack(t, place, self.count)), t) for t in outputs
                ]
            return state

        final, finals = trace_loop(traced_step, state, names, self.count)
        examples = tf.nest.flatten(final) if outputs_are_state else [None] * len(stacks)
        return final, [
            rows.as_dense(finals[stack], value, self.count, self._row_shape(value, example))
            for (stack, value), example in zip(stacks, examples)
        ]

    def _row_shape(self, value: tf.Tensor, example: tf.Tensor | None) -> Any:
        """Zero rows can only be stacked when the whole shape of a row is given."""
        if value.shape.is_fully_defined() or (isinstance(self.count, int) and self.count):
            return None
        if example is not None:
            return tf.shape(example)
        if value.shape.rank is None:
            return None
        sizes = [-1 if size is None else size for size in value.shape]
        return tf.where(tf.equal(self.count, 0), [max(size, 0) for size in sizes], sizes)

    def _run_eagerly(
        self, step: Step, state: Any, outputs_are_state: bool
    ) -> tuple[Any, list[tf.Tensor]]:
        end = self.skipped + self.count
        visits = list(zip(*(tf.unstack(t)[self.skipped : end] for t in self.inputs)))
        outputs = []
        for row in reversed(visits) if self.reverse else visits:
            state, output = step(state, list(row))
            outputs.append(output)
        state = tf.nest.map_structure(structure.to_leaf, state)
        if not outputs and outputs_are_state:
            return state, [t[None][:0] for t in tf.nest.flatten(state)]
        ordered = outputs[::-1] if self.reverse else outputs
        return state, [tf.stack(column) for column in zip(*ordered)]


def _read(source: tf.Tensor, dense: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    if source is dense:
        return rows.read_row(dense, index)
    return rows.lists.tensor_list_get_item(source, index, dense.dtype, dense.shape[1:])
