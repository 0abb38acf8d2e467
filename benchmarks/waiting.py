"""How long a user waits for sot, before it has paid anything back.

    python waiting.py [NAME...]

A new process calls a workload's step on its inputs in turn, CYCLES times. Its *debt* at any moment is the time that
the calls have taken, less what they take eagerly. Shown are the deepest debt and the most that any one call added, with
an empty disk cache and then with the cache that this run left; and the latter for an empty cache with
`background_compile`. The unit is the time of `import paddle`, measured in the same run. Steps use one thread, and sot
may use the machine's other cores to compile.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import bench

CYCLES = 4
COLUMNS = ("cold debt", "worst call", "cached debt", "worst call", "background")
SMALLEST = 0.05  # so that a geometric mean is defined


def durations(suite: Path, name: str, contender: str) -> list[float]:
    bench.load_suite(suite, threads=1)
    trial, seconds = bench.Trial(name, contender, threads=1), []
    for arguments in list(trial.workload.inputs) * CYCLES:
        start = time.perf_counter()
        trial.workload.step(*arguments)
        seconds.append(time.perf_counter() - start)
    return seconds


def in_new_process(suite: Path, name: str, contender: str, **variables: str) -> list[float]:
    words = [sys.executable, __file__, "--suite", str(suite), "--child", contender, name]
    done = subprocess.run(words, env={**os.environ, **bench.TUNED, **variables}, stdout=subprocess.PIPE, check=True)
    seconds: list[float] = json.loads(done.stdout.splitlines()[-1])
    return seconds


def import_seconds() -> float:
    code = "import time; start = time.perf_counter(); import paddle; print(time.perf_counter() - start)"
    runs = (subprocess.run([sys.executable, "-c", code], capture_output=True, check=True) for _ in range(3))
    return min(float(run.stdout) for run in runs)


def measure(suite: Path, name: str, unit: float) -> list[float]:
    """One figure for each of `COLUMNS`."""
    eager = in_new_process(suite, name, "eager")

    def added(**variables: str) -> list[float]:
        run = in_new_process(suite, name, "sot", **variables)
        return [(ours - theirs) / unit for ours, theirs in zip(run, eager, strict=True)]

    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as other:
        cold, cached = added(SOT_CACHE_DIR=cache), added(SOT_CACHE_DIR=cache)
        background = added(SOT_CACHE_DIR=other, SOT_BACKGROUND_COMPILE="1")
    series = (itertools.accumulate(cold), cold, itertools.accumulate(cached), cached, background)
    return [max(SMALLEST, *figures) for figures in series]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--suite", type=Path, default=Path(__file__).parent / "deployed")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(durations(options.suite, options.names[0], options.child)))
        return
    bench.load_suite(options.suite, threads=1)
    names = [name for name in bench.WORKLOADS if not options.names or any(part in name for part in options.names)]
    if not names:
        parser.error(f"no workload matches {' or '.join(options.names)}")
    unit, rows = import_seconds(), {}
    print(f"import paddle takes {unit:.2f} s")
    bench.print_row("workload", COLUMNS)
    for name in names:
        rows[name] = measure(options.suite, name, unit)
        bench.print_row(name, [f"{figure:.2f}" for figure in rows[name]])
    means = [statistics.geometric_mean(column) for column in zip(*rows.values(), strict=True)]
    bench.print_row("geometric mean", [f"{mean:.2f}" for mean in means])
    if options.json:
        results = {"unit_s": unit, "columns": COLUMNS, "workloads": rows, "means": means}
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
