"""Seeded random graphs: good ones convert faithfully, and damaged ones never abort or hang.

SLUICE_FUZZ_SCALE multiplies the number of graphs, for a long run.
"""

import contextlib
import os
import random

import pytest
import tensorflow as tf
import tf_sluice as sluice
from damage import damaged
from legacy.random_programs import nested_program, wired_program
from legacy.v1_graphs import after, build, check, merge, optimized, repeat, switch

SCALE = int(os.environ.get("SLUICE_FUZZ_SCALE", "1"))


@pytest.mark.parametrize("seed", range(24 * SCALE))
@pytest.mark.parametrize("generate", [nested_program, wired_program])
def test_random_program_behaves_as_the_original(generate, seed):
    graph_def, fetches = generate(seed)
    if seed % 4 >= 2:
        init = [node.name for node in graph_def.node if node.name == "init"]
        # Grappler cannot sort some gradients of nested loops.
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            graph_def = optimized(graph_def, fetches + init, ["constfold"] if seed % 8 > 3 else [])
    check(graph_def, fetches, prune=seed % 2 == 1)


@pytest.mark.parametrize("seed", range(8 * SCALE))
def test_damaged_graphs_convert_or_are_refused(seed):
    rng = random.Random(seed)
    graph_def, fetches = (wired_program if seed % 4 == 3 else nested_program)(seed)
    if seed % 2:  # Puts control flow of both kinds in functions.
        graph_def = sluice.functionalize(graph_def, node_filter=lambda node: rng.random() < 0.9)
    refused = 0
    for _ in range(150):
        outputs = rng.choice([None, fetches])
        accepts = rng.choice([None, None, lambda node: rng.random() < 0.95])
        try:
            sluice.functionalize(damaged(graph_def, rng), outputs, node_filter=accepts)
        except sluice.FunctionalizeError as error:
            assert not str(error).startswith("the conversion failed")
            refused += 1
    assert 0 < refused < 150


def test_predicates_built_to_explode_are_refused():
    def program(x, p, q, n):
        # Every first flag is met before any second one, the worst order for this formula.
        flags = [switch(x, x > float(i))[1] for i in range(80)]
        ordered = after(flags, lambda: x + 0)
        pairs = [first + second for first, second in zip(flags[:40], flags[40:])]
        return ordered, repeat(n, lambda i, a: a, merge(*pairs)[0])

    with pytest.raises(sluice.FunctionalizeError, match="too many ways"):
        sluice.functionalize(build(program)[0])
