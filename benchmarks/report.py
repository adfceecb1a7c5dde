"""Renders a run: `python -m benchmarks.report RUN.json` fills in docs/performance.md.

Replaces the text between the page's two `figures` comments and draws the chart beside it.
"""

import argparse
import pathlib
from collections.abc import Iterable, Iterator

from benchmarks import targets
from benchmarks.results import Result, Run

PAGE = pathlib.Path(__file__).parent.parent / "docs" / "performance.md"
BEGIN, END = "<!-- figures: begin -->", "<!-- figures: end -->"
MATRIX_BOUND_FLOPS = 2e8
SUITES = {
    "gradient": "Gradients of static-shape loops",
    "forward": "The same loops, forward",
    "scalar": "Scalar loops with branches",
    "dynamic": "Data-dependent loops",
    "uncompilable": "Loops that XLA cannot compile",
    "clients": "Unchanged programs under `enable()`",
}


def table(rows: Iterable[list[str]]) -> str:
    """A Markdown table, padded so that it also reads well in a terminal."""
    header, *body = rows
    widths = [max(map(len, column)) for column in zip(header, *body)]
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return "fails"
    return f"{seconds * 1e3:.{1 + (seconds < 1e-2) + (seconds < 1e-4)}f}"


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def progress_line(result: Result) -> str:
    """Each engine's milliseconds, its speed-up over stock and, in brackets, its first call."""
    cells, errors = [f"{result.name:44}"], []
    for name, measured in result.engines.items():
        if measured.error:
            errors.append(f"\n    {name} FAILED: {measured.error}")
        else:
            speedup = "" if name == "stock" else f" {result.speedup(name, 'stock'):.1f}x"
            first = f"[{measured.first_call:.2f}s]"
            cells.append(f"{name} {_milliseconds(measured.seconds)}ms{speedup} {first}")
    return "  ".join(cells) + "".join(errors)


def _suite_rows(results: list[Result]) -> Iterator[list[str]]:
    engines = list(results[0].engines)
    baselines = {"stock": "Against stock"}
    if "jax" in engines:
        baselines["peer"] = "Against best peer"
    yield ["Case", *engines, *baselines.values(), "First call"]
    for result in results:
        default = result.default_engine
        ours, stock = result.engines[default].first_call, result.engines["stock"].first_call
        yield [
            f"{result.algorithm} {result.size}",
            *(_milliseconds(result.seconds(name)) for name in engines),
            *(_times(result.speedup(default, baseline)) for baseline in baselines),
            _times(ours / stock if ours and stock else None),
        ]


def memory_rows(results: list[Result]) -> Iterator[list[str]]:
    yield ["Case", "stock", "default", "steps"]
    for result in results:
        measured = [result.engines.get(name) for name in ("stock", result.default_engine, "steps")]
        peaks = [m.peak_bytes if m else None for m in measured]
        if any(peaks):
            yield [result.name, *("" if peak is None else f"{peak / 1e6:.0f}" for peak in peaks)]


def _peak_share_rows(results: list[Result], peak_flops: float) -> Iterator[list[str]]:
    engines = ["stock", "xla", "jax", "sluice"]
    yield ["Case", *engines]
    for result in results:
        if result.flops >= MATRIX_BOUND_FLOPS:
            times = map(result.seconds, engines)
            yield [
                result.name,
                *(f"{result.flops / t / peak_flops:.0%}" if t else "" for t in times),
            ]


def figures(run: Run) -> str:
    parts = [
        f"Measured on {run.machine}.",
        "### Targets",
        table(targets.rows(run.results)),
        "![Speed-up of each case over stock TensorFlow](performance.svg)",
    ]
    for suite, title in SUITES.items():
        if results := [result for result in run.results if result.suite == suite]:
            parts += [f"### {title}", "Milliseconds per call.", table(_suite_rows(results))]
    if run.peak_flops:
        parts += [
            "### Share of the machine's peak",
            f"Matrix-bound cases, against {run.peak_flops / 1e9:.0f} GFLOP/s.",
            table(_peak_share_rows(run.results, run.peak_flops)),
        ]
    parts += ["### Peak memory", "Megabytes.", table(memory_rows(run.results))]
    return "\n\n".join(parts)


def draw_chart(run: Run, path: pathlib.Path) -> None:
    """One row per case, with each engine's speed-up over stock on a log scale."""
    import matplotlib
    from matplotlib.figure import Figure

    columns = [("gradient", "uncompilable", "clients"), ("forward", "scalar", "dynamic")]
    figure = Figure(figsize=(12, 12), layout="constrained")
    for axes, suites in zip(figure.subplots(1, 2), columns):
        results = [result for suite in suites for result in run.results if result.suite == suite]
        for label, engine, marker, colour in [
            ("XLA", "xla", "s", "#999999"),
            ("JAX", "jax", "^", "#e69f00"),
            ("Sluice", None, "o", "#0072b2"),
        ]:
            speedups = [r.speedup(engine or r.default_engine, "stock") for r in results]
            axes.plot(speedups, range(len(results)), marker, color=colour, label=label)
        axes.set_yticks(range(len(results)), [result.name for result in results], fontsize=8)
        axes.set(xscale="log", xlabel="Speed-up over stock tf.function", ylim=(len(results), -1))
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.grid(alpha=0.25)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "sluice"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("run", type=pathlib.Path, help="written by `python -m benchmarks --json`")
    parser.add_argument("--page", type=pathlib.Path, default=PAGE)
    arguments = parser.parse_args()
    run = Run.load(arguments.run)
    before, rest = arguments.page.read_text().split(BEGIN)
    _, after = rest.split(END)
    draw_chart(run, arguments.page.with_name("performance.svg"))
    arguments.page.write_text(f"{before}{BEGIN}\n\n{figures(run)}\n\n{END}{after}")


if __name__ == "__main__":
    main()
