"""Applies the rewrites in order, and notes what each did or why it declined."""

import dataclasses
from collections.abc import Callable

from tf_sluice.ir.constructs import Finals, Loop


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
    loop: Loop
    notes: list[str]
    finish: Callable[[Finals], Finals]


def rewrite_loop(loop: Loop) -> Outcome:
    return Outcome(loop, [], lambda finals: finals)
