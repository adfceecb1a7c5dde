"""What a benchmark case is, and the decorator that declares one."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

DIFFERENTIABLE = ("forward", "gradient")


@dataclasses.dataclass(frozen=True)
class Program:
    """One algorithm with its inputs.

    Attributes:
      run: called as `run(cf, xp, *inputs)`. `cf` supplies control flow and `xp` the array
        operations, both under TensorFlow's names (see `dialects.py`).
      inputs: NumPy arrays.
      trained: how many leading inputs the gradient is taken with respect to.
      flops: floating-point operations in the forward products, if those dominate.
      gradient_cost: the products that value and gradient need, as a multiple of `flops`.
    """

    run: Callable[..., Any]
    inputs: Sequence[Any]
    trained: int = 1
    flops: float = 0
    gradient_cost: float = 3


@dataclasses.dataclass(frozen=True)
class Case:
    """An algorithm at one size in one suite. `build` gives the same program every time."""

    suite: str
    algorithm: str
    size: str
    is_smallest: bool
    build: Callable[[], Program]

    @property
    def name(self) -> str:
        return f"{self.suite}/{self.algorithm}/{self.size}"


class Random:
    """Seeded float32 inputs."""

    def __init__(self) -> None:
        self.generator = np.random.default_rng(0)

    def normal(self, *shape: int, scale: float = 1) -> np.ndarray:
        return (scale * self.generator.standard_normal(shape)).astype(np.float32)

    def uniform(self, *shape: int) -> np.ndarray:
        return self.generator.random(shape, np.float32)

    def weights(self, rows: int, columns: int) -> np.ndarray:
        return self.normal(rows, columns, scale=0.8 * rows**-0.5)

    def integers(self, limit: int, *shape: int) -> np.ndarray:
        return self.generator.integers(limit, size=shape, dtype=np.int32)


CASES: list[Case] = []
Builder = Callable[..., Program]


def algorithm(suites: Sequence[str], *sizes: tuple[int, ...]) -> Callable[[Builder], Builder]:
    """Registers `builder(random, *size)` in each suite at each size, smallest first."""

    def register(builder: Builder) -> Builder:
        def build(size: tuple[int, ...]) -> Program:
            return builder(Random(), *size)

        for suite in suites:
            for size in sizes:
                label = "x".join(map(str, size))
                is_smallest = size == sizes[0]
                CASES.append(
                    Case(
                        suite, builder.__name__, label, is_smallest, functools.partial(build, size)
                    )
                )
        return builder

    return register
