"""The sorting kernel gives the order that `ir/orders.py` defines, and that is an order."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sot_kernels import Program, compile_program, dim, evaluate, ops, param


@functools.cache
def compiled(target, dtype):
    x, k = param(dtype, (2, dim("n"))), dim("k")
    orders = ops.argsort(x, 1, method="stable sort"), ops.argsort(x, 1, True, k, "select and sort")
    return compile_program(Program([x], orders), target)


@pytest.mark.parametrize("dtype", ["int16", "float64"])
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(length=st.integers(1, 300), share=st.sampled_from([0, 0.01, 0.5, 1]), distinct=st.sampled_from([1, 3, 999]))
def test_orders(fenced, target, dtype, length, share, distinct):
    x = (np.random.default_rng(length).integers(0, distinct, (2, length)) - 1).astype(dtype)
    x[1].sort()
    k, executable = max(1, int(share * length)), compiled(target, dtype)
    stable, greatest = executable(fenced(x, at_end=True), k=k)
    np.testing.assert_array_equal(stable, np.argsort(x, kind="stable"))
    np.testing.assert_array_equal(np.take_along_axis(x, greatest, 1), np.sort(x)[:, ::-1][:, :k])
    np.testing.assert_array_equal(greatest, evaluate(executable.program, x, k=k)[1])
