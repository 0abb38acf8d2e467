"""What a slice keeps from the results is not computed, and nothing else changes, even for data that is not finite."""

import dataclasses
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sot_kernels import CheckError, Program, compile_program, dim, evaluate, ops, param, verify, volume
from sot_kernels.autodiff import ancestors, gradients, narrow_passes
from sot_kernels.autodiff.magnitudes import are_finite
from sot_kernels.ir.sizes import quotient, resolve
from sot_kernels.transforms.narrowing import narrow_values

N = dim("n")
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
TROUBLE = (np.nan, np.inf, -np.inf, 3e38, 1e30, -1e19, 1e10, 0.0)


class RandomRows:
    """Products, views and reductions, most of which keep rows apart, and then a slice."""

    def __init__(self, rng, dtype):
        self.rng, self.dtype, self.params = rng, dtype, []
        self.sizes = {"n": rng.choice([2, 3, 6])}
        self.values = [self.fresh([self.length() for _ in range(rng.randint(2, 3))])]
        steps = [self.linear] * 3 + [self.arithmetic, self.function, self.transpose, self.reshape, self.attend]
        for step in rng.choices([*steps, self.along_axis], k=rng.randint(1, 6)):
            self.values.append(step(self.values[-1]))
        x = self.values[-1]
        axis, length = rng.randrange(len(x.shape)), rng.choice([1, 1, 2])
        length = min(length, resolve(x.shape[axis], self.sizes))
        self.result = ops.narrow(x, axis, rng.choice([0, x.shape[axis] - length]), length)

    def length(self):
        return self.rng.choice([N, N, N + 1, 2, 4, 6])

    def fresh(self, shape):
        self.params.append(param(self.dtype, shape))
        return self.params[-1]

    def linear(self, x):
        width = self.length()
        return x @ self.fresh([x.shape[-1], width]) + self.fresh([width])

    def arithmetic(self, x):
        others = [y for y in self.values if y.shape == x.shape] + [self.fresh(self.rng.choice([n, 1]) for n in x.shape)]
        return ops.apply(self.rng.choice(["add", "sub", "mul", "div", "max"]), x, self.rng.choice(others))

    def function(self, x):
        bell, gate = ops.apply("exp", -0.5 * x * x), ops.cast(x > 0, x.dtype)
        return self.rng.choice([ops.apply("tanh", x), ops.sigmoid(x), bell, x * gate, ops.where(x < 0, 0, x), x / 3])

    def transpose(self, x):
        return ops.transpose(x, self.rng.sample(range(len(x.shape)), len(x.shape)))

    def reshape(self, x):
        *before, last = x.shape
        halves = (*before, 2, last // 2) if isinstance(last, int) and last % 2 == 0 else (1, *x.shape)
        return ops.reshape(x, self.rng.choice([(volume(before), last), x.shape[::-1], halves]))

    def attend(self, x):
        last = len(x.shape) - 1
        return ops.softmax(x @ ops.transpose(x, (*range(last - 1), last, last - 1)), last, -64) @ x

    def along_axis(self, x):
        axis = self.rng.choice([len(x.shape) - 1, self.rng.randrange(len(x.shape))])
        return self.rng.choice([ops.normalize(x, [axis], 1e-2), ops.softmax(x, axis), x - ops.mean(x, [axis])])

    def arrays(self, params, spoilt):
        numbers = np.random.default_rng(self.rng.getrandbits(32))
        arrays = [numbers.normal(size=[resolve(n, self.sizes) for n in x.shape]).astype(x.dtype) for x in params]
        for _ in range(spoilt):
            array = self.rng.choice(arrays)
            array.flat[self.rng.randrange(array.size)] = self.rng.choice(TROUBLE)
        return arrays


def multiplications(values, n=100):
    return sum(resolve(x.size * x.operands[0].shape[-1], {"n": n}) for x in ancestors(values) if x.op == "matmul")


def narrowed_passes(params, result):
    seed = param(*result.type)
    dense = [x for x in gradients(result, seed, params) if x is not None]
    return seed, dense, narrow_passes(Program(params, [result]), [dense], [seed], {}, lambda _: 1 << 30)


def encoder_layer():
    shapes = (2, N, 8), (8, 8), (8, 8), (8, 32), (32, 8)
    x, queries, keys, up, down = params = [param("float32", shape) for shape in shapes]
    y = ops.normalize(x + ops.softmax((x @ queries) @ ops.transpose(x @ keys, (0, 2, 1)), 2) @ x, [2], 1e-12)
    return params, ops.narrow(y + ops.apply("tanh", y @ up) @ down, 1, 0, 1)


@pytest.mark.parametrize(
    ("size", "divisor", "expected"),
    [(12, 4, 3), (12, 5, None), (8 * N, 2 * N, 4), (8 * N, 4, 2 * N), (4, N, None), (2 * N * N + 2 * N, N + 1, 2 * N)],
)
def test_quotients_of_sizes(size, divisor, expected):
    assert quotient(size, divisor) == expected


def test_one_token_needs_only_the_keys_of_the_others():
    params, result = encoder_layer()
    program = Program(params, [result])
    assert multiplications(narrow_values(program).outputs) == 2 * (100 * 64 + 64 + 2 * 100 * 8 + 2 * 256)
    arrays = [np.random.default_rng(0).normal(size=(2, 9, 8) if x is params[0] else x.shape) for x in params]
    arrays = [array.astype("float32") for array in arrays]
    np.testing.assert_allclose(compile_program(program)(*arrays), evaluate(program, *arrays), 1e-4, 1e-4)


def test_a_value_with_another_reader_is_computed_in_full():
    x, w = params = [param("float32", (N, 8)), param("float32", (8, 8))]
    y = x @ w
    for other in (y, ops.narrow(y, 0, 1, 1)):
        assert multiplications(narrow_values(Program(params, [ops.narrow(y, 0, 0, 1), other])).outputs) == 6400


def test_conditions_on_sizes_outlast_the_rows_that_set_them():
    x, y, w = params = [param("float32", shape) for shape in ((N, 8), (dim("m"), 8), (8, 8))]
    forward = narrowed_passes(params, ops.narrow((x + y) @ w, 0, 0, 1))[2].forward
    assert set(verify(forward)) >= {N - dim("m"), dim("m") - N}


@seeded
@given(st.integers(0, 2**32))
def test_narrowing_keeps_the_results(number):
    made = RandomRows(random.Random(number), "float64")
    program, arrays = Program(made.params, [made.result]), made.arrays(made.params, spoilt=0)
    arrays[0].flat[number % arrays[0].size] = np.nan if number % 2 else 1
    got, want = (evaluate(x, *arrays, **made.sizes) for x in (narrow_values(program), program))
    np.testing.assert_allclose(got, want, 1e-6, 1e-9)


@seeded
@given(st.integers(0, 2**32))
def test_what_is_shown_to_be_finite_is(number):
    made = RandomRows(random.Random(number), "float32")
    program = Program(made.params, [are_finite(made.values[-1:], ()), made.values[-1]])
    for spoilt in (0, 1, 1, 1, 2, 2):
        is_shown, result = evaluate(program, *made.arrays(made.params, spoilt), **made.sizes)
        assert np.isfinite(result).all() or not is_shown


@seeded
@given(st.integers(0, 2**32))
def test_narrowed_passes_refuse_the_data_or_give_the_same_gradients(number):
    made = RandomRows(random.Random(number), "float64")
    seed, dense, narrowed = narrowed_passes(made.params, made.result)
    if narrowed is None or not narrowed.backwards[0]:
        return
    params, ((*results, holds),) = [*made.params, seed], narrowed.backwards
    outputs = [narrowed.forward.outputs[0], *results]
    joint = dataclasses.replace(narrowed.forward, params=params, outputs=outputs, checks=[holds])
    for spoilt in (0, 1, 1, 1, 2):
        arrays = made.arrays(params, spoilt)
        try:
            found = evaluate(joint, *arrays, **made.sizes)
        except CheckError:
            continue
        is_moderate = not any((np.isfinite(x) & (abs(x) > 100)).any() for x in arrays)  # or rounding would tell
        for got, want in zip(found, evaluate(Program(params, [made.result, *dense]), *arrays, **made.sizes)):
            assert np.array_equal(np.isfinite(got), np.isfinite(want))
            assert not is_moderate or np.allclose(got, want, 1e-5, 1e-7, equal_nan=True)


def test_neither_pass_multiplies_the_rows_that_a_slice_leaves_out():
    params, result = encoder_layer()
    narrowed = narrowed_passes(params, result)[2]
    values = ancestors([*narrowed.forward.results, *narrowed.backwards[0]])
    assert {x.shape for x in values if x.op == "matmul" and 32 in x.shape} == {(2, 1, 32), (8, 32), (32, 8)}
    assert not any(N in x.shape and 32 in x.shape for x in values)
    shapes = [[resolve(size, {"n": 500}) for size in x.shape] for x in params]
    arrays = [10 * np.random.default_rng(0).normal(size=shape).astype("float32") for shape in shapes]
    assert evaluate(Program(params, narrowed.backwards[0][-1:]), *arrays)[0]  # the check has room for ordinary data
