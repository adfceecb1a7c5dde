"""The limits on rewrites that hold many iterations' worth of a tensor at once."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_sluice.ir import static
from tf_sluice.rewrites.outcome import Declined, Facts

# The iterations in a block when sizes are known only at run time.
UNSIZED_BLOCK = 16

OVER_BUDGET = Declined("it would exceed the memory budget, and the loop cannot run in blocks")


def refusal(facts: Facts) -> Declined | None:
    """Why this loop may not trade memory for time, if it may not."""
    loop = facts.loop
    if loop.options.checkpoints is not None:
        return Declined("`checkpoints` bounds the memory of this loop")
    if loop.options.tier == "blocks":
        return Declined("the loop inside does this for each block")
    if not facts.counting.is_counted or loop.predicate_effects:
        return Declined("the trip count is not known when the loop starts")
    count = facts.counting.static_count()
    if loop.options.for_xla and count is None:
        return Declined("XLA needs a constant trip count to size the buffers")
    return Declined("the loop runs at most once") if count is not None and count < 2 else None


@dataclasses.dataclass(frozen=True, eq=False)
class Demand:
    held: Sequence[tf.Tensor] = ()  # All iterations' values of these would exist at once.
    matrices: Sequence[tf.Tensor] = ()  # Each iteration would be spared a pass over these.

    def __add__(self, other: "Demand") -> "Demand":
        return Demand([*self.held, *other.held], [*self.matrices, *other.matrices])

    def bytes_per_iteration(self) -> int | None:
        sizes = [static.byte_size(t) for t in self.held]
        return None if None in sizes else sum(filter(None, sizes))

    def allowance(self, facts: Facts) -> int:
        """Large matrices raise the budget to their own size, as they gain the most."""
        return max(facts.engine.budget, sum(static.byte_size(t) or 0 for t in self.matrices))

    def fits(self, facts: Facts) -> bool:
        count, size = facts.counting.static_count(), self.bytes_per_iteration()
        is_small = count is not None and size is not None and count * size <= self.allowance(facts)
        return is_small or facts.loop.options.tier == "block"
