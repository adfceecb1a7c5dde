"""Applies the rewrites in order, and notes what each did or why it declined."""

import dataclasses
from collections.abc import Callable

from tf_sluice.ir.constructs import Finals, Loop
from tf_sluice.rewrites import batch, blocks, hoist, select, simplify, sink
from tf_sluice.rewrites.outcome import Declined, Facts, Rewritten

REWRITES: dict[str, Callable[[Facts], Rewritten | Declined]] = {
    "inline calls": simplify.inline_calls,
    "remove idle carries": simplify.remove_idle_carries,
    "read dense rows": simplify.read_dense_rows,
    "conds to selects": select.conds_to_selects,
    "hoist invariants": hoist.hoist_invariants,
    "split products": batch.split_products,
    "work in blocks": blocks.work_in_blocks,
    "batch scanned work": batch.batch_scanned_work,
    "sink products": sink.sink_products,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
    loop: Loop
    notes: list[str]
    applied: list[Rewritten]

    def finish(self, finals: Finals) -> Finals:
        """The finals of the loop as it was given, from those of the rewritten one."""
        for rewritten in reversed(self.applied):
            rewritten.finish(finals)
        return finals


def rewrite_loop(loop: Loop, run_loop: Callable[[Loop], Finals]) -> Outcome:
    facts, notes, applied = Facts(loop, run_loop), [], []
    for name, rewrite in REWRITES.items():
        result = rewrite(facts)
        if isinstance(result, Declined):
            notes.append(f"{name}: declined, {result.why}")
            continue
        notes.append(f"{name}: applied, {result.what}")
        applied.append(result)
        facts = Facts(result.loop, run_loop)
        if result.is_complete:
            # What the inner loop moved out may not depend on the block either.
            if isinstance(result := hoist.hoist_invariants(facts), Rewritten):
                facts = Facts(result.loop, run_loop)
            break
    return Outcome(simplify.without_unused_invariants(facts), notes, applied)
