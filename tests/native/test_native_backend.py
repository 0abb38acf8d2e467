"""Whole graphs: sizes that vary, live weights, gradients, threads, forks, and the call of a region."""

import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.base.framework import EagerParamBase

import sot
from sot_executor.backends.native import compile_native
from sot_executor.backends.native.binding import bind_program
from sot_executor.capture.recording.operands import PROBE
from sot_executor.paddle_abi.tensors import native_runs, reset_native_runs
from sot_kernels import Program, dim, ops, param


def normal(*shape):
    return paddle.to_tensor(np.random.default_rng(shape).standard_normal(shape).astype("float32"))


def attention(x, start, scale):
    batch, length, width = x.shape
    heads = x.reshape([batch, length, 2, width // 2]).transpose([0, 2, 1, 3])
    scores = heads @ heads.transpose([0, 1, 3, 2]) * scale + paddle.triu(paddle.full([length, length], -1e4), 1)
    mixed = (F.softmax(scores) @ heads).transpose([0, 2, 1, 3]).reshape([batch, length, width])
    return paddle.concat([mixed[:, start:], x[:, -1:] / length], axis=1) + start


def test_new_sizes_and_numbers_compile_nothing(compiled):
    subject = compiled(attention)
    for step in range(12):
        if step == 3:
            graphs = subject.graphs
        ran = subject.check(lambda n=step: [normal(2 + n % 3, 9 + 11 * n, 8), 2 + n, 0.1 * n + 0.1], atol=1e-5)
        assert ran == 1
    assert (subject.graphs, subject.replayed) == (graphs, [])


def test_slices_of_a_varying_size_are_clamped(compiled):
    subject = compiled(lambda x: (x[:5] * 2, x[-4:] * 2, x[1:] * 2))
    for length in (9, 8, 7, 4, 3, 2, 10):
        assert subject.check(lambda n=length: [normal(n)]) == 1


def test_numbers_too_large_for_a_kernel_are_replayed(compiled):
    subject = compiled(lambda x, n: x * (n * n * n))
    runs = [subject.check(lambda n=n: [normal(3), n]) for n in (2, 3, 4, 2_000_000)]
    assert runs == [1, 1, 1, 0]


def test_weights_are_read_live_and_outputs_are_fresh(compiled):
    model = nn.Sequential(nn.Linear(8, 80), nn.ReLU(), nn.Linear(80, 3))
    fast, x = compiled(model).fast, normal(40, 8)
    results, expected = [], []
    reset_native_runs()
    for _ in range(4):
        model[0].weight.set_value(model[0].weight * 2)
        with paddle.no_grad():
            results.append(fast(x))
            expected.append(model(x))
    assert native_runs() == 3
    np.testing.assert_allclose(paddle.stack(results).numpy(), paddle.stack(expected).numpy(), rtol=1e-4, atol=1e-5)


def test_common_layers_are_one_region(compiled):
    names = (
        "ReLU ReLU6 LeakyReLU ELU GELU Silu Swish Sigmoid Tanh Softplus Softsign Mish Hardtanh Hardswish Hardsigmoid"
    )
    layers = [getattr(nn, name)() for name in f"{names} LogSoftmax Softmax Dropout Flatten".split()]
    model = nn.Sequential(nn.Linear(8, 6), *layers, nn.LayerNorm(6), nn.BatchNorm1D(6))
    model.eval()
    subject = compiled(model)
    with paddle.no_grad():
        assert subject.check(lambda: [normal(3, 8)], atol=1e-4) == 1
    assert subject.replayed == []


def test_no_grad_inside_a_graph_neither_splits_a_region_nor_leaks(compiled):
    def function(weight, x):
        doubled = x * 2
        with paddle.no_grad():
            weight.subtract_(doubled)
            norm = weight.abs().sum()
        return (weight * (norm + 1)).sum()

    def arguments():
        weight = normal(5)
        weight.stop_gradient = False
        return weight, normal(1, 5)[0]

    subject = compiled(function)
    assert subject.check(arguments) == 1
    assert paddle.is_grad_enabled()
    ours, theirs = arguments(), arguments()
    subject.fast(*ours).backward()
    function(*theirs).backward()
    np.testing.assert_allclose(ours[0].grad.numpy(), theirs[0].grad.numpy(), rtol=1e-6)


def test_paddles_search_for_nan_turns_regions_off(compiled):
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    try:
        assert compiled(lambda x: x * 2 + 1).check(lambda: [normal(3)]) == 0
    finally:
        paddle.set_flags({"FLAGS_check_nan_inf": False})


def test_tensors_without_elements_are_replayed(compiled):
    subject = compiled(lambda x: (x[2:2] + 1, paddle.concat([x[:0], x]) * 2))
    assert subject.check(lambda: [normal(4, 3)]) == 1


def test_threads_and_forked_children_get_the_same_bits():
    captured = []

    def backend(graph, inputs):
        captured.append(compile_native(graph, inputs))
        return captured[-1]

    fast = sot.symbolic_translate(lambda x: F.softmax(x @ x.T) @ x, backend=backend)
    batches = [normal(200, 64) + shift for shift in range(8)]
    fast(batches[0])
    expected = [fast(batch).numpy() for batch in batches]

    def agrees(position):
        return all(np.array_equal(captured[0](batches[position])[0].numpy(), expected[position]) for _ in range(30))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(agrees, range(8)))

    def child():
        assert agrees(0)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.fixture
def region():
    """`region(n, factor, total, ids)` adds `factor` to `total`, and returns its elements at `ids`."""
    factor, total, ids = param("float64", []), param("int64", [dim("n")]), param("int64", [2])
    new = total + ops.cast(factor, "int64")
    program = Program([factor, total, ids], [ops.take(new, ids)], {total: new}, [ops.in_range(ids, 0, dim("n"))])
    return bind_program(program, 1)


def test_a_region_runs_and_is_counted(region):
    total, before = paddle.arange(8)[3:], native_runs()
    (picked,) = region(5, 10.0, total, paddle.to_tensor([4, 0]))
    assert (picked.tolist(), total.tolist(), native_runs() - before) == ([17, 13], [13, 14, 15, 16, 17], 1)


def test_a_region_that_declines_changes_nothing(region):
    total, ids = paddle.arange(4), paddle.to_tensor([0, 1])
    assert region(4, 1.0, total, paddle.to_tensor([0, 4])) is None
    assert region(4, 1.0, total, total[:2]) is None
    assert region(2, 1.0, total[::2], ids) is None
    assert region(0, 1.0, total, ids) is None
    assert region(2**70, 1.0, total, ids) is None
    assert total.tolist() == [0, 1, 2, 3]


def test_machine_code_checks_each_tensor_and_its_outputs_outlive_it():
    x = param("float32", [100, 100])
    call = bind_program(Program([x], [x + 1]), 0)
    for wrong in ([], [normal(100, 99)], [normal(10_000)], [normal(100, 100).astype("int32")], [None]):
        assert call(*wrong) is None
    (result,) = call(paddle.ones([100, 100]))
    del call
    gc.collect()
    assert result.sum().item() == 20_000


def strided(x):
    return x.as_strided([2, 3], [3, 1], 0), x[1:3, 1:4], x[:, :3][2:].contiguous(), x.flatten()[7:13].reshape([2, 3])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"])
def test_tensors_are_described_as_paddle_describes_them(dtype):
    class Subclass(paddle.Tensor):
        pass

    x = param(dtype, [2, 3])
    call = bind_program(Program([x], [x]), 0)
    whole = (paddle.arange(20) % 3).reshape([4, 5]).astype(dtype)
    for view in (
        *strided(whole),
        whole[::-2, ::2],
        whole[:3, :2].T,
        whole.as_strided([2, 3], [0, 1]),
        Subclass(whole[:2, :3].contiguous()),
        EagerParamBase.from_tensor(whole[:2, :3].contiguous()),
    ):
        assert call(view)[0].tolist() == view.tolist()
    assert call(whole[:2, :3].astype("float16")) is None


def test_guards_get_paddles_own_answers():
    def described(x):
        try:
            dtype, _, device = PROBE.describe(x)
        except Exception:
            return ()
        return dtype, device

    emptied, cleared = paddle.ones([2]), paddle.ones([2])
    emptied._clear_data()
    cleared._clear()
    tensors = [
        *(paddle.ones([2, 3]).astype(dtype) for dtype in ("bool", "int16", "float16", "float64", "complex64")),
        *(paddle.ones(shape) for shape in ([], [0, 3], [1] * 9)),
        *strided(paddle.ones([4, 5])),
        paddle.ones([1]).as_strided([5, 5], [0, 0]),
        paddle.eye(2).to_sparse_coo(2),
        paddle.Tensor(),
        emptied,
        cleared,
    ]
    pairs = {(PROBE._codes(x), described(x)) for x in tensors}
    assert ((), ()) in pairs
    assert len(pairs) == len({codes for codes, _ in pairs}) == len({kind for _, kind in pairs})


def test_a_driver_that_is_too_long_to_optimise(compiled, monkeypatch, own_cache):
    monkeypatch.setattr("sot_kernels.codegen.table._MOST_OPTIMISED_LINES", 0)
    sot.reset()
    subject = compiled(attention, dynamic=True)
    for length in (9, 700):  # the second is worth a team of threads
        assert subject.check(lambda n=length: [normal(2, n, 8), 2, 0.5], atol=1e-4) == 1
