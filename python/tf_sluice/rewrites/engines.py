"""When each rewrite pays, for each engine that may run the loop.

The CPU figures come from timing the benchmark with each rewrite on and off. Those for accelerators
follow from the cost of launching a kernel, and are unmeasured.
"""

import dataclasses

import tensorflow as tf

from tf_sluice.ir.constructs import Loop


@dataclasses.dataclass(frozen=True)
class Engine:
    # A loop whose batched and stacked tensors would take more runs in blocks of half of this.
    budget: int
    # A product of more rows is efficient as it is. None batches any, known or not.
    most_batched_rows: int | None
    fewest_batched_elements: int
    # Below this many rows, two products are slower than one unless one of them is batched.
    fewest_split_rows: int
    # Sinking pays when a matrix has `sink_factor` times the elements of one iteration's operands,
    # and `sink_overhead` more.
    sink_factor: int
    sink_overhead: int
    # The fewest elements for which a select is cheaper than a branch, if it ever is.
    fewest_selected_elements: int | None


STEP_LIST = Engine(
    budget=2 << 20,
    most_batched_rows=2,
    fewest_batched_elements=4096,
    fewest_split_rows=0,
    sink_factor=5,
    sink_overhead=8192,
    fewest_selected_elements=None,
)
XLA_CPU = Engine(
    budget=8 << 20,
    most_batched_rows=1,
    fewest_batched_elements=0,
    fewest_split_rows=32,
    sink_factor=2,
    sink_overhead=512,
    fewest_selected_elements=2,
)
ACCELERATOR = dataclasses.replace(
    XLA_CPU, most_batched_rows=None, fewest_split_rows=0, fewest_selected_elements=1
)


def engine_for(loop: Loop) -> Engine:
    if tf.config.get_visible_devices("GPU"):
        return ACCELERATOR
    return XLA_CPU if loop.options.for_xla else STEP_LIST
