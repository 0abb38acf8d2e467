"""The transcendental functions are within a few units in the last place, over the whole range of each type."""

import math

import numpy as np
import pytest

from sot_kernels import Program, Target, compile_program, dim, ops, param

HOST = Target.host()
TARGETS = [HOST, Target(HOST.triple, "x86-64-v2", "")] if HOST.is_x86 else [HOST]
FUNCTIONS = {name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")}
FUNCTIONS["atan"] = np.arctan
FUNCTIONS["erf"] = lambda x: np.vectorize(math.erf)(x.astype("float64"))


def samples(dtype):
    limits = np.finfo(dtype)
    magnitudes = np.exp2(np.linspace(limits.minexp - limits.nmant, limits.maxexp - 1e-3, 4001))
    edges = [0.0, math.inf, math.nan, 1.0, limits.max, limits.tiny]
    half = np.concatenate([magnitudes, np.linspace(0, 12, 6001), np.linspace(80, 110, 501), np.linspace(700, 750, 501)])
    return np.concatenate([half, -half, edges, np.negative(edges)]).astype(dtype)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: f"{8 * target.vector_bytes}-bit")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_in_units_in_the_last_place(name, dtype, target):
    x, values = param(dtype, [dim("n")]), samples(dtype)
    (got,) = compile_program(Program([x], [ops.apply(name, x)]), target)(values)
    with np.errstate(all="ignore"):
        want = FUNCTIONS[name](values.astype(np.longdouble)).astype(dtype)
        errors = np.abs(got - want) / np.spacing(np.abs(want))
    is_ordinary = np.isfinite(want) & (want != 0)
    assert errors[is_ordinary].max() <= 6, values[is_ordinary][errors[is_ordinary].argmax()]
    np.testing.assert_array_equal(got[~is_ordinary], want[~is_ordinary])
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))
    if name in ("tanh", "erf"):
        assert (np.abs(got[np.abs(values) > 20]) == 1).all()


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: f"{8 * target.vector_bytes}-bit")
def test_powers_of_float32_are_the_c_librarys(target):
    awkward = [0.0, 1.0, 0.5, 2.0, 3.0, 2.0**23 + 1, 2.0**24, 1 + 2.0**-23, 1e9, 1e-45, 3e38, math.inf, math.nan]
    half = np.array([*awkward, *np.exp(np.random.default_rng(0).uniform(-8, 5, 100))], "float32")
    x, y = np.meshgrid(*[np.concatenate([half, -half])] * 2)
    params = [param("float32", x.shape) for _ in "xy"]
    (got,) = compile_program(Program(params, [ops.apply("pow", *params)]), target)(x, y)
    with np.errstate(all="ignore"):
        want = np.power(x.astype("float64"), y.astype("float64")).astype("float32")
    np.testing.assert_allclose(got, want, rtol=2**-23, atol=2.0**-149)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))
