"""Winograd's inner product rounds like the direct way, and takes that way wherever the difference would show."""

import dataclasses
import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sot_kernels import Program, Target, adders, compile_program, dim, ops, param
from sot_kernels.schedule import costs, products

HOST = Target.host()
pytestmark = pytest.mark.skipif(HOST.vector_bytes < 64, reason="it needs AVX-512")


def compiled(program, is_paired=True, team=None):
    """With small blocks, on any core that has the instructions."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(costs, "PAIRED_ROW_BLOCK", 42)
        patch.setattr(costs, "WORTH_PAIRING", (24, 96, 96))
        patch.setattr(costs, "ROWS_FOR_TURNING", 0)
        patch.setattr(products, "spare_sizes", lambda _: [0, 0, 0])  # whatever the sizes are when it runs
        patch.setattr(costs, "PAIRED_COLUMN_BLOCK", 96)
        target = dataclasses.replace(HOST, l2_bytes=128 << 10, has_idle_adders=is_paired)
        executable = compile_program(program, target, team)
        assert ("Paired" in str(executable)) == is_paired
    return executable


@functools.cache
def product(sizes=(dim("m"), dim("k"), dim("n")), turned=(False, False), is_paired=True, team=None):  # noqa: B008
    rows, depth, columns = sizes
    shapes = [(rows, depth), (depth, columns)]
    params = [param("float32", shape[:: -1 if turn else 1]) for shape, turn in zip(shapes, turned, strict=True)]
    left, right = (ops.transpose(x, (1, 0)) if turn else x for x, turn in zip(params, turned, strict=True))
    return compiled(Program(params, [left @ right * 2]), is_paired, team)


def operands(rows=50, depth=400, columns=110, seed=0):
    numbers = np.random.default_rng(seed)
    return numbers.standard_normal((rows, depth), "float32"), numbers.standard_normal((depth, columns), "float32")


def errors(result, a, b):
    """Relative to the size of each sum's terms, which is what the direct way's error follows."""
    a, b = a.astype("float64"), b.astype("float64")
    return np.abs(result / 2 - a @ b) / np.maximum(np.sqrt(a**2 @ b**2), 1e-300)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    sizes=st.tuples(st.integers(1, 100), st.integers(1, 400), st.integers(1, 210)),
    turned=st.sampled_from([(False, False), (True, True), (False, True), (True, False)]),
    has_outlier=st.booleans(),
    at_end=st.booleans(),
)
def test_any_sizes_stay_inside_their_buffers(fenced, sizes, turned, has_outlier, at_end):
    a, b = operands(*sizes)
    a[-1, -1] *= 1 + 1e4 * has_outlier
    arrays = [fenced(x.T if turn else x, at_end) for x, turn in zip((a, b), turned, strict=True)]
    result = fenced(np.full(sizes[::2], np.nan, "float32"), at_end)
    product(turned=turned).run_at([x.ctypes.data for x in (*arrays, result)], dict(zip("mkn", sizes, strict=True)))
    assert errors(result, a, b).max() < (2e-5 if sizes[1] >= 32 else 1e-3)


@pytest.mark.parametrize("sizes", [(35, 96, 96), (61, 333, 117), (48, 100, 130)])
def test_known_sizes_give_the_same_sums(fenced, sizes):
    a, b = (fenced(x, at_end=True) for x in operands(*sizes))
    assert errors(product(sizes)(a, b)[0], a, b).max() < 1e-5


@pytest.mark.parametrize("sizes", [(50, 300, 200), (200, 100, 110)], ids=["by panels", "by rows"])
def test_threads_give_the_same_bits(team, sizes):
    a, b = operands(*sizes)
    a[7, 9] = 1e6
    np.testing.assert_array_equal(product(team=team)(a, b)[0], product()(a, b)[0])


def spread(count, decades):
    return np.logspace(-decades, decades, count, dtype="float32")


ORDINARY = {
    "normal": lambda a, b: (a, b),
    "positive": lambda a, b: (np.abs(a), np.abs(b)),
    "rectified": lambda a, b: (np.maximum(a, 0), b),
    "rows and columns of any scale": lambda a, b: (a * spread(len(a), 9)[:, None], b * spread(b.shape[1], 9)),
    "rows of zeros": lambda a, b: (a * (np.arange(len(a)) % 20 > 12)[:, None], b),
    "weights with short mantissas": lambda a, b: (a, b.astype("float16").astype("float32")),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_operands_are_paired_and_round_like_the_direct_way(name):
    a, b = ORDINARY[name](*operands())
    paired, direct = (product(is_paired=way)(a, b)[0] for way in (True, False))
    assert np.mean(paired[direct != 0] != direct[direct != 0]) > 0.5
    assert errors(paired, a, b).mean() < 2 * errors(direct, a, b).mean()
    assert not np.signbit(paired[direct == 0]).any()


def changed(x, place, value):
    x[place] = value
    return x


def in_units(a, b, factor):
    units = np.where(np.arange(len(b)) % 3, 1, factor).astype("float32")
    return a * units, b / units[:, None]


UNSUITABLE = {
    "infinite rows": lambda a, b: (changed(a, np.s_[::2, ::50], np.inf), b),
    "NaN columns": lambda a, b: (a, changed(b, np.s_[::50, ::40], np.nan)),
    "zeros meet infinities": lambda a, b: (a * 0, changed(b, np.s_[::50, ::40], np.inf)),
    "whole numbers": lambda a, b: (np.rint(a * 30), np.rint(b * 90)),
    "a diagonal": lambda a, b: (a, b * np.eye(*b.shape, dtype="float32")),
    "one in each row": lambda a, b: (a * np.eye(*a.shape, 200, dtype="float32"), b),
    "outliers": lambda a, b: (changed(a, np.s_[:, ::50], 1e7) * (np.arange(400) % 50 == 0) + a * 1e-3, b),
    "features in other units": lambda a, b: in_units(a, b, 100),
    "huge": lambda a, b: (a * 1e25, b * 1e13),
    "tiny": lambda a, b: (a * 1e-30, b * 1e-12),
    "columns that start small": lambda a, b: (
        a,
        b * np.where(np.arange(400) % 30 < 25, 1e-11, 1e27).astype("f")[:, None],
    ),
    "disjoint": lambda a, b: (changed(a, np.s_[::2, ::2], 0), changed(b, np.s_[1::2, ::5], 0)),
}


@pytest.mark.parametrize("name", UNSUITABLE)
def test_other_operands_are_as_exact_as_the_direct_way(name):
    with np.errstate(all="ignore"):
        a, b = UNSUITABLE[name](*operands())
        paired, direct = (product(is_paired=way)(a, b)[0] for way in (True, False))
        ours, theirs = errors(paired, a, b), errors(direct, a, b)
    if name != "huge":  # which sums overflow depends on their order
        np.testing.assert_array_equal(np.isnan(paired), np.isnan(direct))
        np.testing.assert_array_equal(paired[np.isinf(direct)], direct[np.isinf(direct)])
    np.testing.assert_array_equal(paired == 0, direct == 0)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    assert ours[finite].sum() <= 2 * theirs[finite].sum()
    assert ours[finite].max(initial=0) <= 3 * theirs[finite].max(initial=0)


def test_a_size_that_turns_out_small_takes_the_direct_way(monkeypatch):
    monkeypatch.setattr(costs, "WORTH_PAIRING", (24, 96, 96))
    a, b = params = [param("float32", shape) for shape in ((50, dim("k")), (dim("k"), 110))]
    executable = compile_program(Program(params, [a @ b * 2]), dataclasses.replace(HOST, has_idle_adders=True))
    for depth, is_direct in ((20, True), (100, False)):
        arrays = operands(depth=depth)
        assert np.array_equal(executable(*arrays)[0], product(is_paired=False)(*arrays)[0]) == is_direct


def test_the_adders_are_judged_alike_every_time():
    assert {adders.has_idle_adders.__wrapped__() for _ in range(10)} == {HOST.has_idle_adders}
