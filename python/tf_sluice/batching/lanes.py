"""Values that may differ from row to row, and the set of rows for which some code runs.

All rows go through every op, so shapes stay static. A row that should not be there computes on
the inputs of one that should, the donor, so it can meet no error or NaN that the donor does not.
"""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator

import tensorflow as tf

from tf_sluice import stage
from tf_sluice.ir import graphs, static
from tf_sluice.ir.builder import build_cond
from tf_sluice.ir.constructs import Options
from tf_sluice.ir.tensor_map import TensorMap


class Kind(enum.IntFlag):
    UNIFORM = 0  # One value serves all active rows.
    BATCHED = 1  # The first axis, of a tensor or of each item of a list, runs over the rows.
    RAGGED = 2  # A list with a length for each row. It holds as many items as the longest.


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    tensor: tf.Tensor
    is_batched: bool = False
    lengths: tf.Tensor | None = None
    # For a tensor, the lanes whose inactive rows already copy their donor. For a list, the lanes
    # that made it, whose inactive rows therefore hold nothing worth keeping.
    lanes: "Lanes | None" = None
    is_blank: bool = False  # A list whose next write goes to an item that was never written.

    @property
    def kind(self) -> Kind:
        return Kind(self.is_batched + Kind.RAGGED * (self.lengths is not None))

    @property
    def is_list(self) -> bool:
        return self.tensor.dtype == tf.variant

    def tensors(self) -> list[tf.Tensor]:
        return [self.tensor] if self.lengths is None else [self.tensor, self.lengths]

    @classmethod
    def take(cls, kind: Kind, tensors: Iterator[tf.Tensor], lanes: "Lanes | None") -> "Value":
        """The inverse of `tensors`."""
        tensor = next(tensors)
        return cls(
            tensor, Kind.BATCHED in kind, next(tensors) if kind & Kind.RAGGED else None, lanes
        )


class Lanes:
    """`size` rows, of which at least one is `active`. Without a mask, all are."""

    def __init__(self, size: int | tf.Tensor, options: Options, active: tf.Tensor | None = None):
        self.size = size
        self.options = options
        self.active = active
        self.root = self  # The outermost lanes of the same rows.
        # For outermost lanes that were gathered from others, how to gather a value of those.
        self.narrowed: Callable[[Value], Value] = lambda value: value
        self._graph = tf.compat.v1.get_default_graph()
        self._mirrors: TensorMap[tf.Tensor] = TensorMap()

    def only(self, active: tf.Tensor) -> "Lanes":
        lanes = Lanes(self.size, self.options, active)
        lanes.root = self.root
        return lanes

    def options_for(self, own: Options) -> Options:
        """The options of a construct that runs on these lanes."""
        return dataclasses.replace(own, for_xla=own.for_xla or self.options.for_xla)

    def among_active(self, mask: tf.Tensor) -> tf.Tensor:
        return mask if self.active is None else tf.logical_and(self.active, mask)

    def mask(self) -> tf.Tensor:
        return tf.fill([self.size], True) if self.active is None else self.active

    @functools.cached_property
    def donor(self) -> tf.Tensor:
        with self._graph.as_default(), graphs.clear_control_inputs():
            if self.active is None:
                return tf.constant(0)
            return tf.argmax(tf.cast(self.active, tf.int32), 0, tf.int32)

    def mirrored(self, value: Value) -> Value:
        """`value` with the donor's row in place of each inactive one."""
        if self.active is None or value.lanes is self or value.is_list or not value.is_batched:
            return value
        tensor = value.tensor
        if tensor not in self._mirrors:
            with self.earliest_for(tensor):
                # No gradient may flow back to the donor: zero times its derivative can be NaN.
                source = tensor if tensor.dtype.is_integer else tf.stop_gradient(tensor)
                row = tf.raw_ops.GatherV2(params=source, indices=self.donor, axis=0)
                mirror = tf.where(_along_rows(self.active, tensor), tensor, row)
                mirror.set_shape(tensor.shape)
            self._mirrors[tensor] = mirror
        return Value(self._mirrors[tensor], True, lanes=self)

    @contextlib.contextmanager
    def earliest_for(self, tensor: tf.Tensor) -> Iterator[None]:
        """A scope outside all loops in which neither `tensor` nor these lanes change."""
        graph = tf.compat.v1.get_default_graph()
        while graph is not self._graph and not (
            tf.is_symbolic_tensor(tensor) and tensor.graph is graph
        ):
            graph = graph.outer_graph
        with graph.as_default(), graphs.clear_control_inputs():
            yield

    def shape_for(self, row: tf.TensorShape) -> tf.TensorShape:
        """The static shape of a batch of such rows."""
        return tf.TensorShape([self.size if isinstance(self.size, int) else None]).concatenate(row)

    def sized(self, row: list[int] | tf.Tensor) -> list[int] | tf.Tensor:
        """The run-time shape of a batch of such rows."""
        if isinstance(row, list) and isinstance(self.size, int):
            return [self.size, *row]
        return tf.concat(
            [[self.size], tf.cast(tf.convert_to_tensor(row, dtype_hint=tf.int32), tf.int32)], 0
        )

    def repeated(self, row: tf.Tensor) -> tf.Tensor:
        batch = tf.broadcast_to(row, self.sized(static.shape_of(row)))
        batch.set_shape(self.shape_for(row.shape))
        return batch

    def rows_of(self, value: Value) -> tf.Tensor:
        """A dense value with its axis of rows."""
        return value.tensor if value.is_batched else self.repeated(value.tensor)


def select(mask: tf.Tensor, new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    """The rows of `new` where `mask` holds, and those of `old` elsewhere."""
    if new.shape[1:].is_fully_defined() and old.shape[1:].is_fully_defined():
        if new.shape[1:] != old.shape[1:]:
            raise ValueError(
                f"Under vectorized_map, some rows would get a result of shape {new.shape[1:]} and "
                f"others one of shape {old.shape[1:]}. Pad them to one shape."
            )
        return tf.where(_along_rows(mask, new), new, old)
    # This op does not broadcast, so rows of unequal shapes are an error.
    return tf.raw_ops.Select(condition=mask, x=new, y=old, name="rows_must_have_one_shape")


def merge(
    mask: tf.Tensor, new: tf.Tensor, old: tf.Tensor, kept: tf.Tensor, options: Options
) -> tf.Tensor:
    """Like `select`, where only the `kept` rows of `old` matter. A side with none has any shape."""
    is_static = new.shape[1:].is_fully_defined() and new.shape[1:] == old.shape[1:]
    if is_static or options.for_xla:
        return select(mask, new, old)
    index = tf.where(tf.reduce_any(mask), tf.where(tf.reduce_any(kept), 2, 1), 0)

    def both() -> list[tf.Tensor]:
        # Hides the static shapes, since this branch may never run.
        sides = [tf.compat.v1.placeholder_with_default(t, None) for t in (new, old)]
        chosen = select(mask, *sides)
        chosen.set_shape(new.shape.most_specific_compatible_shape(old.shape))
        return [chosen]

    branches = [lambda: [old], lambda: [new], both]
    return stage.run_cond(build_cond(index, True, branches, options.named("merge")))[0]


def _along_rows(mask: tf.Tensor, batch: tf.Tensor) -> tf.Tensor:
    rank = batch.shape.rank
    if rank == 1:
        return mask
    ones = tf.ones([tf.rank(batch) - 1], tf.int32) if rank is None else [1] * (rank - 1)
    size = static.dimension(mask, 0)
    return tf.reshape(mask, tf.concat([[size], ones], 0) if rank is None else [size, *ones])
