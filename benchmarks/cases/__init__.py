"""The benchmark's programs. Importing this package registers all of them in `CASES`."""

from benchmarks.cases import (  # noqa: F401
    branching,
    clients,
    recurrent,
    scientific,
    simulations,
    structured,
    uncompilable,
)
from benchmarks.cases.registry import CASES, Case, Program

__all__ = ["CASES", "Case", "Program"]
