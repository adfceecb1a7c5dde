"""Random nests of control flow agree with eager Python under every transformation.

Set SLUICE_TEST_SEEDS to a larger number to search further.
"""

import os

import pytest
import random_programs
import tf_sluice as sluice

SEEDS = int(os.environ.get("SLUICE_TEST_SEEDS", "2"))
# The innermost transformation comes first.
TRANSFORMS = [
    "",
    "reverse",
    "forward",
    "batched",
    "jacobian",
    "reverse reverse",
    "reverse forward",
    "forward reverse",
    "forward forward",
    "reverse batched",
    "batched reverse",
]


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("transforms", TRANSFORMS)
@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_agrees_with_eager_python(seed, transforms, jit_compile):
    own_seed = 2 * (seed * len(TRANSFORMS) + TRANSFORMS.index(transforms)) + jit_compile
    program = random_programs.Program(own_seed)
    random_programs.check(sluice, program, transforms.split(), jit_compile)
