"""Takes users' nested values apart into tensors, and puts tensors back into their shape."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.ir.emit import common_shape

Path = tuple[Any, ...]


class MismatchError(TypeError, ValueError):
    """Branches, or successive iterations, give values of different types."""

    # AutoGraph keeps the class of an error only if it has this constructor.
    __init__ = Exception.__init__


def to_leaf(value: Any, name: str = "a result") -> Any:
    """`value` as a tensor, a composite tensor, a TensorArray or None."""
    if value is None:
        return value
    if isinstance(value, tf.TensorArray):
        is_eager = isinstance(value._implementation, internals.tensor_array_ops._EagerTensorArray)
        return _traced_array(value) if is_eager and not tf.executing_eagerly() else value
    if isinstance(value, tf.Variable):
        return tf.convert_to_tensor(value)
    if isinstance(value, tf.__internal__.CompositeTensor):
        value = internals.variable_utils.convert_variables_to_tensors(value)
        return tf.nest.map_structure(tf.convert_to_tensor, value, expand_composites=True)
    try:
        return tf.convert_to_tensor(value)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"Control flow passes tensors, composite tensors, TensorArrays and None, but {name} "
            f"is {value!r}, of type {type(value).__name__}."
        ) from error


def _traced_array(array: tf.TensorArray) -> tf.TensorArray:
    items = array._implementation._tensor_array
    traced = tf.TensorArray(
        array.dtype,
        len(items),
        dynamic_size=array.dynamic_size,
        infer_shape=array._infer_shape,
        element_shape=array.element_shape,
    )
    for index, item in enumerate(items):
        traced = traced if item is None else traced.write(index, item)
    return traced


def components(leaves: Iterable[Any]) -> list[tf.Tensor]:
    flat = tf.nest.flatten(list(leaves), expand_composites=True)
    return [t.flow if isinstance(t, tf.TensorArray) else t for t in flat if t is not None]


@dataclasses.dataclass(frozen=True, eq=False)
class LeafType:
    """The type of a leaf: None, a TypeSpec, or a TensorArray that serves as a pattern."""

    spec: Any

    @classmethod
    def of(cls, leaf: Any) -> "LeafType":
        if leaf is None or isinstance(leaf, tf.TensorArray):
            return cls(leaf)
        if isinstance(leaf, tf.Tensor):
            return cls(tf.TensorSpec(leaf.shape, leaf.dtype.base_dtype))
        return cls(tf.type_spec_from_value(leaf))

    def shapes(self) -> list[tf.TensorShape]:
        """The shape of each component."""
        return [t.shape for t in components([self.spec])]

    def pack(self, tensors: Iterable[tf.Tensor]) -> Any:
        """Takes this leaf's components from the front of an iterator."""
        own = [tensor for _, tensor in zip(components([self.spec]), tensors)]
        if isinstance(self.spec, tf.TensorArray):
            return internals.tensor_array_ops.build_ta_with_new_flow(self.spec, own[0])
        if self.spec is None:
            return None
        return tf.nest.pack_sequence_as(self.spec, own, expand_composites=True)

    def joined(self, other: "LeafType") -> "LeafType | None":
        """The most specific type that covers both, if there is one. It is `self` if that does."""
        a, b = self.spec, other.spec
        if isinstance(a, tf.TypeSpec) and isinstance(b, tf.TypeSpec):
            if b.is_subtype_of(a):
                return self
            common = a.most_specific_common_supertype([b])
            same_parts = common and len(components([common])) == len(components([a]))
            return LeafType(common) if same_parts else None
        if isinstance(a, tf.TensorArray) and isinstance(b, tf.TensorArray):
            return self if a.dtype == b.dtype else None
        return self if a is None and b is None else None

    def admits(self, other: "LeafType") -> bool:
        """Whether `other` may be taken for this type. Composite ops often lose static shapes."""
        fitting = map(tf.TensorShape.is_subtype_of, other.shapes(), self.shapes())
        return self.spec.is_compatible_with(other.spec) and all(fitting)

    def __str__(self) -> str:
        if isinstance(self.spec, tf.TensorArray):
            return f"TensorArray of {self.spec.dtype.name}"
        if not isinstance(self.spec, tf.TensorSpec):
            return repr(self.spec)
        if self.spec.shape.rank is None:
            return f"{self.spec.dtype.name}[...]"
        return f"{self.spec.dtype.name}[{','.join(map(str, self.spec.shape))}]"


def pack(structure: Any, types: Sequence[LeafType], tensors: Iterable[tf.Tensor]) -> Any:
    remaining = iter(tensors)
    return tf.nest.pack_sequence_as(structure, [kind.pack(remaining) for kind in types])


def either_array(arrays: Sequence[tf.TensorArray]) -> LeafType:
    """The type of a value that is one of `arrays`, knowing only what is true of them all."""
    first = arrays[0]._implementation
    if all(a._implementation._element_shape is first._element_shape for a in arrays):
        return LeafType(arrays[0])
    merged = internals.tensor_array_ops.build_ta_with_new_flow(arrays[0], arrays[0].flow)
    shape = common_shape([a.element_shape for a in arrays])
    sizes = [a._implementation._size for a in arrays]
    is_sized = all(isinstance(size, int) and size == sizes[0] for size in sizes)
    merged._implementation._element_shape = [shape]
    merged._implementation._size = sizes[0] if is_sized else None
    merged._implementation._dynamic_size = any(a.dynamic_size for a in arrays)
    return LeafType(merged)


def is_same_structure(a: Any, b: Any) -> bool:
    try:
        tf.nest.assert_same_structure(a, b, check_types=False)
    except (TypeError, ValueError):
        return False
    return True


def paths_of(structure: Any) -> list[Path]:
    return list(internals.nest.yield_flat_paths(structure))


def show_path(root: str, path: Path) -> str:
    return root + "".join(f'["{key}"]' if isinstance(key, str) else f"[{key}]" for key in path)


def differing_leaves(root: str, a: Any, b: Any) -> list[tuple[str, Any, Any]]:
    """The path and both types of each leaf that two structures do not have in common."""
    left, right = (
        {path: LeafType.of(to_leaf(v)) for path, v in internals.nest.flatten_with_tuple_paths(s)}
        for s in (a, b)
    )
    differing = [
        (show_path(root, path), left.get(path, "absent"), right.get(path, "absent"))
        for path in {**left, **right}
        if path not in left or path not in right or left[path].joined(right[path]) is None
    ]
    return differing or [(root, f"a {type(a).__name__}", f"a {type(b).__name__}")]


def mismatch(
    headline: str, rows: Iterable[tuple[str, Any, Any]], sides: tuple[str, str], remedy: str
) -> MismatchError:
    lines = [f"  {path}: {a} {sides[0]}, {b} {sides[1]}" for path, a, b in rows]
    return MismatchError("\n".join([headline, *lines, remedy]))


def describe(function: Any) -> str:
    code = getattr(function, "__code__", None)
    name = getattr(function, "__name__", type(function).__name__)
    if code is None or "__autograph_generated" in code.co_filename:
        return f"`{name}`"
    return f"`{name}` ({code.co_filename}:{code.co_firstlineno})"


SAME_TYPES_REMEDY = (
    "Return the same structure on both sides, and convert dtypes with tf.cast. A Python number "
    "becomes int32 or float32 unless it is wrapped in tf.constant with a dtype."
)
