"""A recurrence, and its gradient, are those of the same loop written out."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sot_kernels import IRError, Program, compile_program, dim, evaluate, ops, param
from sot_kernels.autodiff import gradients
from sot_kernels.compiler import plan
from sot_kernels.schedule.bounds import verify_steps


def simple(state, product, x):
    return ops.apply("tanh", product + x)


def lstm(state, product, x):
    hidden, gates = state.shape[1] // 2, product + x
    i, f, candidate, o = (ops.narrow(gates, 1, k * hidden, hidden) for k in range(4))
    c = ops.sigmoid(f) * ops.narrow(state, 1, hidden, hidden) + ops.sigmoid(i) * ops.apply("tanh", candidate)
    return ops.concat([ops.sigmoid(o) * ops.apply("tanh", c), c], 1)


def gated(state, product, x):
    """Its input and its product have different gradients, as in a GRU."""
    gate = ops.sigmoid(x)
    return gate * state + (1 - gate) * ops.apply("tanh", product)


WIDTHS = {simple: (1, 1), lstm: (2, 4), gated: (1, 1)}  # of the state and of the gates, in hidden sizes


def unrolled(cell, initial, weights, xs):
    states = [initial]
    for turn in range(xs.shape[0]):
        x = ops.reshape(ops.narrow(xs, 0, turn, 1), xs.shape[1:])
        states.append(cell(states[-1], ops.narrow(states[-1], 1, 0, weights.shape[0]) @ weights, x))
    return ops.concat([ops.reshape(state, (1, *state.shape)) for state in states], 0)


def both_passes(loop, cell, turns, rows, hidden):
    """The weights are transposed and the sequence has its batch first, so neither is dense."""
    width, gates = (hidden * count for count in WIDTHS[cell])
    shapes = (rows, width), (gates, hidden), (rows, turns, gates), (turns + 1, rows, width)
    initial, weights, xs, g = params = [param("float32", shape) for shape in shapes]
    states = loop(cell, initial, ops.transpose(weights, (1, 0)), ops.transpose(xs, (1, 0, 2)))
    return Program(params, [states, *gradients(states, g, params[:3])])


def check(fenced, compiled, cell, turns, rows, hidden):
    reference, numbers = both_passes(unrolled, cell, turns, rows, hidden), np.random.default_rng(0)
    arrays = [fenced(numbers.standard_normal(x.shape, "float32") / 8, at_end=True) for x in reference.params]
    sizes = {"turns": turns, "rows": rows}
    verify_steps(plan(compiled.program), sizes)
    wanted, results = evaluate(reference, *arrays), compiled(*arrays, **sizes)
    for found in (results, evaluate(compiled.program, *arrays, **sizes)):
        for got, want in zip(found, wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    return results


@settings(max_examples=2, derandomize=True, deadline=None, database=None)
@given(
    cell=st.sampled_from(list(WIDTHS)),
    turns=st.sampled_from([1, 4]),
    rows=st.sampled_from([1, 7]),
    hidden=st.sampled_from([1, 5, 24]),
    is_symbolic=st.booleans(),
)
def test_a_recurrence_is_its_turns_written_out(fenced, target, cell, turns, rows, hidden, is_symbolic):
    sizes = (dim("turns"), dim("rows")) if is_symbolic else (turns, rows)
    check(fenced, compile_program(both_passes(ops.recurrence, cell, *sizes, hidden), target), cell, turns, rows, hidden)


def test_threads_divide_each_turn_and_give_the_same_bits(fenced, team):
    program = both_passes(ops.recurrence, lstm, dim("turns"), dim("rows"), 136)
    alone, divided = compile_program(program), compile_program(program, team=team)
    for rows in (1, 40):
        pairs = zip(*(check(fenced, compiled, lstm, 3, rows, 136) for compiled in (alone, divided)), strict=True)
        assert all(np.array_equal(*pair) for pair in pairs)


def test_a_cell_must_keep_the_shape_of_its_state():
    initial, weights, xs = (param("float32", shape) for shape in ((2, 3), (3, 5), (4, 2, 5)))
    with pytest.raises(IRError, match="shape of the state"):
        ops.recurrence(simple, initial, weights, xs)
