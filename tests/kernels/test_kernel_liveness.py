"""The turns of an unrolled loop are never alive together: more turns need no more memory."""

import functools
import operator

import numpy as np
import pytest

from sot_kernels import Program, compile_program, dim, evaluate, ops, param
from sot_kernels.autodiff import gradients
from sot_kernels.compiler import plan
from sot_kernels.schedule.arena import plan_arena

WIDE, NARROW = 2048, 8


def added(terms):
    return functools.reduce(operator.add, terms)


def attention(chunks, w):
    return ops.concat([ops.softmax(x @ w, 1) @ ops.transpose(w, (1, 0)) for x in chunks], 0)


def running_sum_of_products(chunks, w):
    return added(x @ w for x in chunks)


def running_sum_of_activations(chunks, w):
    return added(ops.apply("tanh", x @ w) * 0.5 for x in chunks)


def running_maximum(chunks, w):
    return functools.reduce(functools.partial(ops.apply, "max"), (x @ w for x in chunks))


def loss_over_a_vocabulary(chunks, w):
    return added(ops.narrow(ops.log_softmax(x @ w, 1), 1, 3, 1) for x in chunks)


def stacked_columns(chunks, w):
    return ops.concat([ops.narrow(ops.cumsum(x @ w, 1), 1, 5, 2) * 2 for x in chunks], 1)


def accumulated_gradients(chunks, w):
    def gradient(x):
        hidden = ops.apply("tanh", x @ w)
        return gradients(hidden, hidden, [w])[0]

    return added(map(gradient, chunks))


def sweep_of_one_input(chunks, w):
    """Every turn reads the same tensor in a loop of the same shape, which invites fusion."""
    shared = chunks[0] @ w
    powers = (ops.apply("exp", shared * (turn / 64)) for turn in range(len(chunks)))
    return ops.concat([x @ ops.transpose(w, (1, 0)) for x in powers], 0)


def two_visits(chunks, w):
    """The second visit computes each chunk again, which invites sharing."""
    top = functools.reduce(functools.partial(ops.apply, "max"), (ops.reduce("max", x @ w, [0, 1]) for x in chunks))
    return added(ops.total(ops.apply("exp", x @ w - top), [1]) for x in chunks)


def tiles_of_an_image(chunks, w):
    rows, filters = chunks[0].shape[0], ops.reshape(ops.narrow(w, 1, 0, 9 * 32), (256, 1, 3, 3))
    slides = [ops.Slide(3, rows, before=1), ops.Slide(3, NARROW, before=1)]
    result = ops.const(0, "float32", (len(chunks), 1, rows, NARROW))
    for turn, x in enumerate(chunks):
        features = ops.apply("max", ops.convolve(ops.reshape(x, (1, 1, *x.shape)), filters, slides), 0)
        tile = ops.convolve(features, ops.reshape(filters, (1, 256, 3, 3)), slides)
        result = ops.update(result, [ops.Span(turn, 1), *(ops.Span(0, n) for n in tile.shape[1:])], tile)
    return result


def growing_prefixes(chunks, w):
    """No two turns have sizes in proportion."""
    rows = chunks[0].shape[0]
    parts = (ops.narrow(x, 0, 0, rows - turn) for turn, x in enumerate(chunks))
    return added(ops.reduce("max", ops.cumsum(x @ w, 0), [0]) for x in parts)


LOOPS = [
    attention,
    running_sum_of_products,
    running_sum_of_activations,
    running_maximum,
    loss_over_a_vocabulary,
    stacked_columns,
    accumulated_gradients,
    sweep_of_one_input,
    two_visits,
    tiles_of_an_image,
    growing_prefixes,
]


def unrolled(loop, turns, rows):
    x, w = param("float32", [turns * rows, NARROW]), param("float32", [NARROW, WIDE])
    return Program([x, w], [loop([ops.narrow(x, 0, turn * rows, rows) for turn in range(turns)], w)])


@pytest.mark.parametrize("rows", [512, dim("rows")], ids=["constant", "symbolic"])
@pytest.mark.parametrize("loop", LOOPS)
def test_more_turns_need_no_more_memory(loop, rows):
    few, many = (plan_arena(plan(unrolled(loop, turns, rows))).nbytes(rows=512) for turns in (20, 44))
    chunk = 512 * WIDE * 4
    assert many <= few + chunk // 4
    assert many <= 6 * chunk


@pytest.mark.parametrize("rows", [512, dim("rows")], ids=["constant", "symbolic"])
def test_a_running_sum_is_added_to_in_place(rows):
    assert plan_arena(plan(unrolled(running_sum_of_products, 8, rows))).nbytes(rows=512) == 512 * WIDE * 4


@pytest.mark.parametrize("loop", [attention, running_sum_of_activations, two_visits, growing_prefixes])
def test_turns_that_share_memory_give_the_right_answer(loop):
    program, numbers = unrolled(loop, 3, dim("rows")), np.random.default_rng(0)
    arrays = [numbers.standard_normal(shape, "float32") / 4 for shape in ((3 * 20, NARROW), (NARROW, WIDE))]
    (got,), (want,) = compile_program(program)(*arrays, rows=20), evaluate(program, *arrays, rows=20)
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
