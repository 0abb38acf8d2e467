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
from report.page import FAILED, table, times

_CHART = "performance.svg"
_ENGINES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
_FEW_MODELS = ("infer_resnet50", "infer_sentence_embedding")  # for the sections that need each one twice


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
    return _comparison(lab.measure("deployed", ["llm_", "generate_"], ["sot"]), {})


def training(lab: Laboratory) -> str:
    return _comparison(lab.measure("deployed", ["train_"], ["sot"]), {})


def small(lab: Laboratory) -> str:
    return _comparison(lab.measure("suite", [], ["builtin", "sot"]), {"builtin": "Paddle's translator"})


def threads(lab: Laboratory) -> str:
    one, two = (lab.measure("deployed", _FEW_MODELS, ["sot"], threads=count) for count in (1, 2))
    rows = [[name, *(times(_ms(one[name], who) / _ms(two[name], who)) for who in ("eager", "sot"))] for name in one]
    return table(["Speed-up from a second thread", "eager", "sot"], rows)


def startup(lab: Laboratory) -> str:
    rows = []
    for name in _FEW_MODELS:
        cache = lab.new_folder()
        cold, warm = (lab.measure("deployed", [name], ["sot"], cache=cache)[name] for _ in range(2))
        seconds = [each.get("ready_s", FAILED) for each in (cold["eager"], cold["sot"], warm["sot"])]
        rows.append([name, *seconds, *(cold[who].get("peak_mib", FAILED) for who in ("eager", "sot"))])
    return table(["", "eager, s", "sot, empty cache, s", "sot, full cache, s", "eager, MiB", "sot, MiB"], rows)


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
    section.__name__: section for section in (inference, generation, training, small, threads, startup)
}
