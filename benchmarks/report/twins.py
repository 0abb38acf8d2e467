"""Four workloads again, in PyTorch, on the weights and inputs that `probes.save_for_twins` left in a folder."""

from __future__ import annotations

import functools
import json
import math
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import bench
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from report.stopwatch import milliseconds

Weights = Mapping[str, Tensor]


def linear(w: Weights, name: str, x: Tensor) -> Tensor:
    weight, bias = w[f"{name}.weight"], w.get(f"{name}.bias")
    return F.linear(x, weight.T, bias)


def mlp_infer(w: Weights, x: Tensor) -> Tensor:
    x = F.layer_norm(x, x.shape[-1:], w["0.weight"], w["0.bias"])
    for layer in range(5):
        x = linear(w, f"1.hidden.{layer}", x).relu()
    return linear(w, "1.head", x).softmax(-1)


def lstm_loop(w: Weights, series: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    h = c = series.new_zeros(len(series), len(w["head.weight"]))
    outputs = []
    for x in series.unbind(1):
        i, f, g, o = (linear(w, "cell.input_gates", x) + linear(w, "cell.hidden_gates", h)).chunk(4, -1)
        c = (f + 1.0).sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        outputs.append(h)
    return linear(w, "head", torch.stack(outputs, 1)).squeeze(-1), (h, c)


def norm_gelu_residual(w: Weights, x: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    y = centred / ((centred**2).mean(-1, keepdim=True) + 1e-5).sqrt() * w["weight"] + w["bias"]
    return x + 0.5 * y * (1.0 + (math.sqrt(2.0 / math.pi) * (y + 0.044715 * y * y * y)).tanh())


def resnet18(w: Weights, x: Tensor) -> Tensor:
    def conv_norm(x: Tensor, conv: str, norm: str, stride: int = 1) -> Tensor:
        filters = w[f"{conv}.weight"]
        x = F.conv2d(x, filters, stride=stride, padding=filters.shape[-1] // 2)
        return F.batch_norm(x, *[w[f"{norm}.{part}"] for part in ("_mean", "_variance", "weight", "bias")])

    x = F.max_pool2d(conv_norm(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in [f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)]:
        stride = 2 if f"{block}.downsample.0.weight" in w else 1
        y = conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        shortcut = x if stride == 1 else conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (conv_norm(y, f"{block}.conv2", f"{block}.bn2") + shortcut).relu()
    return linear(w, "fc", x.mean((2, 3)))


TWINS = {twin.__name__: twin for twin in (mlp_infer, lstm_loop, norm_gelu_residual, resnet18)}


def measure(path: Path) -> dict[str, float]:
    arrays = dict(np.load(path))
    inputs = [(torch.tensor(x),) for x in arrays.pop("inputs")]
    expected = {key: arrays.pop(key) for key in list(arrays) if key.startswith("output")}
    weights = {key: torch.nn.Parameter(torch.tensor(x), requires_grad=False) for key, x in arrays.items()}
    twin = TWINS[path.stem]
    results = {}
    for contender, function in {"eager": twin, "compiled": torch.compile(twin)}.items():
        step = functools.partial(function, weights)
        start = time.perf_counter()
        outputs = step(*inputs[0])
        results[f"{contender} first"] = time.perf_counter() - start
        if problem := bench.difference(expected, dict(bench.flatten(outputs, "output")), grad_tolerance=0):
            raise ValueError(f"{path.stem}, {contender}, is no twin: {problem}")
        results[contender] = milliseconds(step, inputs)
    return results


@torch.no_grad()
def main(folder: Path) -> None:
    torch.set_num_threads(1)
    torch.compile(lambda x: x + 1)(torch.ones(8))  # so that no workload is charged with starting the compiler
    results: dict[str, Any] = {path.stem: measure(path) for path in sorted(folder.glob("*.npz"))}
    (folder / "results.json").write_text(json.dumps({"version": torch.__version__, **results}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
