"""Fast, differentiable control flow for TensorFlow."""

from tf_sluice import library  # noqa: F401

# isort: split
from tf_sluice import batching, derivatives, functional, util  # noqa: F401
from tf_sluice.activation import disable, enable
from tf_sluice.explanation import explain
from tf_sluice.frontend.conditionals import case, cond, switch_case
from tf_sluice.frontend.loops import while_loop
from tf_sluice.frontend.sequences import foldl, foldr, map_fn, scan
from tf_sluice.legacy.convert import FunctionalizeError, functionalize
from tf_sluice.legacy.loading import load_legacy
from tf_sluice.portable import export, to_stock

__all__ = [
    "FunctionalizeError",
    "case",
    "cond",
    "disable",
    "enable",
    "explain",
    "export",
    "foldl",
    "foldr",
    "functional",
    "functionalize",
    "load_legacy",
    "map_fn",
    "scan",
    "switch_case",
    "to_stock",
    "util",
    "while_loop",
]
