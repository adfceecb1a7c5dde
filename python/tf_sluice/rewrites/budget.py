"""The limits on rewrites that hold many iterations' worth of a tensor at once."""

from collections.abc import Iterable

import tensorflow as tf

from tf_sluice.ir import static
from tf_sluice.rewrites.outcome import Declined, Facts

# A loop whose batched and stacked tensors would take more than this runs in blocks that fit.
BYTES = 4 << 20
# The iterations in a block when sizes are known only at run time.
UNSIZED_BLOCK = 16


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
    if count is not None and count < 2:
        return Declined("the loop runs at most once")
    return None


def bytes_per_iteration(tensors: Iterable[tf.Tensor]) -> int | None:
    sizes = [static.byte_size(t) for t in tensors]
    return None if None in sizes else sum(filter(None, sizes))


def fits(facts: Facts, tensors: Iterable[tf.Tensor]) -> bool:
    """Whether all iterations' values of `tensors` may be held at once."""
    count, size = facts.counting.static_count(), bytes_per_iteration(tensors)
    is_small = count is not None and size is not None and count * size <= BYTES
    return is_small or facts.loop.options.tier == "block"


OVER_BUDGET = Declined(f"it would take over {BYTES >> 20} MiB, and the loop cannot run in blocks")
