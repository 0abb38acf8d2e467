import json

import numpy as np
import paddle
import pytest
from paddle import nn

import sot


def mixed(x, w):
    y = (x @ w).tanh()
    z = paddle.linalg.det(y)
    return y.sum(0) + z


def row_with(report, op):
    [row] = [row for row in report.times if op in row.ops]
    return row


def test_kernels_and_replayed_ops_have_their_lines_and_their_work():
    report = sot.explain(mixed)(paddle.randn([64, 96]), paddle.randn([96, 64]))
    first = mixed.__code__.co_firstlineno
    product, determinant = row_with(report, "matmul"), row_with(report, "det")
    assert (product.ops[:2], product.filename, product.lineno) == (("matmul", "tanh"), __file__, first + 1)
    assert (product.flops, product.nbytes) == (2 * 64 * 96 * 64, 4 * (2 * 64 * 96 + 64 * 64))
    assert (determinant.kernel, determinant.lineno, determinant.nbytes) == ("replayed", first + 2, 4 * (64 * 64 + 1))
    assert all(part in str(report) for part in ("GFLOP/s", "GB/s", f"test_profile.py:{first + 1}"))
    assert "GFLOP/s" in report.html()
    assert len(json.loads(json.dumps(report.as_dict()))["times"]) == len(report.times)


def test_layers_that_share_a_line_share_a_row_and_sizes_may_vary():
    model = nn.Sequential(*(nn.Linear(48, 48) for _ in range(3)))
    with paddle.no_grad():
        report = sot.explain(model, dynamic=True)(paddle.randn([40, 48]))
    products = [row for row in report.times if row.flops]
    assert [(row.runs, row.flops) for row in products] == [(3, 3 * 2 * 40 * 48 * 48)]


@pytest.mark.needs_paddle_3_3("compiles gradients")
def test_the_backward_pass_is_timed_too():
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.GELU())))
    report = sot.explain(model)(paddle.randn([128, 64]))
    assert any(row.kernel.startswith("backward: ") and row.flops for row in report.times)


def test_timing_leaves_no_trace():
    model, calls = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1D(8), nn.Dropout()), []
    model[0].weight.register_hook(calls.append)

    def step(x, total):
        calls.append("step")
        total.add_(paddle.ones([1]))
        return model(x)

    total = paddle.zeros([1])
    report = sot.explain(step)(paddle.randn([4, 8]), total)
    before = {name: x.numpy() for name, x in model.state_dict().items()}
    paddle.seed(1)
    assert report.times
    drawn = paddle.rand([3]).tolist()
    paddle.seed(1)
    assert (drawn, total.item(), calls, model[0].weight.grad) == (paddle.rand([3]).tolist(), 1, ["step"], None)
    assert all(np.array_equal(before[name], x.numpy()) for name, x in model.state_dict().items())


def test_regions_are_events_in_paddles_profiler_which_changes_no_translation(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), paddle.randn([4, 8])
    fast = paddle.no_grad()(sot.symbolic_translate(model))
    fast(x)
    before = sot.stats()
    with paddle.profiler.Profiler(targets=[paddle.profiler.ProfilerTarget.CPU], on_trace_ready=lambda _: 0) as profiler:
        for _ in range(3):
            fast(x)
    profiler.export(str(tmp_path / "trace.json"))
    names = [event.get("name", "") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert sum(name.startswith("sot region") for name in names) == 3
    assert (sot.stats().translations, sot.stats().graph_breaks) == (before.translations, before.graph_breaks)
