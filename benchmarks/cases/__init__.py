"""The benchmark's programs. Importing this package registers all of them in `CASES`."""

from benchmarks.cases import branching, clients, recurrent, scientific, uncompilable  # noqa: F401
from benchmarks.cases.registry import CASES, Case, Program

__all__ = ["CASES", "Case", "Program"]
