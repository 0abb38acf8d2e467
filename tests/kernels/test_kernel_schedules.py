"""Each special schedule is chosen where it should be, and gives what the evaluator gives, behind guard pages."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sot_kernels import Program, Target, compile_program, dim, evaluate, ops, param
from sot_kernels.compiler import plan
from sot_kernels.ir.sizes import resolve
from sot_kernels.schedule.arena import plan_arena
from sot_kernels.schedule.bounds import verify_steps


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


def whole_numbers(program, sizes):
    """Every order of summation gives exactly the same result on these."""
    numbers = np.random.default_rng(0)
    return [numbers.integers(-3, 4, [resolve(n, sizes) for n in x.shape]).astype(x.dtype) for x in program.params]


@pytest.fixture(scope="session")
def check(fenced):
    def check(program, target, expected, all_sizes=({},), pool=None, tolerance=0, make_arrays=whole_numbers):
        # With a small cache, small operands already need the schedules for large ones.
        target = dataclasses.replace(target, l2_bytes=128 << 10)
        compiled = compile_program(program, target, pool)
        assert expected in str(compiled)
        for sizes in all_sizes:
            verify_steps(plan(program, target), sizes)
            arrays = [fenced(array, at_end=True) for array in make_arrays(program, sizes)]
            wanted = evaluate(program, *arrays, **sizes)
            outputs = [fenced(np.full_like(array, 99), at_end=True) for array in wanted]
            compiled.run_at([array.ctypes.data for array in (*arrays, *outputs)], sizes)
            for got, want in zip(outputs, wanted, strict=True):
                scale = np.abs(want[np.isfinite(want)]).max(initial=0)
                np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)
        return outputs

    return check


def linear(rows, depth, columns, is_transposed, dtype="float32", batch=()):
    shapes = (*batch, rows, depth), (*batch, *((columns, depth) if is_transposed else (depth, columns))), (columns,)
    x, w, bias = params = [param(dtype, shape) for shape in shapes]
    swap = (*range(len(batch)), len(batch) + 1, len(batch))
    return Program(params, [ops.apply("max", x @ (ops.transpose(w, swap) if is_transposed else w) + bias, 0)])


@examples(5)
@given(
    rows=st.integers(1, 8),
    depth=st.sampled_from([37, 130, 272]),
    columns=st.sampled_from([131, 320, 1100]),
    is_transposed=st.booleans(),
    dtype=st.sampled_from(["float32", "float64"]),
    batch=st.sampled_from([(), (2,)]),
)
def test_few_rows_read_the_right_operand_where_it_lies(
    check, target, rows, depth, columns, is_transposed, dtype, batch
):
    check(linear(rows, depth, columns, is_transposed, dtype, batch), target, "Dots" if is_transposed else "Streamed")


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_number_of_rows_picks_the_kernel_at_run_time(check, target, is_transposed):
    counts = [{"rows": rows} for rows in (1, 2, 3, 5, 8, 9, 13, 31, 32, 33)]
    check(linear(dim("rows"), 70, 333, is_transposed), target, "if -1*rows", counts)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_threads_divide_the_columns_of_few_rows(check, team, is_transposed):
    counts = [{"rows": rows} for rows in (1, 7, 40)]
    check(linear(dim("rows"), 70, 333, is_transposed, batch=(2,)), Target.host(), "parallel product", counts, team)


@examples(4)
@given(
    rows=st.sampled_from([dim("rows"), 500]),
    columns=st.sampled_from([70, 256]),
    combine=st.sampled_from(["add", "max"]),
    dtype=st.sampled_from(["float32", "int64"]),
)
def test_tall_sums_of_columns_take_a_few_rows_at_a_time(check, target, rows, columns, combine, dtype):
    x = param(dtype, (2, rows, columns))
    program = Program([x], [ops.reduce(combine, x * 2, [1]), ops.reduce("or", x > 2, [1]), x + 1])
    check(program, target, "reducing [2]", [{"rows": rows} for rows in (1, 16, 37)])


@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_a_last_lane_that_is_narrowed_is_stored_at_its_own_width(check, target, dtype):
    params = [param("int64", [length]) for length in (1, 9, 17)]
    check(Program(params, [ops.cast(x + 1, dtype) for x in params]), target, "loop [1]")


def attention(batch, heads, shared, queries, keys, width, variant, dtype="float32"):
    """`shared` heads have the same keys and values. Its weights are whole numbers, unless it is a real softmax."""
    shapes = [(batch, queries, heads * shared, width), *[(batch, keys, heads, 1, width)] * 2, (batch, 1, queries, keys)]
    q, k, v, mask = params = [param(dtype, shape) for shape in shapes]
    k, v = (ops.reshape(ops.broadcast(x, (*x.shape[:3], shared, width)), (batch, keys, *q.shape[2:])) for x in (k, v))
    scores = ops.transpose(q, (0, 2, 1, 3)) @ ops.transpose(k, (0, 2, 3, 1)) + mask
    if variant == "merged batch":
        scores = ops.reshape(scores, (batch * heads * shared, queries, keys))
    axis = len(scores.shape) - 1
    weights = ops.apply("max", scores - ops.reduce("max", scores, [axis]), -9)
    if variant == "softmax":
        weights = ops.softmax(scores / 8, axis, floor=-3)
    elif variant == "scan":
        weights = ops.apply("max", ops.cumsum(weights, axis), -30)
    elif variant == "columns":
        weights -= ops.reduce("min", weights, [axis - 1])
    weights = ops.reshape(weights, (batch, heads * shared, queries, keys))
    result = ops.transpose(weights @ ops.transpose(v, (0, 2, 1, 3)) + 1, (0, 2, 1, 3))
    return Program(params, [result, *[weights] * (variant == "returned")])


@examples(5)
@given(
    batch=st.sampled_from([1, 2]),
    shared=st.sampled_from([1, 3]),
    lengths=st.sampled_from([(70, 130), (48, 1100), (dim("m"), dim("n")), (dim("n"), dim("n"))]),
    width=st.sampled_from([9, 32, 80]),
    variant=st.sampled_from(["plain", "softmax", "merged batch", "scan", "returned"]),
    dtype=st.sampled_from(["float32", "float64"]),
)
def test_attention_runs_a_tile_of_queries_at_a_time(check, target, batch, shared, lengths, width, variant, dtype):
    program = attention(batch, batch, shared, *lengths, width, variant, dtype)
    all_sizes = [{"m": 1, "n": 1}, {"m": 50, "n": 67}] if program.size_names else [{}]
    check(program, target, "for @tile", all_sizes, tolerance=1e-5 * (variant == "softmax"))


def test_threads_divide_the_heads_and_the_queries_of_attention(check, team):
    all_sizes = [{"m": m, "n": 70} for m in (1, 30, 100)]
    check(attention(1, 2, 1, dim("m"), dim("n"), 16, "plain"), Target.host(), "parallel for @tile", all_sizes, team)


def test_scores_that_are_read_across_their_rows_are_stored(check):
    program = attention(1, 2, 1, 70, 130, 16, "columns")
    check(program, Target.host(), "product [2, 70, 130]")


@pytest.mark.parametrize("shared", [1, 4])
def test_the_memory_of_attention_is_linear_in_its_length(shared):
    steps = plan(attention(2, 2, shared, dim("n"), dim("n"), 32, "softmax"))
    short, long = (sum(plan_arena(steps, role).nbytes(n=n) for role in ("temporary", "scratch")) for n in (1024, 8192))
    assert long <= 8 * short


def test_heads_that_share_their_keys_are_rows_of_one_product(check):
    program = attention(1, 2, 3, 1, dim("n"), 16, "plain")
    check(program, Target.host(), "product [2, 3, n]", [{"n": 37}])
    assert plan_arena(plan(program)).nbytes(n=1000) < 1000 * 2 * 3 * 16 * 4


@examples(3)
@given(taps=st.sampled_from([5, 9]), dilation=st.sampled_from([1, 2]), width=st.sampled_from([13, dim("w")]))
def test_large_pools_take_their_rows_first(check, target, taps, dilation, width):
    x, margin = param("float32", (3, 7, width)), dilation * (taps // 2)
    patches = ops.windows(
        ops.pad(x, [(margin, margin)] * 2, -9), [ops.Slide(taps, n, 1, dilation) for n in x.shape[1:]]
    )
    program = Program([x], [ops.reduce("max", patches, [3, 4])])
    check(program, target, "reducing [2]", [{"w": 20}])
