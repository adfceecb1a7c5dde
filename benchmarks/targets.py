"""The project's speed targets, and how a run measures up to each."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator

from benchmarks.results import Result

MEMORY_FLOOR = 8e6
"""Peaks under this many bytes count as equal: tracing alone moves them by megabytes."""

Ratio = Callable[[Result], float | None]


@dataclasses.dataclass(frozen=True)
class Target:
    """A bound on the geometric mean of a ratio or, if `on_each`, on its worst case."""

    title: str
    prefixes: tuple[str, ...]
    ratio: Ratio
    bound: float
    on_each: bool = False
    is_upper: bool = False

    def admits(self, value: float) -> bool:
        return value <= self.bound if self.is_upper else value >= self.bound


def _speedup(engine: str, baseline: str) -> Ratio:
    return lambda result: result.speedup(engine, baseline)


def _against_slow_peer(result: Result) -> float | None:
    return result.speedup("sluice", "peer") if (result.seconds("peer") or 0) > 2e-3 else None


def _cost(engine: str, field: str, floor: float = 0) -> Ratio:
    def ratio(result: Result) -> float | None:
        ours, stock = (getattr(result.engines.get(name), field, None) for name in (engine, "stock"))
        return None if ours is None or stock is None else max(ours, floor) / max(stock, floor)

    return ratio


_ALL = ("",)
_DEFAULT, _PEER = _speedup("sluice", "stock"), _speedup("sluice", "peer")
_STEPS, _ENABLED = _speedup("steps", "stock"), _speedup("enabled", "stock")
_SMALL_RNN = ("forward/rnn/1x", "gradient/rnn/1x")
_KERAS = ("clients/keras_lstm/", "clients/keras_gru/")
_KERAS_8, _KERAS_256 = (tuple(name + batch for name in _KERAS) for batch in ("8", "256"))
_NO_FLOW = ("clients/keras_without",)
_FIRST_CALL = _cost("sluice", "first_call")
_MEMORY, _STEPS_MEMORY = (_cost(name, "peak_bytes", MEMORY_FLOOR) for name in ("sluice", "steps"))

TARGETS = (
    Target("Gradients, against stock", ("gradient",), _DEFAULT, 8),
    Target("Gradients, against the best peer", ("gradient",), _PEER, 2),
    Target("Forward, against stock", ("forward",), _DEFAULT, 4.5),
    Target("Forward, against the best peer", ("forward",), _PEER, 1.5),
    Target("Uncompilable loops, against stock", ("uncompilable",), _DEFAULT, 4),
    Target("Every case, against stock", _ALL, _DEFAULT, 1, True),
    Target("Every case over 2 ms, against the best peer", _ALL, _against_slow_peer, 0.9, True),
    Target("First call, as a share of stock's", _ALL, _FIRST_CALL, 1.2, True, True),
    Target("Peak memory, as a share of stock's", _ALL, _MEMORY, 1.25, True, True),
    Target("`jit_compile=False`: scalar loops", ("scalar",), _STEPS, 15, True),
    Target("`jit_compile=False`: small RNN", _SMALL_RNN, _STEPS, 2, True),
    Target("`jit_compile=False`: uncompilable loops", ("uncompilable",), _STEPS, 3),
    Target("`jit_compile=False`: every case", _ALL, _STEPS, 1, True),
    Target("`jit_compile=False`: peak memory", _ALL, _STEPS_MEMORY, 1, True, True),
    Target("Under XLA, against stock under XLA", _ALL, _speedup("sluice_xla", "xla"), 1),
    Target("`enable()`: Keras LSTM and GRU, batch 8", _KERAS_8, _ENABLED, 2.5, True),
    Target("`enable()`: Keras LSTM and GRU, batch 256", _KERAS_256, _ENABLED, 1, True),
    Target("`enable()`: gradients, against `sluice.*`", _ALL, _speedup("enabled", "sluice"), 0.9),
    Target("`enable()`: loaded SavedModel", ("clients/saved_rnn",), _ENABLED, 2, True),
    Target("`enable()`: no control flow", _NO_FLOW, _ENABLED, 0.98, True),
)


def rows(results: list[Result]) -> Iterator[list[str]]:
    """A header, then one row for each target that `results` bear on."""
    yield ["Target", "Goal", "Geometric mean", "Worst case", "Met"]
    for target in TARGETS:
        ratios = {
            result.name: ratio
            for result in results
            if result.name.startswith(target.prefixes) and (ratio := target.ratio(result))
        }
        if not ratios:
            continue
        mean = statistics.geometric_mean(ratios.values())
        worst = (max if target.is_upper else min)(ratios, key=ratios.__getitem__)
        if target.on_each:
            misses = sum(not target.admits(ratio) for ratio in ratios.values())
            verdict = f"no: {misses} of {len(ratios)} miss" if misses else "yes"
        else:
            verdict = "yes" if target.admits(mean) else "no"
        goal = f"{'each' if target.on_each else 'mean'} {'≤' if target.is_upper else '≥'}"
        yield [
            target.title,
            f"{goal} {target.bound}x",
            f"{mean:.2f}x",
            f"{ratios[worst]:.2f}x {worst}",
            verdict,
        ]
