"""One function for each generated part of the page, from a laboratory to Markdown."""

from __future__ import annotations

import os
import platform
import re
import statistics
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from report import chart
from report.laboratory import Laboratory, Results
from report.page import FAILED, figure, table, times

_CHART = "performance.svg"
_ENGINES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
_LLAMA_CPP_FORMATS = {"float32": "f32", "bfloat16": "bf16", "int8": "q8_0", "int4": "q4_0"}


def machine() -> str:
    from sot_kernels import Target

    target = Target.host()
    model, *_ = *re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()), platform.machine()
    return (
        f"{model} ({target.cpu}, {8 * target.vector_bytes}-bit vectors), {len(os.sched_getaffinity(0))} cores; Linux, "
        f"Python {platform.python_version()}, Paddle {version('paddlepaddle')}, llvmlite {version('llvmlite')}."
    )


def inference(lab: Laboratory) -> str:
    results = lab.measure("deployed", ["infer_"], [*_ENGINES, "sot"])
    labels = {"sot": "sot", **_ENGINES}
    chart.draw(lab.pictures / _CHART, {label: _speedups(results, contender) for contender, label in labels.items()})
    engines = " and ".join(f"{label} {version(package)}" for package, label in _ENGINES.items())
    picture = f"![The speed-ups over eager Paddle of sot, {engines}]({_CHART})"
    return f"{picture}\n\n{_comparison(results, _ENGINES)}\n\nThe engines are {engines}."


def generation(lab: Laboratory) -> str:
    return _comparison(lab.measure("deployed", ["generate_"], ["sot"]), {})


def decoder(lab: Laboratory) -> str:
    return _comparison(_beside_llama_cpp(lab, ""), {"llama.cpp": "llama.cpp"})


def training(lab: Laboratory) -> str:
    return _comparison(lab.measure("deployed", ["train_"], ["sot"]), {})


def small(lab: Laboratory) -> str:
    return _comparison(lab.measure("suite", [], ["builtin", "sot"]), {"builtin": "Paddle's translator"})


def threads(lab: Laboratory) -> str:
    return _comparison(lab.measure("deployed", ["infer_"], [*_ENGINES, "sot"], threads=2), _ENGINES)


def frozen(lab: Laboratory) -> str:
    rivals = {"float32": [*_ENGINES], "int8": ["onnxruntime"]}
    runs = {x: lab.measure("deployed", ["infer_"], [*rivals.get(x, ()), "sot"], freeze=x) for x in _LLAMA_CPP_FORMATS}
    rows: list[list[str | float]] = []
    for name, exact in runs["float32"].items():
        engine, int8 = min(_ms(exact, who) for who in _ENGINES), runs["int8"][name]
        ratios = engine / _ms(exact, "sot"), _ms(int8, "onnxruntime") / _ms(int8, "sot")
        rows.append([name, *(_ms(run[name], "sot") for run in runs.values()), *map(times, ratios)])
    over = ["float32 over the faster engine", "int8 over ONNX Runtime's int8"]
    return table(["", *(f"{precision} ms" for precision in runs), *over], rows)


def precisions(lab: Laboratory) -> str:
    quality, rows = lab.run("quality", "quality.py", [])["precisions"], []
    for precision, form in _LLAMA_CPP_FORMATS.items():
        found, results = quality[precision], _beside_llama_cpp(lab, precision)
        over = _speedups(results, "sot", over="llama.cpp")
        speeds = [f"{figure(_ms(row, 'sot'))} ({times(over[name])})" for name, row in results.items()]
        answers = f"{found['perplexity_ratio'] - 1:+.1%}", f"{found['least_cosine']:.4f}"
        rows.append([f"{precision} (`{form}`)", *speeds, f"{found['stored_share']:.2f}", *answers])
    return table(["", *(f"{name} ms" for name in results), "Size", "Perplexity", "Least cosine"], rows)


def startup(lab: Laboratory) -> str:
    run = lab.run("waiting", "waiting.py", [])
    named = {**run["workloads"], "**geometric mean**": run["means"]}
    rows = [[name, *(run["unit_s"] * debt for debt in figures[::2])] for name, figures in named.items()]
    headings = ["", "Empty cache, s", "Full cache, s", "Longest stall with `background_compile`, s"]
    return f"{table(headings, rows)}\n\n`import paddle` takes {figure(run['unit_s'])} s."


def memory(lab: Laboratory) -> str:
    results = lab.measure("deployed", ["infer_"], [*_ENGINES, "sot"]) | lab.measure("deployed", ["train_"], ["sot"])
    rows = [[name, *(row[who].get("peak_mib", FAILED) for who in ("eager", "sot"))] for name, row in results.items()]
    return table(["", "eager, MiB", "sot, MiB"], rows)


def _beside_llama_cpp(lab: Laboratory, precision: str) -> Results:
    results = lab.measure("deployed", ["llm_"], ["sot"], freeze=precision)
    theirs = lab.time_llama_cpp(_LLAMA_CPP_FORMATS[precision or "float32"])
    return {name: row | {"llama.cpp": {"ms": theirs[name]}} for name, row in results.items()}


def _ms(row: Mapping[str, Any], contender: str) -> float:
    return row[contender].get("ms", FAILED)


def _speedups(results: Results, contender: str, over: str = "eager") -> dict[str, float]:
    return {name: _ms(row, over) / _ms(row, contender) for name, row in results.items()}


def _comparison(results: Results, rivals: Mapping[str, str]) -> str:
    """Each contender's time, and sot's speed-up over each of the others."""
    others = {"eager": "eager", **rivals}
    speedups = [_speedups(results, "sot", over=other) for other in others]
    rows: list[list[str | float]] = [
        [name, *(_ms(row, who) for who in (*others, "sot")), *(times(column[name]) for column in speedups)]
        for name, row in results.items()
    ]
    # A rival's failure is left out of the mean. One of sot's spoils it.
    means = [
        statistics.geometric_mean([column[name] for name, row in results.items() if "ms" in row[other]] or [FAILED])
        for other, column in zip(others, speedups)
    ]
    rows.append(["**geometric mean**", *[""] * (len(others) + 1), *map(times, means)])
    labels = others.values()
    return table(["", *(f"{label} ms" for label in labels), "sot ms", *(f"over {label}" for label in labels)], rows)


SECTIONS: dict[str, Callable[[Laboratory], str]] = {
    section.__name__: section
    for section in (inference, threads, decoder, generation, frozen, precisions, training, small, startup, memory)
}
