"""What depends only on data is computed once, shared between programs, and freed with them."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sot_kernels import Program, Target, compile_program, dim, evaluate, ops, param
from sot_kernels.arrays import lasting
from sot_kernels.constants import fold

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_normal((150, 130), "float32")
STEPS = {
    "exp": lambda x, w: (x, ops.apply("exp", w * 0.1)),
    "flip": lambda x, w: (x, ops.window(w, [ops.Span(149, 150, -1), ops.Span(0, 130)])),
    "centre": lambda x, w: (x, w - ops.mean(w, [0])),
    "read a row": lambda x, w: (x + ops.narrow(w, 0, 7, 1), w),
    "read as many rows as there are": lambda x, w: (x * ops.narrow(w, 0, 0, x.shape[0]), w),
    "multiply": lambda x, w: (ops.apply("tanh", (x @ ops.transpose(w, (1, 0))) * 0.01) @ w, w),
}


def program_of(steps):
    x = argument = param("float32", [dim("rows"), 130])
    w = ops.data(WEIGHTS)
    for step in steps:
        x, w = STEPS[step](x, w)
    return Program([argument], [x, w])


@settings(max_examples=6)
@given(st.lists(st.sampled_from(sorted(STEPS)), max_size=5))
def test_folding_changes_no_result(steps):
    program, x = program_of(steps), RANDOM.standard_normal((3, 130), "float32")
    for found, expected in zip(compile_program(program)(x), evaluate(program, x), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def test_results_are_shared_and_freed():
    (program, first), (_, second) = (fold(program_of(["exp", "multiply"]), Target.host()) for _ in range(2))
    assert {"data", "exp", "matmul"}.isdisjoint(value.op for value in program.body)
    assert all(a is b and a.ctypes.data % 64 == 0 for a, b in zip(first, second, strict=True))
    watched = weakref.ref(first[0])
    del first, second
    gc.collect()
    assert watched() is None


def test_rows_of_data_are_not_copied_and_a_large_outer_product_is_not_kept():
    column = ops.data(RANDOM.standard_normal((2000, 1), "float32"))
    outputs = [ops.narrow(ops.data(WEIGHTS), 0, 16, 32), column * ops.reshape(column, (1, 2000))]
    _, arrays = fold(Program([], outputs), Target.host())
    assert any(np.shares_memory(x, WEIGHTS) for x in arrays) and sum(x.nbytes for x in arrays) < 30_000


@pytest.mark.parametrize("length", [1, 10_000, 20_000_000])
def test_a_lasting_array_outlives_its_neighbours_and_its_own_name(length):
    before, array, after = (lasting([length], "int32") for _ in range(3))
    array[0] = array[-1] = 7
    view = array[:].reshape(1, -1)
    del before, array, after
    assert view[0, 0] == view[0, -1] == 7
