"""Random programs give what the reference evaluator gives, and touch no memory but their own."""

import dataclasses
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sot_kernels import Program, Target, compile_program, dim, evaluate, ops, param
from sot_kernels.autodiff import gradients
from sot_kernels.compiler import plan
from sot_kernels.ir.sizes import resolve, volume
from sot_kernels.schedule.bounds import verify_steps

LENGTHS = (1, 2, 3, 5, 16, 17, 70)
HOST = Target.host()


class RandomProgram:
    """Works on small whole numbers, so that every order of summation gives exactly the same result."""

    def __init__(self, rng, convolutional=False):
        self.rng = rng
        self.dtype = rng.choice(["float32", "float32", "float64", "int64", "int32"][: 3 if convolutional else 5])
        self.sizes = {"n": rng.choice(LENGTHS[1:])}
        self.params, self.values = [], []
        self.fresh(self.image_shape() if convolutional else [self.length() for _ in range(rng.randint(0, 3))])
        steps = [self.arithmetic] * 3 + [self.reduce, self.transpose, self.reshape, self.window, self.update]
        steps += [self.concat, self.take, self.matmul, self.select, self.normalise, self.pool, self.cumsum]
        steps += [self.scatter]
        if convolutional:
            steps = [self.convolve] * 4 + [
                self.convolve_transposed,
                self.filter_gradient,
                self.filter_gradient,
                self.pool,
                self.arithmetic,
                self.select,
                self.window,
            ]
        for _ in range(rng.randint(1, 4 if convolutional else 10)):
            value = rng.choice(steps)(self.values[-1] if convolutional else rng.choice(self.values[-3:]))
            if value is not None and resolve(volume(value.shape), self.sizes) < 400_000:
                self.values.append(value)
        updates = {p: self.like(p) for p in self.params if rng.random() < 0.3}
        self.program = Program(self.params, [self.values[-1], *rng.choices(self.values, k=rng.randint(0, 2))], updates)

    def length(self):
        return dim("n") if self.rng.random() < 0.2 else self.rng.choice(LENGTHS)

    def fresh(self, shape):
        self.params.append(param(self.dtype, shape))
        self.values.append(self.params[-1])
        return self.params[-1]

    def like(self, x):
        return self.rng.choice([value for value in self.values if value.shape == x.shape][-3:])

    def spans(self, x):
        def span(size):
            if not isinstance(size, int):
                return self.rng.choice([ops.Span(0, size), ops.Span(1, size - 1), ops.Span(size - 1, size, -1)])
            step = self.rng.choice([1, 1, 1, 2, -1])
            length = self.rng.choice([(size - 1) // abs(step) + 1, self.rng.randint(1, (size - 1) // abs(step) + 1)])
            start = self.rng.randint(0, size - 1 - (length - 1) * abs(step))
            return ops.Span(start if step > 0 else size - 1 - start, length, step)

        return [span(size) if resolve(size, self.sizes) > 1 else ops.Span(0, size) for size in x.shape]

    def arithmetic(self, x):
        other = self.like(x) if self.rng.random() < 0.6 else self.fresh([self.rng.choice([n, 1]) for n in x.shape])
        return ops.clamp(ops.apply(self.rng.choice(["add", "sub", "mul", "max", "min"]), x, other) + 1, -9, 9)

    def select(self, x):
        return ops.where(x > self.like(x), x, ops.cast(ops.positions(x, 0), x.dtype) if x.shape else 2)

    def reduce(self, x):
        axes = [axis for axis in range(len(x.shape)) if self.rng.random() < 0.5]
        return ops.clamp(ops.reduce(self.rng.choice(["add", "max", "min"]), x, axes), -50, 50)

    def cumsum(self, x):
        return ops.clamp(ops.cumsum(x, self.rng.randrange(len(x.shape))), -50, 50) if x.shape else None

    def normalise(self, x):
        if x.shape:
            shifted = abs(x - ops.reduce("max", x, [len(x.shape) - 1]))
            return ops.apply("min", ops.total(shifted, [len(x.shape) - 1]), 30) - shifted
        return None

    def transpose(self, x):
        return ops.transpose(x, self.rng.sample(range(len(x.shape)), len(x.shape)))

    def reshape(self, x):
        cut = self.rng.randint(0, len(x.shape))
        return ops.reshape(x, self.rng.choice([(volume(x.shape[:cut]), *x.shape[cut:]), x.shape[::-1]]))

    def window(self, x):
        return ops.window(x, self.spans(x))

    def update(self, x):
        spans = self.spans(x)
        shifted = ops.window(self.like(x), [ops.Span(0, span.length) for span in spans])
        return ops.update(x, spans, self.rng.choice([7, shifted, ops.window(x, spans) + 1]))

    def concat(self, x):
        return ops.concat([x, self.like(x) - 1], self.rng.randrange(len(x.shape))) * 2 if x.shape else None

    def take(self, x):
        if x.shape:
            indices = ops.cast(self.fresh([self.length() for _ in range(self.rng.randint(0, 1))]), "int64")
            return ops.take(x, indices, self.rng.randrange(len(x.shape)))
        return None

    def scatter(self, x):
        """Its indices repeat and stray, and both they and what is added may come from the base."""
        if not x.shape:
            return None
        axis = self.rng.randrange(len(x.shape))
        own = x if len(x.shape) == 1 else self.fresh([self.length() for _ in range(self.rng.randint(0, 2))])
        indices = ops.cast(own, "int64")
        part = ops.take(self.like(x), indices + 1, axis)
        part = self.rng.choice(
            [part, ops.broadcast(self.fresh([self.rng.choice([n, 1]) for n in part.shape]), part.shape)]
        )
        if resolve(part.size, self.sizes) > 100_000:
            return None
        first, second = (self.rng.choice([ops.scatter, ops.put]) for _ in range(2))
        return ops.clamp(second(self.rng.choice([x, first(x, indices, part, axis)]), indices, part, axis), -50, 50)

    def matmul(self, x):
        if len(x.shape) < 2 or not x.is_float:
            return None
        shape = (*self.rng.choice([(), x.shape[:-2]]), x.shape[-1], self.length())
        swapped = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        is_transposed = self.rng.random() < 0.4
        right = ops.transpose(self.fresh(shape[i] for i in swapped), swapped) if is_transposed else self.fresh(shape)
        return ops.clamp(x @ right, -20, 20)

    def image_shape(self):
        space = [self.length() for _ in range(self.rng.choice([1, 2, 2, 2]))]
        space = [3, 2, space[0]] if self.rng.random() < 0.15 else space
        return [self.rng.choice([1, 2, dim("n")]), self.rng.choice([1, 2, 6, 40]), *space]

    def slide(self, size):
        """Its windows may start and end anywhere, inside the axis or not."""
        taps, before = self.rng.choice([1, 2, 3, 3, 5]), self.rng.choice([0, 1, 1, 2, -1])
        if self.rng.random() < 0.5:
            return ops.Slide(taps, size, 1, self.rng.choice([1, 1, 2]), before if taps > 1 else 0)
        stride = self.rng.choice([1, 2, 2, 3, 5])
        length = self.rng.choice([resolve(size, self.sizes) // stride + 1, self.length()])
        return ops.Slide(taps, length, stride, self.rng.choice([1, 1, 2]), before)

    def groups(self, x):
        return self.rng.choice([n for n in (1, 2, x.shape[1]) if x.shape[1] % n == 0])

    def convolve(self, x):
        slides, groups = [self.slide(size) for size in x.shape[2:]], self.groups(x)
        count = groups * self.rng.choice([1, 1, 2, 7, 50 if groups == 1 else 1])
        filters = self.fresh([count, x.shape[1] // groups, *(slide.taps for slide in slides)])
        bias = self.fresh([count, *[1] * len(slides)])
        return ops.clamp(ops.convolve(x, filters, slides, groups) + bias, -20, 20)

    def convolve_transposed(self, x):
        slides = [self.slide(size)._replace(length=size, stride=self.rng.choice([1, 1, 2])) for size in x.shape[2:]]
        filters = self.fresh([x.shape[1], self.rng.choice([1, 3]), *(slide.taps for slide in slides)])
        space = [slide.reach for slide in slides]
        return ops.clamp(ops.convolve_transposed(x, filters, slides, space, self.groups(x)), -20, 20)

    def filter_gradient(self, x):
        slides, groups = [self.slide(size) for size in x.shape[2:]], self.groups(x)
        count = groups * self.rng.choice([1, 2, 7, 70 if groups == 1 else 1])
        if any(not isinstance(s.reach - n, int) for s, n in zip(slides, x.shape[2:])):
            return None  # the derivative takes it that such windows end near the edge
        filters = self.fresh([count, x.shape[1] // groups, *(slide.taps for slide in slides)])
        result = ops.convolve(x, filters, slides, groups)
        return ops.clamp(gradients(result, self.fresh(result.shape), [filters])[0], -20, 20)

    def pool(self, x):
        if not x.shape:
            return None
        taps, stride, size = self.rng.randint(1, 3), self.rng.randint(1, 4), resolve(x.shape[-1], self.sizes)
        patches = ops.windows(ops.pad(x, [(1, 2)], -3), [ops.Slide(taps, (size + 3 - taps) // stride + 1, stride)])
        return ops.reshape(ops.reduce("max", patches, [len(x.shape)]), patches.shape[:-1])


def check_random_program(fenced, rng, target, convolutional=False, team=None):
    made = RandomProgram(rng, convolutional)
    program, sizes = made.program, made.sizes
    numbers = np.random.default_rng(0)
    shapes = [[resolve(size, sizes) for size in p.shape] for p in program.params]
    arrays = [numbers.integers(-4, 5, shape).astype(made.dtype) for shape in shapes]
    at_end = rng.random() < 0.7
    given_arrays = [fenced(array, at_end) for array in arrays]
    expected = evaluate(program, *arrays, **sizes)
    outputs = [fenced(np.full_like(array, 99), at_end) for array in expected]
    verify_steps(plan(program, target), sizes)
    compiled = compile_program(program, target, team)
    compiled.run_at([array.ctypes.data for array in (*given_arrays, *outputs)], sizes)
    for got, want in zip((*outputs, *given_arrays), (*expected, *arrays), strict=True):
        assert np.array_equal(got, want), f"{program}\n{compiled}"


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32))
def test_random_programs_match_the_evaluator(fenced, target, seed):
    check_random_program(fenced, random.Random(seed + target.vector_bytes), target)


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32))
def test_random_convolutions_match_the_evaluator(fenced, target, seed):
    check_random_program(fenced, random.Random(seed + target.vector_bytes), target, convolutional=True)


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32))
def test_random_programs_match_the_evaluator_with_general_kernels(fenced, general_kernels, target, seed):
    with general_kernels():
        check_random_program(fenced, random.Random(seed - target.vector_bytes), target, convolutional=seed % 3 == 0)


@settings(max_examples=24, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32))
def test_random_programs_match_the_evaluator_when_shared(fenced, team, seed):
    check_random_program(fenced, random.Random(seed), HOST, convolutional=seed % 3 == 0, team=team)


@pytest.mark.parametrize(("dtype", "side"), [("float32", 3), ("float32", 7), ("float64", 9)])
def test_columns_after_the_last_vector_are_summed_along_the_depth(fenced, target, dtype, side):
    image, filters = param(dtype, (2, 37, side, side)), param(dtype, (53, 37, 3, 3))
    program = Program([image, filters], [ops.convolve(image, filters, [ops.Slide(3, side, before=1)] * 2) + 1])
    numbers = np.random.default_rng(0)
    arrays = [fenced(numbers.integers(-4, 5, x.shape).astype(dtype), at_end=True) for x in program.params]
    assert np.array_equal(compile_program(program, target)(*arrays), evaluate(program, *arrays))


@settings(max_examples=4, derandomize=True, deadline=None, database=None)
@given(
    rows=st.sampled_from([dim("n"), 70, 2001]),
    length=st.sampled_from([7, 20, 35]),
    axes=st.sampled_from([(), (1,), (0, 1)]),
)
def test_costly_loops_over_short_rows_run_as_one_long_row(fenced, target, rows, length, axes):
    x, by_row, by_column = params = [param("float32", s) for s in ((rows, length), (rows, 1), (length,))]
    y = x + ops.cast(ops.equal(ops.cast(by_row, "int64"), ops.positions(x, 1)), "float32")
    for _ in range(8):
        y = ops.apply("rint", ops.apply("sqrt", abs(y * by_row + by_column))) - x
    program = Program(params, [ops.reduce("add", y, axes)], {x: y})
    numbers = np.random.default_rng(0)
    arrays = [numbers.integers(-4, 5, [resolve(n, {"n": 333}) for n in p.shape]).astype("float32") for p in params]
    copies, compiled = [fenced(array, at_end=True) for array in arrays], compile_program(program, target)
    assert np.array_equal(compiled(*copies), evaluate(program, *arrays)) and np.array_equal(copies[0], arrays[0])
    assert not any("sqrt" in loop and "index" in loop for loop in str(compiled).split("loop"))


def _filter_gradient(image, filters, g):
    return gradients(ops.convolve(image, filters, [ops.Slide(3, 19, before=1)] * 2), g, [filters])[0]


DEEP = {
    "product": (lambda x, y: x @ y + 1, (55, dim("n")), (dim("n"), 70)),
    "transposed": (lambda x, y: ops.transpose(x, (1, 0)) @ ops.transpose(y, (1, 0)), (2100, 7), (20, 2100)),
    "far steps": (lambda x, y: ops.transpose(x, (1, 0)) @ y + 1, (dim("n"), 515), (dim("n"), 259)),
    "small images": (lambda x, w: ops.convolve(x, w, [ops.Slide(3, 4, 1, 1, 1)] * 2), (5, 130, 4, 4), (26, 130, 3, 3)),
    "strided": (lambda x, w: ops.convolve(x, w, [ops.Slide(3, 4, 2, 1, 1)] * 2), (1, 130, 8, 8), (5, 130, 3, 3)),
    "filter gradient": (_filter_gradient, (4, 6, 19, 19), (20, 6, 3, 3), (4, 20, 19, 19)),
    "few filters' gradient": (_filter_gradient, (4, 7, 19, 19), (3, 7, 3, 3), (4, 3, 19, 19)),
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_products_are_summed_in_k_blocks(fenced, target, name):
    function, *shapes = DEEP[name]
    params = [param("float32", shape) for shape in shapes]
    program = Program(params, [function(*params)])
    compiled, numbers = compile_program(program, target), np.random.default_rng(0)
    for n in (3, 1024, 2050) if program.size_names else (0,):
        arrays = [numbers.integers(-4, 5, [resolve(s, {"n": n}) for s in shape]).astype("float32") for shape in shapes]
        assert np.array_equal(compiled(*(fenced(x, at_end=True) for x in arrays)), evaluate(program, *arrays))


def backward_products(rows, inputs, outputs, dtype):
    x, w, g = params = [param(dtype, shape) for shape in ((rows, inputs), (inputs, outputs), (rows, outputs))]
    return Program(params, [result + 1 for result in gradients(x @ w, g, [x, w])])


def check_rows_of_zeros(fenced, compiled, rows, seed):
    """Zeros must still turn an infinity that they meet into NaN."""
    program, numbers = compiled.program, np.random.default_rng(seed)
    shapes = [[resolve(size, {"n": rows}) for size in p.shape] for p in program.params]
    *_, g = arrays = [numbers.integers(-4, 5, shape).astype(program.params[0].dtype) for shape in shapes]
    g[numbers.random(rows) < numbers.choice([0, 0.3, 0.95, 1])] *= 0
    for array in arrays:
        if numbers.random() < 0.4:
            place = tuple(numbers.choice([0, size - 1, numbers.integers(size)]) for size in array.shape)
            array[place] = numbers.choice([np.inf, np.nan, 1])
    with np.errstate(invalid="ignore"):
        expected = evaluate(program, *arrays)
    for got, want in zip(compiled(*(fenced(x, at_end=True) for x in arrays)), expected, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "dtype"),
    [(dim("n"), 75, 91, "float32"), (100, 64, 128, "float64"), (dim("n"), 512, 267, "float32")],
)
def test_rows_of_zeros_are_left_out_of_backward_products(fenced, target, rows, inputs, outputs, dtype):
    compiled = compile_program(backward_products(rows, inputs, outputs, dtype), target)
    assert "skips_zeros=right" in str(compiled)
    assert "skips_zeros=left" in str(compiled) or "Paired" in str(compiled)

    @settings(max_examples=15, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from([rows] if isinstance(rows, int) else [1, 53, 130, 1100]), st.integers(0, 2**32))
    def check(count, seed):
        check_rows_of_zeros(fenced, compiled, count, seed)

    check()


def test_rows_of_zeros_are_left_out_when_shared(fenced, team):
    compiled = compile_program(backward_products(dim("n"), 128, 192, "float32"), team=team)
    for seed in range(12):
        check_rows_of_zeros(fenced, compiled, 150, seed)


@pytest.mark.parametrize("l2_bytes", [256 << 10, 2 << 20])
def test_either_way_to_prefetch_suits_any_sizes(fenced, l2_bytes):
    x, *weights = params = [param("float32", s) for s in ((dim("n"), 70), (70, 130), (130, 1100), (1100, 20))]
    program = Program(params, [y := x @ weights[0], y := ops.apply("min", abs(y), 2) @ weights[1], y @ weights[2]])
    compiled, numbers = compile_program(program, dataclasses.replace(HOST, l2_bytes=l2_bytes)), np.random.default_rng(0)
    for n in (1, 50, 700):
        arrays = [numbers.integers(-2, 3, [resolve(s, {"n": n}) for s in p.shape]).astype("float32") for p in params]
        for got, want in zip(compiled(*(fenced(a, True) for a in arrays)), evaluate(program, *arrays), strict=True):
            assert np.array_equal(got, want)
