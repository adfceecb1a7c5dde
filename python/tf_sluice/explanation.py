"""`explain`: joins what tracing noted on each construct with what the kernels measured."""

import collections
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import regions
from tf_sluice.ir import effects
from tf_sluice.ir.constructs import LOOP_OPS
from tf_sluice.library import native
from tf_sluice.outline import Region
from tf_sluice.regions import Facts, NodeDef

WARM_UP_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 10

_TEXTS = ("handed_off", "not_compiled")
_COUNTS = ("calls", "trips", "parallel_trips", "compiled_trips", "seconds")
_recording = threading.Lock()  # The kernels keep one record for the whole process.

Record = dict[str, Any]


def explain(fn: Any, *args: Any, **kwargs: Any) -> Region:
    """Calls `fn(*args, **kwargs)` as a graph, and reports on each loop and conditional in it.

    A function that changes state or draws random numbers is called exactly once. Any other is
    first repeated until its hot loops have been compiled, so that the report shows it warm.

    Args:
      fn: a `tf.function`, a concrete function, or a Python function, which is then traced.
      *args: its arguments.
      **kwargs: its keyword arguments.

    Returns:
      A tree that prints as text and shows as a diagram in a notebook. Each node has a `title`,
      `facts` and `children`. `to_svg()` gives the diagram.
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be callable, but is {fn!r}.")
    if not tf.executing_eagerly() or tf.config.functions_run_eagerly():
        raise RuntimeError("Call explain outside any graph, with run_functions_eagerly off.")
    concrete: Any = fn
    if not isinstance(fn, tf.types.experimental.ConcreteFunction):
        if not isinstance(fn, tf.types.experimental.PolymorphicFunction):
            fn = tf.function(fn)
        concrete = fn.get_concrete_function(*args, **kwargs)

    is_repeatable = effects.strongest(concrete.graph.get_operations()) <= effects.Effect.CHECKS
    records, seconds = _observe(lambda: fn(*args, **kwargs), is_repeatable)
    is_compiled = _must_compile(concrete.function_def)

    def describe(node: NodeDef, around: Sequence[NodeDef]) -> Facts:
        record = records[_key(node)]
        engine = _engine(node, around, records, is_compiled)
        return [*_source(node), ("engine", engine), *_measured(node, record), *_notes(node, record)]

    children = regions.find_regions(concrete.graph.as_graph_def(), describe)
    facts = [("time", f"{_duration(seconds)}, {'warm' if is_repeatable else 'for one call'}")]
    facts += [] if children else [("note", "the graph has no loops or conditionals")]
    return Region(concrete.graph.name, facts=facts, children=children)


def _observe(call: Callable[[], Any], is_repeatable: bool) -> tuple[dict[str, Record], float]:
    """The record of each construct over the last call, and that call's duration."""
    records: dict[str, Record] = collections.defaultdict(collections.Counter)
    deadline = time.perf_counter() + (WARM_UP_SECONDS if is_repeatable else 0)
    latest_deadline = deadline + LONGEST_WAIT_SECONDS
    while True:
        with _recording:
            native.start_recording()
            try:
                start = time.perf_counter()
                call()
                end = time.perf_counter()
            finally:
                found = native.stop_recording()
        if is_repeatable and native.is_compiling():
            deadline = min(end + WARM_UP_SECONDS / 2, latest_deadline)
        is_last = start >= deadline
        for new in found:
            record = records[new["function"]]
            # Only the first call learns of a hand-off.
            for name in filter(new.get, _TEXTS):
                record[name] = new[name]
            for name in _COUNTS if is_last else ():
                record[name] += new[name]
        if is_last:
            return records, end - start


def _key(node: NodeDef) -> str:
    return regions.functions_of(node)[0][1]


def _must_compile(node: Any) -> bool:
    return "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b


def _engine(
    node: NodeDef, around: Sequence[NodeDef], records: dict[str, Record], is_compiled: bool
) -> str:
    record = records[_key(node)]
    if is_compiled or any(
        _must_compile(n) or n.op.startswith("SluiceXla") for n in (*around, node)
    ):
        return "XLA, as jit_compile=True asks"
    if record["compiled_trips"]:
        return f"compiled, for {record['compiled_trips']:,} of its trips"
    if record["calls"]:
        parallel = record["parallel_trips"]
        return "step list" + (f", with {parallel:,} trips on several threads" if parallel else "")
    if record["handed_off"]:
        return f"TensorFlow's executor: {record['handed_off']}"
    outer = [records[_key(n)] for n in around if n.op in LOOP_OPS]
    if any(r["compiled_trips"] for r in outer):
        return "compiled, with the loop around it"
    if not node.op.startswith("Sluice") and not native.is_enabled():
        return "TensorFlow's executor: this is a stock op, and sluice.enable() is not in force"
    return "none of Sluice's in this call: not reached, not needed, or left to TensorFlow"


def _measured(node: NodeDef, record: Record) -> Facts:
    if not record["calls"]:
        return []
    facts = [("runs", f"{record['calls']:,}"), ("time", _duration(record["seconds"]))]
    if node.op not in LOOP_OPS:
        return facts
    each = f", {_duration(record['seconds'] / record['trips'])} each" if record["trips"] else ""
    facts.insert(1, ("trips", f"{record['trips']:,}{each}"))
    if "_sluice_compile" in node.attr:
        facts.append(("not compiled", "jit_compile=False"))
    elif record["not_compiled"] and not record["compiled_trips"]:
        facts.append(("not compiled", record["not_compiled"]))
    return facts


def _source(node: NodeDef) -> Facts:
    if "_sluice_source" not in node.attr:
        return []
    source = node.attr["_sluice_source"].s.decode(errors="replace")
    return [("source", source.removeprefix(os.getcwd() + os.sep))]


def _notes(node: NodeDef, record: Record) -> Facts:
    """What tracing noted, with the declined rewrites last."""
    facts = []
    for note in node.attr["_sluice_notes"].list.s if "_sluice_notes" in node.attr else ():
        label, _, text = note.decode(errors="replace").partition(": ")
        if record["trips"] and (size := re.search(r"([\d,]+) bytes per iteration", text)):
            total = int(size[1].replace(",", "")) * record["trips"]
            text += f", {total / 1e6:,.2f} MB over all trips"
        facts.append((label, text))
    return sorted(facts, key=lambda fact: fact[1].startswith("declined"))


def _duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3), ("µs", 1e6)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.1f} {unit}"
    return f"{seconds * 1e9:.0f} ns"
