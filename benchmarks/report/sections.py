"""One function for each generated part of the page, from a laboratory to Markdown."""

from __future__ import annotations

import math
import os
import platform
import re
import statistics
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path

from report import cases, chart, peaks, probes
from report.laboratory import Laboratory, Setup
from report.page import FAILED, at_least, at_most, figure, table, times
from report.predictor import predictor_timings

_CHART = "performance.svg"
_WITH_TRANSLATOR = Setup(("eager", "builtin", "sot"))
_STARTS = 3


def machine() -> str:
    from sot_kernels import Target

    target = Target.host()
    model, *_ = *re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()), platform.machine()
    return (
        f"{model} ({target.cpu}, {8 * target.vector_bytes}-bit vectors), {len(os.sched_getaffinity(0))} cores; Linux, "
        f"Python {platform.python_version()}, Paddle {version('paddlepaddle')}, llvmlite {version('llvmlite')}."
    )


def workloads(lab: Laboratory) -> str:
    targets = cases.TARGETS | cases.TRAINING_TARGETS
    names = list(targets)
    tuned, default = lab.timings(names, _WITH_TRANSLATOR), lab.timings(names, Setup(tuned=False))
    untuned, builtin, ours = [
        {name: ms["eager"] / ms[contender] for name, ms in timings.items()}
        for timings, contender in ((default, "sot"), (tuned, "builtin"), (tuned, "sot"))
    ]
    chart.draw(lab.pictures / _CHART, {"sot": ours, "Paddle's translator": builtin}, targets)

    def row(name: str) -> list[str | float]:
        steps = [default[name]["eager"], default[name]["sot"], tuned[name]["eager"], tuned[name]["sot"]]
        verdict = at_least(ours[name], targets[name])
        return [name, *steps[:2], times(untuned[name]), *steps[2:], times(ours[name]), verdict, times(builtin[name])]

    def group(title: str, members: list[str], target: float) -> str:
        # Over the workloads that it gets right, for the translator. A failure of sot's spoils its mean.
        means = [statistics.geometric_mean([column[name] for name in members]) for column in (untuned, ours)]
        theirs = statistics.geometric_mean([builtin[name] for name in members if builtin[name] > 0] or [math.nan])
        mean = [
            f"**geometric mean of {len(members)}**",
            "",
            "",
            times(means[0]),
            "",
            "",
            times(means[1]),
            at_least(means[1], target),
        ]
        headings = ["eager ms", "sot ms", "speed-up", "tuned eager ms", "tuned sot ms", "speed-up", "target"]
        return table([title, *headings, "Paddle's translator, tuned"], [*map(row, members), [*mean, times(theirs)]])

    return "\n\n".join(
        [
            f"![The speed-up of each workload over tuned eager]({_CHART})",
            group("Without gradients", list(cases.TARGETS), cases.MEAN_TARGET),
            group("Training", list(cases.TRAINING_TARGETS), cases.TRAINING_MEAN_TARGET),
        ]
    )


def full_size(lab: Laboratory) -> str:
    timings, exported = lab.timings(cases.FULL_SIZE), lab.run(predictor_timings, cases.FULL_SIZE, lab.new_folder())
    rows = [
        [
            name,
            ms["eager"],
            exported[name],
            ms["sot"],
            times(ms["eager"] / ms["sot"]),
            times(exported[name] / ms["sot"]),
        ]
        for name, ms in timings.items()
    ]
    return table(["", "eager ms", "Paddle Inference ms", "sot ms", "over eager", "over Paddle Inference"], rows)


def inference(lab: Laboratory) -> str:
    timings, exported = lab.timings(cases.EXPORTED), lab.run(predictor_timings, list(cases.EXPORTED), lab.new_folder())
    rows = []
    for name, target in cases.EXPORTED.items():
        ratio = exported[name] / timings[name]["sot"]
        rows.append([name, exported[name], timings[name]["sot"], times(ratio), at_least(ratio, target)])
    return table(["", "Paddle Inference ms", "sot ms", "speed-up", "target"], rows)


def torch(lab: Laboratory) -> str:
    if not lab.has_torch():
        raise SystemExit(f"{lab.torch_python} has no PyTorch: name an interpreter that does with --torch-python")
    timings, twins = lab.timings(cases.TWINS), lab.twins(cases.TWINS)
    rows = []
    for name, ms in timings.items():
        twin = twins[name]
        ratio = twin["compiled"] / ms["sot"]
        rows.append([name, twin["eager"], twin["compiled"], twin["compiled first"], ms["sot"], times(ratio)])
    headings = ["eager ms", "`torch.compile` ms", "its first call, s", "sot ms", "over `torch.compile`"]
    return table([f"PyTorch {twins['version']}", *headings], rows)


def libraries(lab: Laboratory) -> str:
    if "MODEL_LIBRARIES" not in os.environ:
        raise SystemExit("set MODEL_LIBRARIES to a folder that benchmarks/thirdparty.py has filled")
    found = {name: lab.from_cold(name) for name in (*cases.PUBLISHED, *cases.FURTHER)}
    speedups = {name: each["eager"] / each["sot"] for name, each in found.items()}

    def row(name: str) -> list[str | float]:
        each = found[name]
        counts = [str(each.get(key, "")) for key in ("translations", "graphs", "graph_breaks")]
        verdict = at_least(speedups[name], cases.PUBLISHED.get(name))
        starts = [each.get(key, FAILED) for key in ("cold", "warm")]
        return [name, *counts, each["eager"], each["sot"], times(speedups[name]), verdict, *starts]

    def mean(label: str, names: Iterable[str], target: float | None) -> list[str | float]:
        ratio = statistics.geometric_mean(speedups[name] for name in names)
        return [label, *[""] * 5, times(ratio), at_least(ratio, target), "", ""]

    headings = ["", "translations", "graphs", "breaks", "eager ms", "sot ms", "speed-up", "target"]
    headings += ["steady after, s", "with a full cache, s"]
    rows = [*map(row, cases.PUBLISHED), mean("**mean of the six**", cases.PUBLISHED, cases.PUBLISHED_MEAN_TARGET)]
    return table(headings, [*rows, *map(row, cases.FURTHER), mean("**mean of the ten**", cases.FURTHER, None)])


def limits(lab: Laboratory) -> str:
    rows = []
    for work, unit, peak in (
        (cases.OPERATIONS, " GFLOP/s", lab.run(peaks.gigaflops)),
        (cases.TRAFFIC, " GB/s", lab.run(peaks.gigabytes_a_second)),
    ):
        for name, ms in lab.timings(work).items():
            eager, ours = (work[name] / ms[contender] / 1e6 for contender in ("eager", "sot"))
            rows.append([name, *(figure(rate, unit) for rate in (eager, ours, peak)), figure(100 * ours / peak, "%")])
    return table(["", "eager", "sot", "peak", "sot's share of the peak"], rows)


def threads(lab: Laboratory) -> str:
    one, two = lab.timings(cases.THREADED), lab.timings(cases.THREADED, Setup(threads=2))
    rows = []
    for name in cases.THREADED:
        eager, ours = (one[name][contender] / two[name][contender] for contender in ("eager", "sot"))
        verdict = at_least(ours, cases.THREADS_TARGET)
        rows.append([name, one[name]["sot"], two[name]["sot"], times(ours), verdict, times(eager)])
    return table(["", "one thread, ms", "two threads, ms", "speed-up", "target", "eager's speed-up"], rows)


def overhead(lab: Laboratory) -> str:
    ms = lab.timings(["add_one"], _WITH_TRANSLATOR)["add_one"]
    labels = {"eager": "eager", "builtin": "Paddle's translator", "sot": "sot"}
    rows = [[label, 1e3 * ms[contender], times(ms["eager"] / ms[contender])] for contender, label in labels.items()]
    return table(["`x + 1` on eight elements", "µs", "speed-up"], rows)


def startup(lab: Laboratory) -> str:
    def start(contender: str, cache: Path) -> float:
        return lab.run(probes.seconds_to_steady_state, cases.STARTED, contender, cache=cache)

    caches = [lab.new_folder() for _ in range(_STARTS)]
    starts = [(start("builtin", cache), start("sot", cache), start("sot", cache)) for cache in caches]
    builtin, empty, full = map(statistics.median, zip(*starts))
    rows = [
        ["Paddle's translator", builtin, "", ""],
        ["sot, empty cache", empty, times(empty / builtin), at_most(empty / builtin, cases.EMPTY_CACHE_TARGET)],
        ["sot, full cache", full, times(full / builtin), at_most(full / builtin, cases.FULL_CACHE_TARGET)],
    ]
    return table([cases.STARTED, "s", "of the translator's", "target"], rows)


def scaling(lab: Laboratory) -> str:
    costs = {
        depth: lab.run(probes.translation_cost, depth, tuned=False, cache=lab.new_folder()) for depth in cases.DEPTHS
    }
    rows = [[f"{depth:,}", cost["trace"], cost["compile"], cost["memory"]] for depth, cost in costs.items()]
    return table(["Layers", "tracing, s", "compiling, s", "added peak, MiB"], rows)


def memory(lab: Laboratory) -> str:
    rows = []
    for name in cases.WEIGHED:
        eager, ours = (
            lab.run(probes.steady_memory, name, contender, tuned=False, cache=lab.new_folder())
            for contender in ("eager", "sot")
        )
        ratio = (ours["peak"] - ours["fixed"]) / eager["peak"]
        verdict = at_most(ratio, cases.MEMORY_TARGET)
        rows.append([name, eager["alone"], eager["peak"], ours["peak"], ours["fixed"], times(ratio), verdict])
    return table(["MiB", "Paddle alone", "eager", "sot", "of which fixed", "the rest, of eager's", "target"], rows)


_ALWAYS = (workloads, full_size, inference, limits, threads, overhead, startup, scaling, memory)
SECTIONS: dict[str, Callable[[Laboratory], str]] = {each.__name__: each for each in (*_ALWAYS, libraries, torch)}
ON_REQUEST = ("libraries", "torch")
