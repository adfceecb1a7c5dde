"""Times Sluice beside stock TensorFlow, XLA and JAX, after checking that the values agree.

Engines:
  stock       tf.function                    sluice      sluice.* with default options
  xla         tf.function(jit_compile=True)  steps       sluice.*(jit_compile=False)
  jax         jax.jit                        sluice_xla  sluice.* under jit_compile=True
                                             enabled     tf.* under sluice.enable()
"""

import argparse
import gc
import importlib.metadata
import multiprocessing
import os
import pathlib
import re
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from benchmarks import measure, report, targets
from benchmarks.cases import CASES, Case
from benchmarks.engines import ENGINES, SUITE_ENGINES, engines_for
from benchmarks.results import PEERS, Result, Run


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("words", nargs="*", help="regular expressions that suite/algorithm/size must all match")
    add(
        "-e",
        "--engines",
        type=lambda text: text.split(","),
        help="comma-separated; stock is implied",
    )
    add("--list", action="store_true", help="print the matching cases and stop")
    add("--seconds", type=float, default=0.1, help="timing per case and engine (%(default)s)")
    add("--warm-up", type=float, default=0.3, help="seconds for loops to get hot (%(default)s)")
    add("--memory", action="store_true", help="also measure peak memory (on in a full run)")
    add("--json", type=pathlib.Path, help="write the figures here, for benchmarks.report")
    arguments = parser.parse_args()
    if unknown := set(arguments.engines or ()) - set(ENGINES):
        parser.error(f"no engine {', '.join(sorted(unknown))}; choose from {', '.join(ENGINES)}")
    return arguments


def describe_machine() -> str:
    processor = re.findall(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text())[0]
    tensorflow, jax = sys.modules["tensorflow"].__version__, importlib.metadata.version("jax")
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of an {processor}, TensorFlow {tensorflow}, JAX {jax}"


def add_peak_memory(cases: list[Case], results: list[Result]) -> None:
    """Measures all but the smallest sizes, whose peaks are lost in the noise."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.measure"])
    jobs = [
        (result, name)
        for case, result in zip(cases, results)
        for name in ("stock", "steps", result.default_engine)
        if not case.is_smallest and result.seconds(name)
    ]
    with context.Pool(1, maxtasksperchild=1) as pool:
        for result, name in jobs:
            result.engines[name].peak_bytes = pool.apply(measure.peak_memory, (result.name, name))


def main() -> int:
    arguments = parse_arguments()
    cases = [c for c in CASES if all(re.search(word, c.name) for word in arguments.words)]
    cases.sort(key=lambda case: list(SUITE_ENGINES).index(case.suite))
    if not cases:
        sys.exit("No case matches all of those words. See --list.")
    if arguments.list:
        print("\n".join(case.name for case in cases))
        return 0

    # One-off start-up costs must not fall on the first case's first call.
    starter = next(case for case in CASES if case.name == "gradient/rnn/1x32")
    measure.time_case(starter, engines_for(starter.suite, arguments.engines), 0, 0)
    gc.freeze()

    results = []
    for case in cases:
        engines = engines_for(case.suite, arguments.engines)
        results.append(measure.time_case(case, engines, arguments.seconds, arguments.warm_up))
        print(report.progress_line(results[-1]), flush=True)
        gc.freeze()

    is_full = not arguments.words and not arguments.engines
    peak_flops = measure.peak_flops() if is_full or arguments.json else None
    run = Run(describe_machine(), peak_flops, results)
    if arguments.memory or is_full:
        add_peak_memory(cases, results)
        print("\n" + report.table(report.memory_rows(results)))
    print("\n" + report.table(targets.rows(results)))
    if arguments.json:
        run.save(arguments.json)
    return any(m.error for r in results for name, m in r.engines.items() if name not in PEERS)


if __name__ == "__main__":
    sys.exit(main())
