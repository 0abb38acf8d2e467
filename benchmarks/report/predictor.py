"""Paddle Inference with oneDNN. It copies the weights, so it could not pass the last check of bench.py."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path

import bench

from report.page import FAILED
from report.probes import load_workloads
from report.stopwatch import milliseconds


def predictor_timings(names: Sequence[str], folder: Path) -> dict[str, float]:
    load_workloads()
    warnings.simplefilter("ignore")
    timings = {}
    for name in names:
        try:
            timings[name] = _time(name, folder / name)
        except Exception as error:
            print(f"{name}: Paddle Inference: {type(error).__name__}: {str(error)[:200]}", flush=True)
            timings[name] = FAILED
    return timings


def _time(name: str, path: Path) -> float:
    """Only `Predictor.run` is timed, on tensors that are already in a flat list."""
    import paddle

    layers: list[paddle.nn.Layer] = []  # those that the workload asks to have compiled
    workload = bench.WORKLOADS[name][1](lambda layer: layers.append(layer) or layer)
    expected = paddle.utils.flatten(workload.step(*workload.inputs[0]))
    feeds: dict[str, Sequence[paddle.Tensor]] = {}  # by the exported input's name

    def spec(*tensors: paddle.Tensor) -> paddle.static.InputSpec:
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(x.shape for x in tensors))]
        feeds[feed := f"input{len(feeds)}"] = tensors
        return paddle.static.InputSpec(shape, tensors[0].dtype, feed)

    specs = paddle.utils.map_structure(spec, *workload.inputs)
    paddle.jit.save(paddle.jit.to_static(layers[0], list(specs), full_graph=True), str(path))

    config = paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
    config.disable_glog_info()
    config.enable_onednn()
    config.set_cpu_math_library_num_threads(1)
    predictor = paddle.inference.create_predictor(config)
    run, inputs = predictor.run, [(list(tensors),) for tensors in zip(*map(feeds.get, predictor.get_input_names()))]
    observed = [dict(bench.flatten(outputs, "output")) for outputs in (expected, run(*inputs[0]))]
    if problem := bench.difference(*observed, grad_tolerance=0):
        raise ValueError(problem)
    return milliseconds(run, inputs)
