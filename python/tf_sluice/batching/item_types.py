"""The type of the items of a TensorList, to any depth. Handle data describes only one level."""

import dataclasses
import functools
from collections.abc import Iterable

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.batching import kinds
from tf_sluice.ir.constructs import CONSTRUCT_OPS
from tf_sluice.ir.read import blocks_of

# Where an op names a single item: among its inputs or its outputs.
_ITEM_OF = {
    "TensorListSetItem": lambda op: op.inputs[2],
    "TensorListPushBack": lambda op: op.inputs[1],
    "TensorListGetItem": lambda op: op.outputs[0],
    "TensorListPopBack": lambda op: op.outputs[1],
}


@dataclasses.dataclass(frozen=True)
class ItemType:
    dtype: tf.DType
    shape: tf.TensorShape
    inner: "ItemType | None" = None  # If the items are lists.
    is_stack: bool = False  # Whether those lists are popped. See `lists.flipped`.


@dataclasses.dataclass(eq=False)
class _Family:
    """Lists that must have one type, as a node of a union-find forest."""

    parent: "_Family | None" = None
    dtype: tf.DType | None = None
    items: "_Family | None" = None
    is_popped: bool = False

    def root(self) -> "_Family":
        family = self
        while family.parent is not None:
            family.parent = family.parent.parent or family.parent
            family = family.parent
        return family

    def join(self, other: "_Family") -> None:
        own, other = self.root(), other.root()
        if own is other:
            return
        other.parent, own.dtype = own, own.dtype or other.dtype
        own.is_popped |= other.is_popped
        if own.items and other.items:
            own.items.join(other.items)
        own.items = own.items or other.items


class ItemTypes:
    """Infers types from how `operations`, and the functions in them, use their lists."""

    def __init__(self, operations: Iterable[tf.Operation]) -> None:
        self._operations = operations

    def of(self, items: tf.Tensor) -> ItemType:
        declared = _declared(items)
        if declared is not None and declared.dtype != tf.variant:
            return declared
        return self._type_of(self._families.get(id(items)), items)

    def is_stack(self, item: tf.Tensor) -> bool:
        family = self._families.get(id(item)) if item.dtype == tf.variant else None
        return family is not None and family.root().is_popped

    def remember(self) -> None:
        """Looks at the functions now, as they are about to change."""
        _ = self._families

    def _type_of(self, family: _Family | None, items: tf.Tensor) -> ItemType:
        family = family and family.root()
        if family is None or family.dtype is None:
            raise ValueError(
                f"vectorized_map cannot batch {items.name}: it is a variant, but no TensorList "
                "whose items have a known type."
            )
        inner = self._type_of(family.items, items) if family.dtype == tf.variant else None
        is_stack = family.items is not None and family.items.root().is_popped
        return ItemType(family.dtype, tf.TensorShape(None), inner, is_stack)

    @functools.cached_property
    def _families(self) -> dict[int, _Family]:
        families: dict[int, _Family] = {}

        def family_of(tensor: tf.Tensor) -> _Family:
            if id(tensor) not in families:
                declared = _declared(tensor)
                families[id(tensor)] = _Family(dtype=declared and declared.dtype)
            return families[id(tensor)]

        pending = list(self._operations)
        while pending:
            op = pending.pop()
            lists = [t for t in (*op.inputs, *op.outputs) if t.dtype == tf.variant]
            pairs: list[tuple[tf.Tensor, tf.Tensor]] = []
            if op.type in CONSTRUCT_OPS or kinds.is_call(op):
                blocks = [kinds.called_block(op)] if kinds.is_call(op) else blocks_of(op)
                for block in blocks:
                    pending += block.operations()
                    pairs += zip(op.inputs[len(op.inputs) - len(block.inputs) :], block.inputs)
                    pairs += zip(op.outputs, block.outputs)
                pairs += zip(op.inputs, op.outputs) if op.type.endswith("While") else ()
            elif op.type == "IdentityN":
                pairs += zip(op.inputs, op.outputs)
            elif lists:
                if op.type in _ITEM_OF:
                    item = _ITEM_OF[op.type](op)
                    lists = [t for t in lists if t is not item]
                    inner = family_of(item) if item.dtype == tf.variant else None
                    pops = op.type == "TensorListPopBack"
                    family_of(lists[0]).join(_Family(None, item.dtype, inner, pops))
                pairs += ((lists[0], t) for t in lists)
            for first, second in pairs:
                if first.dtype == second.dtype == tf.variant:
                    family_of(first).join(family_of(second))
        return families


def _declared(items: tf.Tensor) -> ItemType | None:
    data = internals.handle_data_util.get_handle_data(items)
    if data is None or len(data.shape_and_type) != 1 or not data.shape_and_type[0].dtype:
        return None
    (entry,) = data.shape_and_type
    return ItemType(tf.as_dtype(entry.dtype), tf.TensorShape(entry.shape))
