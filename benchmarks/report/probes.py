"""Measurements of workloads. Each needs a process that has not imported Paddle."""

from __future__ import annotations

import compileall
import gc
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import bench

from report.cases import LIBRARIES, SUITES

_MIB = 1024  # of the KiB that Linux reports


def write_bytecode() -> None:
    """Of all that the contenders import. Python is told not to, and would compile it again in every process."""
    load_workloads()
    for contender in bench.CONTENDERS:
        _add_one(contender)
    for module in list(sys.modules.values()):
        if isinstance(source := getattr(module, "__file__", None), str):
            compileall.compile_file(source, quiet=2)


def load_workloads(threads: int = 1) -> None:
    for folder in (*SUITES, LIBRARIES):  # a published model imports its library only when it is built
        bench.load_suite(folder, threads)


def take_turns(names: Sequence[str], contenders: Sequence[str], threads: int) -> dict[str, Any]:
    load_workloads(threads)
    results = {}
    for name in names:
        results[name] = bench.measure(name, contenders, threads, "wall")
        bench.print_result(name, results[name])
    return results


def seconds_to_steady_state(name: str, contender: str) -> float:
    load_workloads()
    return bench.Trial(name, contender, 1).run_cycles(bench.WARM_UP_CYCLES)


def steady_memory(name: str, contender: str) -> dict[str, float]:
    """Resident MiB: with Paddle alone, what the contender adds before it meets the workload, and the later peak."""
    load_workloads()
    _add_one("eager")
    alone = _resident("VmRSS")
    _add_one(contender)
    fixed = _resident("VmRSS") - alone
    trial = bench.Trial(name, contender, 1)
    trial.saved.clear()
    trial.run_cycles(bench.WARM_UP_CYCLES)
    _forget_peak()
    trial.run_cycles(2)
    return {"alone": alone, "fixed": fixed, "peak": _resident("VmHWM")}


def translation_cost(depth: int) -> dict[str, float]:
    """Of a stack of linear layers: seconds for the call that traces and for the one that compiles, and peak MiB."""
    load_workloads()
    import paddle

    import sot

    model = paddle.nn.Sequential(
        *(layer for _ in range(depth) for layer in (paddle.nn.Linear(32, 32), paddle.nn.Tanh()))
    )
    model.eval()
    x, step = paddle.randn([4, 32]), paddle.no_grad()(sot.symbolic_translate(model))
    _add_one("sot")
    _forget_peak()
    before, cost = _resident("VmRSS"), {}
    for phase in ("trace", "compile"):
        start = time.perf_counter()
        step(x)
        cost[phase] = time.perf_counter() - start
    if (stats := sot.stats()).fallbacks or stats.internal_errors:
        raise RuntimeError(f"{depth} layers were not translated: {stats}")
    return {**cost, "memory": _resident("VmHWM") - before}


def save_for_twins(names: Sequence[str], folder: Path) -> None:
    """Each workload's weights, its inputs, and what it returns for the first."""
    load_workloads()
    import numpy as np

    for name in names:
        trial = bench.Trial(name, "eager", 1)
        inputs = [x.numpy() for (x,) in trial.workload.inputs]
        expected = dict(bench.flatten(trial.workload.step(*trial.workload.inputs[0]), "output"))
        np.savez(folder / f"{name}.npz", inputs=np.stack(inputs), **trial.saved, **expected)


def _add_one(contender: str) -> None:
    """Pay the costs that do not depend on the workload: for sot, its imports, LLVM and a first kernel."""
    bench.Trial("add_one", contender, 1).run_cycles(bench.WARM_UP_CYCLES)


def _resident(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / _MIB


def _forget_peak() -> None:
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
