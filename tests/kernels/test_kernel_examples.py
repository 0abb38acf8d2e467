"""What the compiler promises: results, fusion, updates in place, checks, sizes, threads and targets."""

import itertools
import math
import multiprocessing
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import sot_kernels
from sot_kernels import CheckError, IRError, Program, Target, Value, compile_program, dim, evaluate, ops, param, verify
from sot_kernels.codegen.calls import as_call
from sot_kernels.codegen.indirect import IndirectTile
from sot_kernels.codegen.kernels import emit_kernel
from sot_kernels.codegen.tiles import DotTile, Tile
from sot_kernels.compiler import plan
from sot_kernels.runtime.jit import assembly
from sot_kernels.schedule import costs
from sot_kernels.schedule.arena import plan_arena
from sot_kernels.schedule.plan import For

ROWS = dim("rows")


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_matches_evaluator(program, *arrays, atol=1e-5):
    ours, theirs = ([array.copy() for array in arrays] for _ in range(2))
    results = [*compile_program(program)(*ours), *ours], [*evaluate(program, *theirs), *theirs]
    for got, want in zip(*results, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=atol, strict=True)


def test_readme_example(capsys):
    readme = (Path(__file__).parents[2] / "packages/sot-kernels/README.md").read_text()
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], {})
    assert "= matmul(%0, %1)" in capsys.readouterr().out


def test_public_names_exist():
    assert all(hasattr(module, name) for module in (sot_kernels, ops) for name in module.__all__)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_products_of_any_size_share_one_compilation(dtype, is_transposed):
    columns, depth = dim("columns"), dim("depth")
    a, bias = param(dtype, [2, ROWS, depth]), param(dtype, [columns])
    b = param(dtype, [columns, depth] if is_transposed else [depth, columns])
    program = Program(
        [a, b, bias], [ops.apply("max", a @ (ops.transpose(b, [1, 0]) if is_transposed else b) + bias, 0)]
    )
    kernel = compile_program(program)
    for m, k, n in [(1, 1, 1), (5, 3, 17), (13, 40, 64), (55, 9, 150), (6, 70, 33)]:
        arrays = normal(2, m, k, dtype=dtype), normal(*((n, k) if is_transposed else (k, n)), dtype=dtype)
        arrays = (*arrays, normal(n, dtype=dtype))
        np.testing.assert_allclose(kernel(*arrays)[0], evaluate(program, *arrays)[0], atol=2e-5)


@pytest.mark.parametrize("dtype", ["bool", "int16", "float32", "float64"])
@pytest.mark.parametrize("rows", [ROWS, 77])
def test_transpositions_with_ragged_edges(dtype, rows):
    x = param(dtype, [2, rows, 45])
    swapped = ops.transpose(x, [0, 2, 1])
    program = Program([x], [ops.transpose(x, [2, 0, 1]), ops.equal(swapped, 0)])
    assert_matches_evaluator(program, np.trunc(normal(2, 77, 45) * 3).astype(dtype))


@pytest.mark.parametrize(("depth", "is_elementwise"), [(1, True), (3, True), (8, True), (9, False)])
def test_the_gradient_of_weights_for_a_few_rows_is_one_plain_loop(depth, is_elementwise):
    x, g = param("float32", [2, depth, 20]), param("float32", [2, depth, 70])
    program = Program([x, g], [ops.transpose(x, [0, 2, 1]) @ g])
    assert (plan(program)[-1].dot is None) == is_elementwise
    rows, gradient = -abs(normal(2, depth, 20)), normal(2, depth, 70)
    rows[0, 0, 0], gradient[..., 0] = np.inf, 0
    assert_matches_evaluator(program, rows, gradient)
    assert not np.signbit(compile_program(program)(rows, gradient)[0][1, :, 0]).any()


def test_bias_and_activation_are_the_epilogue_of_a_product():
    x, w, bias = param("float32", [9, 8]), param("float32", [8, 20]), param("float32", [20])
    (loop,) = plan(Program([x, w, bias], [ops.sigmoid(x @ w + bias)]))
    assert loop.dot is not None
    assert [store.access.buffer.role for store in loop.stores] == ["output"]


@pytest.mark.parametrize("rows", [ROWS, 1000, 1024])
def test_norm_and_softmax_run_tile_by_tile_in_a_small_arena(rows):
    x = param("float32", [rows, 256])
    program = Program([x], [ops.softmax(ops.normalize(x, [1], 1e-5), 1)])
    steps = plan(program)
    assert [type(step) for step in steps] == [For]
    assert plan_arena(steps).nbytes(rows=1000) < 50_000
    assert_matches_evaluator(program, normal(1001 if rows is ROWS else rows, 256))


def test_a_row_that_reads_other_rows_waits_for_them():
    x = param("float32", [256, 256])
    sums = ops.total(x, [1])
    flipped = ops.window(sums, [ops.Span(255, 256, -1), ops.Span(0, 1)])
    program = Program([x], [x * flipped, x * ops.transpose(sums, [1, 0])])
    assert_matches_evaluator(program, normal(256, 256), atol=1e-4)


def test_updates_of_parameters_fuse_into_one_loop_with_no_temporary():
    weight, momentum, gradient = (param("float32", [40, 30]) for _ in range(3))
    new_momentum = momentum * 0.9 + gradient
    program = Program([weight, momentum, gradient], [], {momentum: new_momentum, weight: weight - new_momentum})
    steps = plan(program)
    assert (len(steps), plan_arena(steps).nbytes()) == (1, 0)
    assert_matches_evaluator(program, normal(40, 30), normal(40, 30) * 2, normal(40, 30) * 3)


def test_a_small_update_touches_only_its_window():
    cache, row = param("float32", [1000, 8]), param("float32", [8])
    program = Program([cache, row], [], {cache: ops.update(cache, [ops.Span(dim("at"), 1), ops.Span(0, 8)], row)})
    assert [loop.shape for loop in plan(program)] == [(8,)]
    kernel, array = compile_program(program), np.zeros((1000, 8), "float32")
    kernel(array, np.ones(8, "float32"), at=999)
    assert array.sum(axis=1).nonzero()[0].tolist() == [999]
    for outside in (-1, 1000):
        with pytest.raises(CheckError):
            kernel(array, np.ones(8, "float32"), at=outside)


def test_reading_rows_before_overwriting_them_copies_no_more_than_those_rows():
    contents = table = param("float32", [1000, 8])
    old_rows = []
    for row in range(3):
        old_rows.append(ops.narrow(contents, 0, row, 1) * 2)
        contents = ops.update(contents, [ops.Span(row, 1), ops.Span(0, 8)], 0)
    program = Program([table], [ops.concat(old_rows, 0)], {table: contents})
    assert {loop.shape for loop in plan(program)} == {(8,)}
    assert_matches_evaluator(program, normal(1000, 8))


def test_parameters_can_be_swapped_and_shifted():
    a, b, c = (param("int32", [50]) for _ in range(3))
    program = Program([a, b, c], [a], {a: b, b: a, c: ops.update(c, [ops.Span(1, 49)], ops.narrow(c, 0, 0, 49))})
    assert_matches_evaluator(program, *np.arange(150, dtype="int32").reshape(3, 50))


def test_strided_and_overlapping_arrays_are_updated_correctly():
    a, b = param("float32", [40]), param("float32", [40])
    kernel = compile_program(Program([a, b], [], {a: a + b}))
    memory = np.arange(80, dtype="float32")
    kernel(memory[1:41], memory[:40])
    assert memory[1:41].tolist() == list(range(1, 80, 2))
    strided = np.zeros(80, "float32")
    kernel(strided[::2], np.ones(40, "float32"))
    assert strided.tolist() == [1, 0] * 40


def test_a_failed_check_comes_before_any_update():
    total, ids = param("int64", [4]), param("int64", [4])
    bumped = total + ids
    kernel = compile_program(Program([total, ids], [], {total: bumped}, [ops.in_range(ids, 0, 5)]))
    array = np.zeros(4, "int64")
    with pytest.raises(CheckError):
        kernel(array, np.array([0, 1, 2, 5]))
    kernel(array, np.array([0, 1, 2, 4]))
    assert array.tolist() == [0, 1, 2, 4]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64"])
def test_integer_division_never_traps(dtype):
    a, b = param(dtype, [5, 1]), param(dtype, [5])
    values = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, -1, 0, 7]).astype(dtype)
    program = Program([a, b], [a / b, ops.floor_divide(a, b), ops.remainder(a, b), a < b])
    assert_matches_evaluator(program, values[:, None], values)


def test_a_long_sum_stays_accurate():
    x = param("float32", [ROWS])
    (total,) = compile_program(Program([x], [ops.total(x, [0])]))(np.full(5_000_000, 0.1, "float32"))
    assert math.isclose(total.item(), 500_000, rel_tol=1e-6)


def test_an_unrolled_loop_compiles_its_kernels_once_and_reuses_its_memory():
    state = x = param("float32", [3, 21])
    w = param("float32", [21, 21])
    for _ in range(300):
        state = ops.apply("tanh", state @ w + 0.125)
    program = Program([x, w], [state])
    assert_matches_evaluator(program, normal(3, 21), normal(21, 21) * 0.1)
    assert len({as_call(loop).kernel for loop in plan(program)}) == 1
    assert plan_arena(plan(program)).nbytes() == 2 * 256


def test_a_very_long_chain_is_cut_into_kernels():
    value = x = param("int32", [20])
    for step in range(1500):
        value = value * 3 + step % 2
    assert_matches_evaluator(Program([x], [value]), np.arange(20, dtype="int32"))


def softmax_of_product():
    x = param("float32", [ROWS, 64])
    return Program([x], [ops.softmax(x @ ops.transpose(x, [1, 0]), 1)])


def test_threads_and_forked_children_get_the_same_bits():
    kernel, batches = compile_program(softmax_of_product()), [normal(100 + rows, 64) for rows in range(8)]
    expected = [kernel(batch)[0] for batch in batches]

    def agrees(position):
        return all(np.array_equal(kernel(batches[position])[0], expected[position]) for _ in range(50))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(agrees, range(8)))

    def child():
        x = param("int16", [11])
        assert agrees(0) and compile_program(Program([x], [x * 77]))(np.ones(11, "int16"))[0].sum() == 847

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), r"fmla\s+v\d+\.4s"),
        (Target("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma"), r"vfmadd.*ymm"),
        (Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f"), r"vfmadd.*zmm"),
    ],
    ids=["neon", "avx2", "avx512"],
)
def test_code_is_generated_at_the_width_of_each_target(target, instruction):
    x = param("float32", [ROWS])
    (loop,) = plan(Program([x], [ops.cast(ops.apply("exp", x), "int32")]), target)
    tiles = [Tile("float32", 6, 2, ragged=True, tabled=True, pattern=rows) for rows in ((), (0, 1, 2, 9, 10, 11))]
    tiles.append(DotTile("float32", 3, 2))
    for function in (emit_kernel(as_call(loop).kernel, target)[0], *(tile.emit(target) for tile in tiles)):
        assert re.search(instruction, assembly(function, target))

    image, slides = param("float32", [1, 4, 20, 20]), [ops.Slide(3, 10, stride=2, before=1)] * 2
    for groups in (1, 4):  # packed patches, and a stencil
        filters = param("float32", [4, 4 // groups, 3, 3])
        (loop,) = plan(
            Program([image, filters], [ops.apply("exp", ops.convolve(image, filters, slides, groups))]), target
        )
        assert re.search(instruction, assembly(emit_kernel(as_call(loop).kernel, target)[0], target))


@pytest.mark.parametrize(
    ("cpu", "features"),
    [
        ("znver3", "+avx2,+fma"),
        ("skylake", "+avx2,+fma"),
        ("znver4", "+avx2,+fma,+avx512f"),
        ("icelake-server", "+avx2,+fma,+avx512f"),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_largest_tiles_keep_their_sums_in_registers(cpu, features, dtype):
    target = Target("x86_64-unknown-linux-gnu", cpu, features)
    shape, kinds = (costs.TILE_ROWS, target.registers // 8), itertools.product((False, True), ("bytes", "panel"))
    tiles = [Tile(dtype, *shape, tabled=tabled, prefetches=prefetches) for tabled, prefetches in kinds]
    for tile in (*tiles, Tile(dtype, *shape, ragged=True), IndirectTile(*shape)):
        code = assembly(tile.emit(target), target)
        assert "vfmadd" in code
        assert not re.search(r"%[yz]mm\d+, -?\d*\(%rsp\)", code)


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda x: x + param("float64", [2, 3]), "float32 and float64"),
        (lambda x: x + param("float32", [4]), "differ"),
        (lambda x: x @ x, "differ"),
        (lambda x: ops.narrow(x, 1, 2, 2), "at most"),
        (lambda x: ops.narrow(x, 1, 1, 0), "no elements"),
        (lambda x: ops.cast(x, "float16"), "not supported"),
        (lambda x: verify(Program([], [x + 1])), "not listed"),
        (lambda x: verify(Program([x], [], checks=[x > 0])), "bool scalar"),
        (lambda x: verify(Program([x], [Value("exp", (x,), (), param("int32", []).type)])), "should have the type"),
    ],
)
def test_malformed_programs_are_refused(build, complaint):
    with pytest.raises(IRError, match=complaint):
        build(param("float32", [2, 3]))


def test_wrong_arguments_are_refused():
    a, b = param("float32", [ROWS]), param("float32", [dim("other")])
    kernel = compile_program(Program([a, b], [a + b]))
    with pytest.raises(TypeError, match="got float64"):
        kernel(normal(3), normal(3, dtype="float64"))
    for lengths in ((3, 4), (0, 0)):
        with pytest.raises(CheckError, match="sizes"):
            kernel(*map(normal, lengths))


def test_a_convolution_takes_in_its_norm_its_residual_and_its_activation():
    image, filters = param("float32", [ROWS, 8, 9, 9]), param("float32", [8, 8, 3, 3])
    variance = param("float32", [8, 1, 1])
    convolved = ops.convolve(image, filters, [ops.Slide(3, 9, before=1)] * 2)
    result = ops.apply("max", convolved * (1 / ops.apply("sqrt", variance)) + image, 0)
    factors, product = plan(Program([image, filters, variance], [result]))
    assert (factors.shape, product.shape) == ((8,), (ROWS, 8, 81))
