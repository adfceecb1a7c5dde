"""Containers keyed by tensor identity: tensors are unhashable, and `==` on them builds an op."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import tensorflow as tf

V = TypeVar("V")
D = TypeVar("D")


class TensorMap(Generic[V]):
    """A dictionary from tensors, in insertion order."""

    def __init__(self, items: Iterable[tuple[tf.Tensor, V]] = ()) -> None:
        self._items = {id(key): (key, value) for key, value in items}

    def __contains__(self, key: tf.Tensor) -> bool:
        return id(key) in self._items

    def __getitem__(self, key: tf.Tensor) -> V:
        return self._items[id(key)][1]

    def __setitem__(self, key: tf.Tensor, value: V) -> None:
        self._items[id(key)] = (key, value)

    def __iter__(self) -> Iterator[tf.Tensor]:
        return (key for key, _ in self._items.values())

    def __len__(self) -> int:
        return len(self._items)

    def get(self, key: tf.Tensor, default: D) -> V | D:
        item = self._items.get(id(key))
        return default if item is None else item[1]

    def setdefault(self, key: tf.Tensor, default: V) -> V:
        return self._items.setdefault(id(key), (key, default))[1]

    def items(self) -> Iterable[tuple[tf.Tensor, V]]:
        return self._items.values()

    def update(self, items: Iterable[tuple[tf.Tensor, V]]) -> None:
        for key, value in items:
            self[key] = value


class TensorSet:
    """A set of tensors, in insertion order."""

    def __init__(self, tensors: Iterable[tf.Tensor] = ()) -> None:
        self._tensors = {id(tensor): tensor for tensor in tensors}

    def __contains__(self, tensor: tf.Tensor) -> bool:
        return id(tensor) in self._tensors

    def __iter__(self) -> Iterator[tf.Tensor]:
        return iter(self._tensors.values())

    def __len__(self) -> int:
        return len(self._tensors)

    def add(self, tensor: tf.Tensor) -> None:
        self._tensors[id(tensor)] = tensor

    def update(self, tensors: Iterable[tf.Tensor]) -> None:
        for tensor in tensors:
            self._tensors[id(tensor)] = tensor
