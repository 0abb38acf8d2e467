"""Packed matrices, and the products and lookups that read them."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sot_kernels import PRECISIONS, PackedMatrix, Program, Target, compile_program, dim, evaluate, ops, param
from sot_kernels.compiler import plan
from sot_kernels.constants import fold
from sot_kernels.ir.precisions import GROUP
from sot_kernels.ir.sizes import resolve
from sot_kernels.schedule.bounds import verify_steps
from sot_kernels.schedule.instructions import available, best_instruction
from sot_kernels.schedule.packed import Rounding
from sot_kernels.schedule.plan import walk

HOST = Target.host()
ROWS = dim("rows")
ERRORS = {"float32": 0, "bfloat16": 2**-8, "int8": 1 / 253, "int4": 1 / 8}  # as a fraction of a column's largest


def only(instruction):
    """A target on which this is the best instruction. Its small cache cuts the depth into several K blocks."""
    features = ",".join(f"+{feature}" for feature in instruction.features.split())
    return Target(
        HOST.triple, "x86-64" if HOST.is_x86 else "generic", features + ",+avx2" * ("avxvnni" in features), 1 << 15
    )


PATHS = [
    pytest.param(precision, only(instruction), id=f"{precision}-{instruction}")
    for precision, traits in PRECISIONS.items()
    for instruction in available(HOST)
    if instruction.operand in (traits.operand, "float32") and not instruction.needs_trial
    if (traits.operand, instruction.operand) != ("int8", "float32")
]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


def packed(depth, columns, precision, seed=1):
    matrix = PackedMatrix.pack(normal(depth, columns, seed=seed), precision)
    words = param("int32", matrix.packing.words)
    return matrix, words, ops.unpack(words, matrix.packing)


def roundable(rows, depth):
    """Activations that every instruction takes without rounding, with a different scale in each group."""
    rng = np.random.default_rng(rows)
    x = rng.integers(-63, 64, (rows, depth)).astype("float32")
    x[:, ::GROUP], x[:, 1::GROUP] = 127, 0
    return x * (2.0 ** rng.integers(-9, -5, (rows, depth // GROUP + 1))).repeat(GROUP, 1)[:, :depth].astype("float32")


def assert_near(actual, expected, fraction=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=fraction * np.abs(expected).max())


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from(list(PRECISIONS)), st.integers(1, 200), st.integers(1, 70), st.booleans(), st.integers(-30, 30))
def test_each_weight_stays_near_its_value(precision, depth, columns, is_transposed, exponent):
    weights = (normal(columns, depth).T if is_transposed else normal(depth, columns)) * np.float32(10.0**exponent)
    matrix = PackedMatrix.pack(weights, precision)
    assert (np.abs(matrix.unpack() - weights) <= ERRORS[precision] * np.abs(weights).max(0)).all()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_extreme_weights_stay_finite_and_zeros_stay_zero(precision):
    weights = np.zeros((70, 3), "float32")
    weights[:2, 1], weights[0, 2] = (np.finfo("float32").max, np.finfo("float32").min), 1e-44
    rounded = PackedMatrix.pack(weights, precision).unpack()
    assert np.isfinite(rounded).all()
    assert not rounded[:, 0].any()
    assert_near(rounded[:2, 1] / 4, weights[:2, 1] / 4, ERRORS[precision])


@pytest.mark.parametrize(
    ("weights", "precision", "complaint"),
    [
        (np.ones((2, 2), "float32"), "int3", "one of float32, bfloat16, int8, int4"),
        (np.ones((2, 2)), "int8", "float32 matrix"),
        (np.ones((0, 2), "float32"), "int8", "with elements"),
        *((np.array([[1, x]], "float32"), name, "not all finite") for name in PRECISIONS for x in (np.nan, -np.inf)),
    ],
)
def test_bad_weights_are_refused(weights, precision, complaint):
    with pytest.raises(ValueError, match=complaint):
        PackedMatrix.pack(weights, precision)


@pytest.mark.parametrize(("precision", "fraction"), [("bfloat16", 0.51), ("int8", 0.26), ("int4", 0.15)])
def test_a_packed_matrix_is_small(precision, fraction):
    assert packed(384, 64, precision)[0].nbytes < fraction * 4 * 384 * 64


def test_int4_leaves_less_error_than_levels_that_span_each_group():
    weights = normal(64, 4096).reshape(2, 32, -1)
    low, step = weights.min(1, keepdims=True), np.ptp(weights, axis=1, keepdims=True) / 15
    spanning = np.rint((weights - low) / step) * step + low
    fitted = PackedMatrix.pack(weights.reshape(64, -1), "int4").unpack().reshape(weights.shape)
    assert np.square(fitted - weights).mean() < np.square(spanning - weights).mean()


@pytest.mark.parametrize(("precision", "target"), PATHS)
def test_every_instruction_gives_the_product_for_any_number_of_rows(precision, target, fenced):
    matrix, words, weights = packed(201, 83, precision)
    x, bias = param("float32", (ROWS, 201)), param("float32", (83,))
    program = Program([x, words, bias], [x @ weights + bias])
    run = compile_program(program, target)
    for rows in (*range(1, 14), 250):
        arrays = roundable(rows, 201), matrix.words, normal(83)
        verify_steps(plan(program, target), {"rows": rows})
        for at_end in (False, True):
            assert_near(run(*(fenced(array, at_end) for array in arrays))[0], arrays[0] @ matrix.unpack() + arrays[2])

    # The largest codes cannot saturate a sum, and what is not finite spoils its own row alone.
    ones = PackedMatrix.pack(np.ones(matrix.shape, "float32"), precision)
    given = np.ones((6, 201), "float32") * np.float32([[1], [-1], [0], [1], [1], [1]])
    given[3, 70], given[4, 200], given[5, 0] = np.nan, np.inf, -np.inf
    (result,) = run(given, ones.words, np.zeros(83, "float32"))
    assert_near(result[:3], given[:3] @ ones.unpack(), 0.01)
    assert not np.isfinite(result[3:]).any()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_activations_are_rounded_as_the_evaluator_does(precision):
    matrix, words, _ = packed(150, 20, precision)
    x = param("float32", (2, 3, 150))
    program = Program([x, words], [ops.packed_matmul(x, words, matrix.packing)])
    instruction = best_instruction(HOST, matrix.packing)
    is_alike = instruction.operand == matrix.packing.traits.operand and instruction.form != "pairs"
    arrays = normal(2, 3, 150), matrix.words
    assert_near(compile_program(program)(*arrays)[0], evaluate(program, *arrays)[0], 1e-5 if is_alike else 0.02)


SPELLINGS = {
    "transposed activations": lambda x, w: ops.transpose(ops.reshape(x, (70, 6)), (1, 0)) @ w,
    "a batch": lambda x, w: ops.reshape(x, (2, 3, 70)) @ w + ops.cast(ops.reshape(ops.iota(3), (3, 1)), "float32"),
    "one row": lambda x, w: ops.narrow(x @ w, 0, 5, 1),
    "whole strips": lambda x, w: x @ ops.narrow(w, 1, 16, 20),
    "one column": lambda x, w: x @ ops.narrow(w, 1, 32, 1),
    "parts of strips": lambda x, w: x @ ops.narrow(w, 1, 3, 20),
    "the other way round": lambda x, w: ops.narrow(x, 1, 0, 40) @ ops.transpose(w, (1, 0)),
    "a lookup": lambda x, w: ops.take(ops.transpose(w, (1, 0)), ops.cast(ops.narrow(x, 1, 0, 4) * 64, "int64")),
    "a row": lambda x, w: ops.take(w, ops.cast(ops.narrow(x, 1, 2, 2) * 64, "int64")),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("precision", ["bfloat16", "int4"])
def test_any_reader_sees_the_rounded_weights(precision, spelling, fenced):
    matrix, words, weights = packed(70, 40, precision)
    x = param("float32", (6, 70))
    program = Program([x, words], [SPELLINGS[spelling](x, weights)])
    arrays = roundable(6, 70), fenced(matrix.words, True)
    assert_near(compile_program(program)(*arrays)[0], evaluate(program, *arrays)[0], 0.02)


def gated_block(precision, rows):
    matrices, words, (gate, up, down) = zip(
        *(packed(*shape, precision, seed) for seed, shape in enumerate([(96, 200), (96, 200), (200, 96)])), strict=True
    )
    x = param("float32", (rows, 96))
    normed = ops.normalize(x, [1], 1e-5)
    return Program([x, *words], [x + (ops.sigmoid(normed @ gate) * (normed @ up)) @ down]), [m.words for m in matrices]


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_activations_are_rounded_once_and_threads_change_no_bit(precision, team, target):
    program, words = gated_block(precision, ROWS)
    assert sum(isinstance(step, Rounding) for step in walk(plan(program, target))) <= 2 - (precision == "int8")
    alone, together = compile_program(program, target), compile_program(program, target, team)
    for rows in (1, 300):
        (result,) = alone(normal(rows, 96), *words)
        assert_near(result, evaluate(program, normal(rows, 96), *words)[0], 0.05)
        np.testing.assert_array_equal(together(normal(rows, 96), *words)[0], result)


def test_packed_products_around_a_softmax_are_not_taken_for_attention():
    (first, a, keys), (second, b, values) = packed(64, 700, "float32"), packed(700, 64, "float32")
    x = param("float32", (300, 64))
    program = Program([x, a, b], [ops.softmax(x @ keys, 1) @ values])
    arrays = normal(300, 64), first.words, second.words
    assert_near(compile_program(program)(*arrays)[0], evaluate(program, *arrays)[0], 1e-4)


def test_gelu_after_an_int8_product_is_nearly_exact_and_vanishes_far_out():
    matrix = PackedMatrix.pack(np.zeros((64, 4001), "float32"), "int8")
    x, words, bias = param("float32", (1, 64)), param("int32", matrix.packing.words), param("float32", (4001,))
    program = Program([x, words, bias], [ops.apply("erf", ops.packed_matmul(x, words, matrix.packing) + bias)])
    arrays = normal(1, 64), matrix.words, np.r_[np.linspace(-4, 4, 3998), -np.inf, 1e30, np.nan].astype("float32")
    (result,) = compile_program(program)(*arrays)
    assert_near(result[:, :-1], evaluate(program, *arrays)[0][:, :-1], 5e-4)
    np.testing.assert_array_equal(result[0, [0, -4, -3, -2, -1]], [-1, 1, -1, 1, np.nan])


class RandomNetwork:
    """Products with packed matrices, among norms, views and branches that share their activations."""

    def __init__(self, rng):
        self.rng, self.precision = rng, rng.choice(list(PRECISIONS))
        self.sizes = {"rows": rng.choice((1, 2, 5, 7, 13, 50, 250))}
        rows = [rng.choice((ROWS, ROWS, 1, 3, 8, 41)) for _ in range(rng.choice((0, 1, 1, 2)))]
        rows[1:] = [3 if size is ROWS else size for size in rows[1:]]
        self.params, self.arrays = [], []
        values = [self.fresh([*rows, self.width()])]
        steps = [self.product] * 5 + [self.gated, self.residual, self.norm, self.biased, self.window, self.swapped]
        for _ in range(rng.randint(1, 5)):
            values.append(rng.choice(steps)(rng.choice(values[-2:])))
        self.program = Program(self.params, [self.product(values[-1]), *rng.sample(values, rng.randint(0, 1))])

    def width(self):
        return self.rng.choice((1, 7, 16, 48, 64, 65, 128, 200, 330))

    def fresh(self, shape):
        self.params.append(param("float32", shape))
        self.arrays.append(normal(*(resolve(size, self.sizes) for size in shape), seed=len(self.arrays)))
        return self.params[-1]

    def product(self, x, columns=None):
        precision = self.rng.choice([self.precision] * 3 + ["float32"])
        matrix, words, _ = packed(x.shape[-1], columns or self.width(), precision, len(self.arrays))
        self.params.append(words)
        self.arrays.append(matrix.words)
        return ops.packed_matmul(x, words, matrix.packing) * x.shape[-1] ** -0.5

    def gated(self, x):
        gate = self.product(x)
        return ops.apply("erf", gate) * self.product(x, gate.shape[-1])

    def residual(self, x):
        return x + self.product(x, x.shape[-1])

    def norm(self, x):
        return ops.normalize(x, [len(x.shape) - 1], 1)

    def biased(self, x):
        return x + self.fresh([self.rng.choice((1, size)) for size in x.shape])

    def window(self, x):
        spans = [self.rng.choice([ops.Span(0, size), ops.Span(size - 1, 1)]) for size in x.shape[:-1]]
        step = self.rng.randint(1, 2)
        return ops.window(x, [*spans, ops.Span(x.shape[-1] // 4, -(-x.shape[-1] // 3), step)])

    def swapped(self, x):
        order = self.rng.sample(range(len(x.shape)), len(x.shape))
        return x if x.shape[order[-1]] is ROWS else ops.transpose(x, order)


def check_random_network(seed, target, fenced, team=None):
    network = RandomNetwork(random.Random(seed))
    program, sizes = network.program, network.sizes
    verify_steps(plan(program, target), sizes)
    arrays = [fenced(array, seed % 2) for array in network.arrays]
    results = compile_program(program, target, team)(*arrays, **sizes)
    for actual, expected in zip(results, evaluate(program, *arrays, **sizes), strict=True):
        tolerance = 1e-4 if network.precision == "float32" else 0.06
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max(np.abs(expected).max(), 1))


@settings(max_examples=3, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32))
def test_random_networks_agree_with_the_evaluator(seed, target, fenced):
    check_random_network(seed, target, fenced)


def test_the_patches_of_a_convolution_are_rounded_as_they_are_gathered(fenced, target):
    numbers, sizes = np.random.default_rng(0), {"rows": 7}
    matrix = PackedMatrix.pack(numbers.standard_normal((9 * 128, 200), "float32"), "int8")
    filters = ops.reshape(ops.unpack(ops.data(matrix.words), matrix.packing), (3, 3, 128, 200))
    image, slides = param("float32", (1, 128, ROWS, 9)), [ops.Slide(3, ROWS, before=1), ops.Slide(3, 5, 2, before=1)]
    given = Program([image], [ops.convolve(image, ops.transpose(filters, (3, 2, 0, 1)), slides)])
    program, constants = fold(given, HOST)
    steps, x = plan(program), numbers.standard_normal((1, 128, 7, 9), "float32")
    verify_steps(steps, sizes)
    if any(value.op == "packed_matmul" for value in program.body):  # unless this processor is faster in float32
        assert [step.depth for step in walk(steps) if isinstance(step, Rounding)] == [3 * 128]
    (got,) = compile_program(program, target)(*(fenced(array, at_end=True) for array in (x, *constants)))
    (want,) = evaluate(given, x)
    assert np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want)
