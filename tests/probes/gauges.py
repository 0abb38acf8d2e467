"""What the probes measure with."""

from __future__ import annotations

import multiprocessing
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle

import sot


def mebibytes(field: str = "VmRSS") -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def assert_close(got: Any, want: Any, tolerance: float = 1e-3) -> None:
    for ours, eager in zip(paddle.utils.flatten(got), paddle.utils.flatten(want), strict=True):
        a, b = ours.numpy(), eager.numpy()
        assert a.shape == b.shape, f"shape {a.shape}, not {b.shape}"
        assert np.abs(a - b).max() <= tolerance * np.abs(b).max(), f"off by {np.abs(a - b).max():.2g}"


def assert_peak_is_eagers(function: Callable[..., Any], *arguments: Any) -> None:
    """At most 1.3 times what eager code adds, and 24 MiB."""

    def measure(run: Callable[..., Any], pipe: Any) -> None:
        warm = sot.symbolic_translate(lambda x: (x + 1).tanh() @ x)  # loads LLVM, a fixed cost
        with tempfile.TemporaryDirectory() as empty, sot.override(cache_dir=empty):  # a hit would not load it
            for _ in range(3):
                warm(paddle.ones([64, 64]))
        before = mebibytes()
        for _ in range(4):
            run(*arguments)
        pipe.send(mebibytes("VmHWM") - before)

    context, peaks = multiprocessing.get_context("fork"), []
    for run in (function, sot.symbolic_translate(function)):
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=measure, args=(run, sender))
        process.start()
        sender.close()
        peaks.append(receiver.recv())
        process.join()
    assert peaks[1] <= 1.3 * peaks[0] + 24, f"adds {peaks[1]:.0f} MiB, and eager code {peaks[0]:.0f}"


def assert_exports(model: paddle.nn.Layer, example: list[int], other: list[int]) -> None:
    """Exported at one shape, it is right at another. The axes on which they differ may vary."""
    model.eval()
    axes = [axis for axis, size in enumerate(example) if size != other[axis]]
    sot.export(model, [paddle.randn(example)], "model", dynamic_axes={0: axes} if axes else None)
    x = paddle.randn(other)
    assert_close(paddle.jit.load("model")(x), model(x))
