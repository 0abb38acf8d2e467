"""A recurrence, and its gradient, are those of the same loop written out."""

import dataclasses

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from sot_kernels import IRError, Program, Target, compile_program, dim, evaluate, ops, param
from sot_kernels.autodiff import gradients
from sot_kernels.compiler import plan
from sot_kernels.schedule.bounds import verify_steps


def simple(state, product, x):
    return [ops.apply("tanh", product[0] + x[0])]


def lstm(state, product, x):
    """Its last part is read by no turn, but by its derivative."""
    i, f, candidate, o = (a + b for a, b in zip(product, x))
    c = ops.sigmoid(f) * state[1] + ops.sigmoid(i) * ops.apply("tanh", candidate)
    return [ops.sigmoid(o) * ops.apply("tanh", c), c, f]


def gated(state, product, x):
    """Its input and its product have different gradients, as in a GRU."""
    gate = ops.sigmoid(x[0])
    return [gate * state[0] + (1 - gate) * ops.apply("tanh", product[0])]


PARTS = {simple: (1, 1), lstm: (3, 4), gated: (1, 1)}  # of the state and of the product


def parts(x, width):
    return [ops.narrow(x, 1, start, width) for start in range(0, x.shape[1], width)]


def unrolled(cell, initial, weights, xs, reverse):
    states, width, order = [initial], initial[0].shape[1], slice(None, None, -1 if reverse else 1)
    for turn in range(xs.shape[0])[order]:
        x = ops.reshape(ops.narrow(xs, 0, turn, 1), xs.shape[1:])
        states.append(cell(states[-1], parts(states[-1][0] @ weights, width), parts(x, width)))
    return [ops.concat([ops.reshape(x, (1, *x.shape)) for x in part], 0) for part in zip(*states[order])]


def both_passes(loop, cell, turns, rows, hidden):
    """Both directions. The weights are transposed and the sequence has its batch first, so neither is dense."""
    width, gates = (hidden * count for count in PARTS[cell])
    shapes = (rows, width), (gates, hidden), (rows, turns, gates), (turns + 1, rows, width + hidden)
    initial, weights, xs, g = params = [param("float32", shape) for shape in shapes]
    operands = parts(initial, hidden), ops.transpose(weights, (1, 0)), ops.transpose(xs, (1, 0, 2))
    states = ops.concat([*loop(cell, *operands, reverse=False), loop(cell, *operands, reverse=True)[0]], 2)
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


@settings(max_examples=3, phases=[Phase.generate], derandomize=True, deadline=None, database=None)
@given(
    cell=st.sampled_from(list(PARTS)),
    turns=st.sampled_from([2, 5]),
    rows=st.sampled_from([1, 7, 26]),
    hidden=st.sampled_from([1, 5, 24]),
    is_symbolic=st.booleans(),
)
def test_a_recurrence_is_its_turns_written_out(fenced, target, cell, turns, rows, hidden, is_symbolic):
    sizes = (dim("turns"), dim("rows")) if is_symbolic else (turns, rows)
    check(fenced, compile_program(both_passes(ops.recurrence, cell, *sizes, hidden), target), cell, turns, rows, hidden)


def test_threads_give_the_same_bits_whether_they_divide_rows_or_turns(fenced, team):
    both = both_passes(ops.recurrence, lstm, dim("turns"), dim("rows"), 192)
    program, numbers = Program(both.params, both.outputs[:1]), np.random.default_rng(0)
    alone, divided = compile_program(program), compile_program(program, team=team)
    for rows in (1, 40):
        shapes = [x.shape for x in both_passes(unrolled, lstm, 3, rows, 192).params]
        arrays = [fenced(numbers.standard_normal(shape, "float32") / 8, at_end=True) for shape in shapes]
        np.testing.assert_array_equal(found := divided(*arrays), alone(*arrays))
        np.testing.assert_allclose(found, evaluate(program, *arrays), atol=1e-5)


def test_weights_that_crowd_the_cache_are_read_in_alternate_directions(fenced):
    small = dataclasses.replace(Target.host(), l2_bytes=16 << 10)
    compiled = compile_program(both_passes(ops.recurrence, lstm, 5, 2, 64), small)
    assert "floordiv" in str(compiled)
    check(fenced, compiled, lstm, 5, 2, 64)


@pytest.mark.parametrize(
    ("cell", "complaint"),
    [(lambda *_: [], "the next state"), (lambda state, *_: [ops.reshape(state[0], [1])], "elementwise")],
)
def test_a_malformed_cell_is_refused(cell, complaint):
    initial, weights, xs = (param("float32", shape) for shape in ((2, 3), (3, 3), (4, 2, 3)))
    with pytest.raises(IRError, match=complaint):
        ops.recurrence(cell, [initial], weights, xs)
