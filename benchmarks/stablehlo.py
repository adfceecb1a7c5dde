"""Times the compiled gradients on an accelerator that has JAX but need not have TensorFlow.

python -m benchmarks.stablehlo write DIR   saves each case's inputs and StableHLO
python -m benchmarks.stablehlo time DIR    compiles and runs those on JAX's default device
"""

import argparse
import pathlib
import statistics
import timeit
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.extend import backend

ENGINES = ("xla", "sluice_xla", "jax")
# Accelerators multiply float32 matrices with fewer bits by default.
TOLERANCE = 3e-2


def write(folder: pathlib.Path) -> None:
    import tensorflow as tf
    from tf_sluice.rewrites import engines as rules

    from benchmarks import cases, engines

    for case in (case for case in cases.CASES if case.suite == "gradient"):
        program, place = case.build(), folder / f"{case.algorithm} {case.size}"
        place.mkdir(parents=True, exist_ok=True)
        np.savez(place / "inputs.npz", *program.inputs)
        for name in ENGINES:
            function = engines.ENGINES[name].function(program, differentiate=True)
            if name == "jax":
                text = function.lower(*program.inputs).as_text()
            else:
                # The rewrites choose as they would on a machine with a GPU.
                with mock.patch.object(rules, "XLA_CPU", rules.ACCELERATOR):
                    compiler = function.experimental_get_compiler_ir(
                        *map(tf.constant, program.inputs)
                    )
                text = compiler(stage="stablehlo")
            (place / f"{name}.mlir").write_text(text)


def load(path: pathlib.Path, inputs: list[Any]) -> Callable[[], list[Any]]:
    device = jax.devices()[0]
    executable = backend.get_backend().compile_and_load(path.read_text(), [device])
    return lambda: jax.block_until_ready(executable.execute(inputs))


def time_all(folder: pathlib.Path) -> None:
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}. Milliseconds per call.")
    print("Case", *ENGINES, "Against xla", "Against jax", sep=" | ")
    ratios = []
    for place in sorted(folder.iterdir()):
        inputs = jax.device_put(list(np.load(place / "inputs.npz").values()))
        calls = [load(place / f"{name}.mlir", inputs) for name in ENGINES]
        for call in calls[1:]:
            for got, expected in zip(call(), calls[0](), strict=True):
                bound = TOLERANCE * np.abs(expected).max()
                np.testing.assert_allclose(got, expected, rtol=0, atol=bound, err_msg=place.name)
        rounds = [[timeit.timeit(call, number=2) / 2e-3 for call in calls] for _ in range(7)]
        stock, ours, theirs = np.median(rounds, axis=0)
        ratios.append((stock / ours, theirs / ours))
        figures = [*(f"{t:.2f}" for t in (stock, ours, theirs)), *(f"{r:.2f}x" for r in ratios[-1])]
        print(place.name, *figures, sep=" | ", flush=True)
    print("Geometric means:", *(f"{statistics.geometric_mean(r):.2f}x" for r in zip(*ratios)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["write", "time"])
    parser.add_argument("folder", type=pathlib.Path)
    arguments = parser.parse_args()
    (write if arguments.step == "write" else time_all)(arguments.folder)
