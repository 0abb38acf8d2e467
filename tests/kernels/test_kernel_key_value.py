"""Attention over a key-value cache gives what the evaluator gives, behind guard pages, and reads the cache once."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sot_kernels import Program, compile_program, dim, evaluate, ops, param
from sot_kernels.compiler import plan
from sot_kernels.ir.sizes import resolve
from sot_kernels.schedule import costs
from sot_kernels.schedule.bounds import verify_steps
from sot_kernels.schedule.printing import format_steps

KEYS = dim("keys")


def decoder(batch=1, heads=3, rows=3, width=64, new=1, keys=KEYS, keys_first=True, dtype="float32", then=None):
    """Both products of attention, each with an epilogue. `then` makes further outputs from the grown keys."""
    axis = 1 if keys_first else 2

    def cache(length):
        return param(dtype, (batch, length, heads, width) if keys_first else (batch, heads, length, width))

    query, pasts = param(dtype, (batch, heads, rows, width)), [cache(keys), cache(keys)]
    fresh = [cache(new), cache(new)] if new else []
    grown = [ops.concat(pair, axis) for pair in zip(pasts, fresh)] or pasts
    others = then(grown[0]) if then else []
    k, v = (ops.transpose(x, (0, 2, 1, 3)) if keys_first else x for x in grown)
    weights = ops.apply("min", ops.apply("max", query @ ops.transpose(k, (0, 1, 3, 2)), -2), 2)
    return Program([query, *pasts, *fresh], [weights @ v + query, *grown, *others])


def check(fenced, program, target, lengths, team=None, at_end=True):
    compiled = compile_program(program, target, team)
    numbers = np.random.default_rng(0)
    for length in lengths:
        sizes = {"keys": length, "batch": 2}
        verify_steps(plan(program, target), sizes)
        shapes = ([resolve(n, sizes) for n in x.shape] for x in program.params)
        arrays = [fenced(numbers.integers(-3, 4, s).astype(program.params[0].dtype), at_end) for s in shapes]
        wanted = evaluate(program, *arrays, **sizes)
        outputs = [fenced(np.full_like(array, 99), at_end) for array in wanted]
        compiled.run_at([array.ctypes.data for array in (*arrays, *outputs)], sizes)
        for got, want in zip(outputs, wanted, strict=True):
            np.testing.assert_array_equal(got, want)
    return str(compiled)


@settings(max_examples=3, derandomize=True, deadline=None, database=None)
@given(
    batch=st.sampled_from([1, 2, dim("batch")]),
    heads=st.integers(1, 3),
    rows=st.integers(1, 8),
    width=st.sampled_from([16, 64, 80, 128]),
    new=st.integers(0, 3),
    keys_first=st.booleans(),
    dtype=st.sampled_from(["float32", "float64"]),
    at_end=st.booleans(),
)
def test_any_cache_is_read_in_tiles_of_keys(fenced, target, at_end, **shape):
    text = check(fenced, decoder(**shape), target, [1, 15, 16, 131, 300], at_end=at_end)
    assert text.count("KeyTiles") == 2


@pytest.mark.parametrize("keys_first", [True, False])
def test_threads_divide_the_keys_and_stream_the_copy(fenced, team, target, keys_first, monkeypatch):
    monkeypatch.setattr(costs, "least_streamed_copy", lambda *_: 1)
    check(fenced, decoder(keys_first=keys_first), target, [3, 200], team)


def test_a_copy_that_is_not_aligned_is_not_streamed(target):
    program = decoder(keys=700)
    arrays = [np.ones(x.shape, x.dtype) for x in program.params]
    outputs = [np.zeros(x.size + 32, x.dtype) for x in program.outputs]
    outputs = [x[(-x.ctypes.data % 64) // 4 + 1 :][: y.size] for x, y in zip(outputs, program.outputs, strict=True)]
    compiled = compile_program(program, dataclasses.replace(target, l2_bytes=128 << 10))
    compiled.run_at([array.ctypes.data for array in (*arrays, *outputs)], {})
    assert [set(x) for x in outputs] == [{2 * 701 + 1}, {1}, {1}]


def test_the_products_take_over_the_copies():
    assert "loop [192*keys]" not in format_steps(plan(decoder()))


@pytest.mark.parametrize("then", [lambda k: [ops.reduce("add", k, [1])], lambda k: [k * 2]])
def test_a_cache_that_is_read_before_its_product_is_copied_in_time(fenced, target, then):
    check(fenced, decoder(then=then), target, [40])


def test_a_past_that_is_overwritten_is_copied_first(fenced, target):
    query, past, new = params = [param("float32", shape) for shape in ((2, 64), (40, 64), (1, 64))]
    grown, changed = ops.concat([past, new], 0), past + 1
    program = Program(params, [query @ ops.transpose(grown, (1, 0)), grown], {past: changed})
    arrays = [np.ones(x.shape, x.dtype) for x in params]
    scores, cache = compile_program(program, target)(*arrays)
    assert (set(scores.flat), set(cache.flat), set(arrays[1].flat)) == ({64}, {1}, {2})
