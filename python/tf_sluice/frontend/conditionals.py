"""`cond`, `case` and `switch_case`."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sluice import stage
from tf_sluice.frontend import structure
from tf_sluice.frontend.entry import check_callable, needs_graph, options_for, public, run_traced
from tf_sluice.frontend.structure import LeafType
from tf_sluice.ir import graphs
from tf_sluice.ir.builder import Branch, join_branches
from tf_sluice.ir.constructs import Options

Thunk = Callable[[], Any]


@public
def cond(
    pred: Any,
    true_fn: Thunk | None = None,
    false_fn: Thunk | None = None,
    name: str | None = None,
    *,
    jit_compile: bool | None = None,
) -> Any:
    """Returns `true_fn()` if `pred` holds and `false_fn()` otherwise, like `tf.cond`.

    Args:
      pred: a scalar tensor, or a Python bool, with which only one branch is traced.
      true_fn: takes no arguments and returns any nested structure.
      false_fn: returns the same structure and dtypes.
      name: a name for the op.
      jit_compile: True compiles with XLA or raises, False never compiles, None lets Sluice pick.
    """
    check_callable(true_fn=true_fn, false_fn=false_fn)
    assert true_fn is not None and false_fn is not None
    return choose(pred, true_fn, false_fn, options_for(name or "cond", jit_compile))


@public
def switch_case(
    branch_index: Any,
    branch_fns: Any,
    default: Thunk | None = None,
    name: str | None = "switch_case",
    *,
    jit_compile: bool | None = None,
) -> Any:
    """Returns the result of the branch with the given index, like `tf.switch_case`.

    Args:
      branch_index: an integer scalar of any dtype.
      branch_fns: a list of functions, a list of (index, function) pairs, or a dict.
      default: runs when the index is out of range. Without it, the last branch does.
      name: a name for the op.
      jit_compile: as for `cond`.
    """
    branches = _in_index_order(branch_fns) + ([] if default is None else [default])
    _check_branches(branches)
    return choose_by_index(branch_index, branches, options_for(name or "switch_case", jit_compile))


@public
def case(
    pred_fn_pairs: Any,
    default: Thunk | None = None,
    exclusive: bool = False,
    strict: bool = False,
    name: str | None = "case",
    *,
    jit_compile: bool | None = None,
) -> Any:
    """Returns the result of the first function whose predicate holds, like `tf.case`.

    Args:
      pred_fn_pairs: (predicate, function) pairs.
      default: runs when no predicate holds. Without it, that is an error.
      exclusive: whether it is an error for several predicates to hold.
      strict: if false, an eager call unpacks a result that is a list or tuple of one.
      name: a name for the op.
      jit_compile: as for `cond`.
    """
    options = options_for(name or "case", jit_compile)
    predicates, branches = _predicates_and_branches(pred_fn_pairs, exclusive)
    branches += [] if default is None else [default]
    _check_branches(branches)
    if tf.executing_eagerly():
        holding = [k for k, predicate in enumerate(predicates) if predicate]
        if (exclusive and len(holding) > 1) or (default is None and not holding):
            _first_true(predicates, exclusive, default is None)  # Raises.
        index = holding[0] if holding else len(predicates)
        result = (
            choose_by_index(index, branches, options) if needs_graph(options) else branches[index]()
        )
        is_singleton = isinstance(result, (list, tuple)) and len(result) == 1
        return result[0] if is_singleton and not strict else result
    with tf.name_scope(options.name):
        index, checks = _first_true(predicates, exclusive, default is None)
    with tf.control_dependencies(checks):
        return choose_by_index(index, branches, options)


def _check_branches(branches: Sequence[Thunk]) -> None:
    if not all(map(callable, branches)):
        check_callable(**{f"branch {k}": fn for k, fn in enumerate(branches)})


def _first_true(
    predicates: Sequence[tf.Tensor], at_most_one: bool, at_least_one: bool
) -> tuple[Any, list[tf.Operation]]:
    """The position of the first predicate that holds, or else their number, and the checks."""
    index, checks = tf.constant(len(predicates)), []
    for k in reversed(range(len(predicates))):
        index = tf.where(predicates[k], k, index)
    if at_most_one:
        holding = tf.add_n([tf.cast(p, tf.int32) for p in predicates])
        message = "case: more than 1 conditions evaluated as True, with exclusive=True:"
        checks.append(tf.debugging.Assert(holding <= 1, [message, tf.stack(predicates)]))
    if at_least_one:
        message = "case: None of conditions evaluated as True, and there is no default."
        checks.append(tf.debugging.Assert(index < len(predicates), [message]))
    return index, checks


def choose(pred: Any, true_fn: Thunk, false_fn: Thunk, options: Options) -> Any:
    """`cond`, once its arguments are checked."""
    if needs_graph(options):
        return run_traced(lambda: choose(tf.convert_to_tensor(pred), true_fn, false_fn, options))
    if tf.executing_eagerly():
        return true_fn() if truth(pred) else false_fn()
    if isinstance(pred, (bool, np.bool_)) and not options.jit_compile:
        result = true_fn() if pred else false_fn()
        return _branch_result(lambda: result, tf.constant(pred))
    with tf.name_scope(options.name):
        named = {"true_fn": true_fn, "false_fn": false_fn}
        return _trace(truth(pred), False, named, options)


def choose_by_index(index: Any, branches: Sequence[Thunk], options: Options) -> Any:
    """`switch_case` on a list of functions that ends with the default."""
    index = tf.convert_to_tensor(index)
    if not index.dtype.is_integer:
        raise TypeError(f"`branch_index` must be an integer, but has dtype {index.dtype.name}.")
    index = _scalar(index, "branch_index")
    if needs_graph(options):
        return run_traced(lambda: choose_by_index(index, branches, options))
    if tf.executing_eagerly():
        chosen = int(index)
        return branches[chosen if 0 <= chosen < len(branches) else -1]()
    with tf.name_scope(options.name):
        if index.dtype != tf.int32:
            # Clamped first, so that no large index wraps into range.
            index = tf.cast(tf.clip_by_value(tf.cast(index, tf.int64), -1, len(branches)), tf.int32)
        if options.jit_compile:
            return _compiled_case(index, branches, options)
        return _trace(index, True, {f"branch {k}": fn for k, fn in enumerate(branches)}, options)


def _compiled_case(index: tf.Tensor, branches: Sequence[Thunk], options: Options) -> Any:
    """Only If and While compile themselves, so the first branch is split off by an If."""
    inner = dataclasses.replace(options, jit_compile=None)
    others = lambda: choose_by_index(index - 1, branches[1:] or branches, inner)
    named = {"branch 0": branches[0], "the other branches": others}
    return _trace(tf.equal(index, 0), False, named, options)


def truth(pred: Any) -> tf.Tensor:
    """A boolean scalar: whether `pred` is true, non-zero or a non-empty string."""
    pred = _scalar(tf.convert_to_tensor(pred), "The predicate")
    return pred if pred.dtype == tf.bool else tf.not_equal(pred, tf.zeros([], pred.dtype))


def _scalar(tensor: tf.Tensor, name: str) -> tf.Tensor:
    if tensor._rank() == 0:
        return tensor
    if any(size not in (1, None) for size in tensor.shape.dims or ()):
        raise ValueError(
            f"{name} must be a scalar, but has shape {tensor.shape}. "
            "Reduce it with tf.reduce_any or tf.reduce_all, or select elements with tf.where."
        )
    return tf.reshape(tensor, [], name="must_be_scalar")


def orders_effects() -> bool:
    """Whether side effects follow program order here: in tf.function, and not in a TF1 graph."""
    return tf.compat.v1.get_default_graph()._add_control_dependencies


@contextlib.contextmanager
def resource_variables() -> Iterator[None]:
    """Functions cannot hold the ref variables that TF1's `get_variable` would otherwise make."""
    scope = tf.compat.v1.get_variable_scope()
    before = scope.use_resource
    scope.set_use_resource(True)
    try:
        yield
    finally:
        scope.set_use_resource(before)


def _trace(selector: tf.Tensor, by_index: bool, named: dict[str, Thunk], options: Options) -> Any:
    with resource_variables():
        branches = [
            Branch(
                functools.partial(_branch_result, fn, selector),
                options,
                name.replace(" ", "_"),
                orders_effects(),
            )
            for name, fn in named.items()
        ]
    leaves = [tf.nest.flatten(branch.result) for branch in branches]
    if all(structure.is_same_structure(branches[0].result, b.result) for b in branches):
        _widen_slice_indices(branches, leaves)
    types = _common_types(list(named), [b.result for b in branches], leaves, options)
    outputs = [structure.components(own) for own in leaves]
    cond = join_branches(selector, by_index, branches, outputs, options)
    return structure.pack(branches[0].result, types, stage.run_cond(cond))


def _branch_result(function: Thunk, token: tf.Tensor) -> Any:
    def convert(value: Any) -> Any:
        if not isinstance(value, tf.Operation):
            return structure.to_leaf(value)
        with tf.control_dependencies([value]):
            return tf.identity(token)

    return tf.nest.map_structure(convert, function())


def _widen_slice_indices(branches: Sequence[Branch], leaves: list[list[Any]]) -> None:
    """IndexedSlices with int32 indices and with int64 indices count as one type."""
    for position, values in enumerate(zip(*leaves)):
        if not all(isinstance(value, tf.IndexedSlices) for value in values):
            continue
        dtypes = {tuple(t.dtype for t in structure.components([value])) for value in values}
        for branch, own, value in zip(branches, leaves, values) if len(dtypes) > 1 else ():
            with graphs.building(branch.graph, order_effects=False):
                shape = None if value.dense_shape is None else tf.cast(value.dense_shape, tf.int64)
                own[position] = tf.IndexedSlices(
                    value.values, tf.cast(value.indices, tf.int64), shape
                )


def _common_types(
    names: Sequence[str], results: Sequence[Any], leaves: Sequence[Sequence[Any]], options: Options
) -> list[LeafType]:
    types = [LeafType.of(leaf) for leaf in leaves[0]]
    for name, result, own in zip(names[1:], results[1:], leaves[1:]):
        joined = [kind.joined(LeafType.of(leaf)) for kind, leaf in zip(types, own)]
        if None in joined or not structure.is_same_structure(results[0], result):
            raise structure.mismatch(
                f"{options.name} ({options.source}): the branches must return the same number, "
                "type and structure of values.",
                structure.differing_leaves("result", results[0], result),
                (f"in {names[0]}", f"in {name}"),
                structure.SAME_TYPES_REMEDY,
            )
        types = [kind for kind in joined if kind is not None]
    return [
        structure.either_array(values) if isinstance(values[0], tf.TensorArray) else kind
        for kind, values in zip(types, zip(*leaves))
    ]


def _in_index_order(branch_fns: Any) -> list[Thunk]:
    if not isinstance(branch_fns, (list, tuple, dict)):
        raise TypeError(f"`branch_fns` must be a list, tuple or dict, but is {branch_fns!r}.")
    if not branch_fns:
        raise ValueError("`branch_fns` must hold at least one function.")
    entries: list[Any] = list(branch_fns.items() if isinstance(branch_fns, dict) else branch_fns)
    if all(map(callable, entries)):
        return entries
    if not all(isinstance(e, tuple) and len(e) == 2 and isinstance(e[0], int) for e in entries):
        raise TypeError("`branch_fns` must hold functions only, or (int, function) pairs only.")
    keys = sorted(key for key, _ in entries)
    if keys != list(range(len(keys))):
        raise ValueError(
            f"The branch indices must form a contiguous range from 0 to {len(keys) - 1}, "
            f"but are {keys}."
        )
    return [function for _, function in sorted(entries, key=lambda entry: entry[0])]


def _predicates_and_branches(pairs: Any, exclusive: bool) -> tuple[list[tf.Tensor], list[Thunk]]:
    if not isinstance(pairs, (list, tuple, dict)):
        raise TypeError(f"`pred_fn_pairs` must be a list, tuple or dict, but is {pairs!r}.")
    if isinstance(pairs, collections.OrderedDict):
        pairs = list(pairs.items())
    elif isinstance(pairs, dict):
        if tf.executing_eagerly() and not exclusive:
            raise ValueError("Pass `pred_fn_pairs` as a list, or set exclusive=True.")
        # TensorFlow tests a plain dict's predicates in the order of their names.
        pairs = sorted(pairs.items(), key=lambda pair: getattr(pair[0], "name", ""))
    if not pairs:
        raise ValueError("`pred_fn_pairs` must hold at least one pair.")
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise TypeError("Each entry of `pred_fn_pairs` must be a (predicate, function) tuple.")
    predicates = [tf.convert_to_tensor(predicate) for predicate, _ in pairs]
    for predicate in predicates:
        if predicate.dtype != tf.bool:
            raise TypeError(f"A predicate must be boolean, but has dtype {predicate.dtype.name}.")
    return [_scalar(p, "The predicate") for p in predicates], [function for _, function in pairs]
