"""The kernel of softmax attention against the evaluator, and the corners that it leaves to the separate loops."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sot_kernels import Program, Target, compile_program, dim, evaluate, ops, param
from sot_kernels.autodiff import gradients, split
from sot_kernels.compiler import plan
from sot_kernels.ir.sizes import estimate, resolve
from sot_kernels.schedule.arena import plan_arena
from sot_kernels.schedule.bounds import verify_steps
from sot_kernels.schedule.printing import format_steps

LOWEST = float(np.finfo("float32").min)


def causal(scores):
    return ops.where(ops.positions(scores, 3) <= ops.positions(scores, 2), scores, -np.inf)


def by_hand(x):
    powers = ops.apply("exp", x - ops.reduce("max", x, [3]))
    return powers / ops.reduce("add", powers, [3])


# From the scores and a mask to the weights, and whether the mask has a row for each query.
SOFTMAXES = {
    "bare": (lambda s, _: ops.softmax(s, 3), False),
    "padded": (lambda s, mask: ops.softmax(s * 0.3 + mask, 3, floor=-64), False),
    "masked": (lambda s, mask: ops.softmax(mask + s / 4, 3, floor=-64), True),
    "causal": (lambda s, mask: by_hand(causal(s + 2 * mask)), False),
}
OTHERS = {
    "a high floor": lambda s, _: ops.softmax(s, 3, floor=-3),
    "a scaled mask": lambda s, mask: ops.softmax((s + mask) * 2, 3),
    "a mask that is no floor": lambda s, mask: ops.softmax(ops.where(mask > 0, s, -1e4), 3),
    "squared scores": lambda s, _: ops.softmax(s * s, 3),
    "another total": lambda s, _: ops.apply("exp", s - ops.reduce("max", s, [3])) / ops.reduce("add", s, [3]),
    "scaled weights": lambda s, mask: ops.softmax(s, 3) * mask,
}


def attention(weigh, is_by_query=False, queries=dim("m"), keys=dim("n"), width=20, shared=2):  # noqa: B008
    shapes = [
        (2, queries, 2 * shared, width),
        *[(2, keys, 2, 1, width)] * 2,
        (2, 1, queries if is_by_query else 1, keys),
    ]
    q, k, v, mask = params = [param("float32", shape) for shape in shapes]
    k, v = (ops.reshape(ops.broadcast(x, (2, keys, 2, shared, width)), (2, keys, *q.shape[2:])) for x in (k, v))
    weights = weigh(ops.transpose(q, (0, 2, 1, 3)) @ ops.transpose(k, (0, 2, 3, 1)), mask)
    return Program(params, [ops.transpose(weights @ ops.transpose(v, (0, 2, 1, 3)), (0, 2, 1, 3))])


@functools.cache
def compiled(name, target=None, team=None, **sizes):
    executable = compile_program(attention(*SOFTMAXES[name], **sizes), target, team)
    assert "Flash" in str(executable)
    return executable


def arrays_for(program, sizes, fill=-1e4):
    """The second sequence is padded at its end, and the first at its start."""
    numbers = np.random.default_rng(0)
    *_, mask = arrays = [
        numbers.standard_normal([resolve(n, sizes) for n in x.shape], "float32") for x in program.params
    ]
    mask[1, ..., mask.shape[-1] // 3 + 1 :] = mask[0, ..., 1 : mask.shape[-1] // 2] = fill
    return arrays


def check(fenced, executable, arrays, sizes):
    (expected,) = evaluate(executable.program, *arrays, **sizes)
    arrays = [fenced(x, at_end=True) for x in (*arrays, np.full_like(expected, 99))]
    executable.run_at([x.ctypes.data for x in arrays], sizes)
    np.testing.assert_allclose(arrays[-1], expected, rtol=2e-5, atol=1e-5)
    return arrays[-1]


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    name=st.sampled_from(list(SOFTMAXES)),
    m=st.integers(1, 140),
    n=st.integers(1, 300),
    fill=st.sampled_from([-5, -1e4, LOWEST / 2, -np.inf]),
)
def test_any_lengths_give_the_softmax(fenced, name, m, n, fill):
    executable, sizes = compiled(name), {"m": m, "n": n}
    verify_steps(plan(executable.program), sizes)
    check(fenced, executable, arrays_for(executable.program, sizes, fill), sizes)


def test_each_vector_width_gives_the_softmax(fenced, target):
    executable = compiled("masked", target, queries=70, keys=201, width=9, shared=1)
    check(fenced, executable, arrays_for(executable.program, {}), {})


def test_threads_give_the_same_bits(fenced, team):
    sizes, both = {"m": 150, "n": 100}, (compiled("masked"), compiled("masked", Target.host(), team))
    np.testing.assert_array_equal(*(check(fenced, x, arrays_for(x.program, sizes), sizes) for x in both))


CORNERS = {
    "a masked value is NaN": lambda q, k, v, mask: v[1, -1].fill(np.nan),
    "a masked value is huge": lambda q, k, v, mask: v[1, -1].fill(1e30),
    "a masked key is infinite": lambda q, k, v, mask: k[1, -1].fill(np.inf),
    "a masked key outweighs its mask": lambda q, k, v, mask: k[1, -1].fill(1e6),
    "a query is NaN": lambda q, k, v, mask: q[0, 3].fill(np.nan),
    "the mask is NaN": lambda q, k, v, mask: mask[1, 0, 5, -1:].fill(np.nan),
    "a row is masked by infinities": lambda q, k, v, mask: mask[0, 0, 7].fill(-np.inf),
    "a row is masked by the lowest number": lambda q, k, v, mask: mask[1, 0, 7].fill(LOWEST),
    "one query sees the padding": lambda q, k, v, mask: mask[1, 0, 66, -1:].fill(3),
}


@pytest.mark.parametrize("name", CORNERS)
def test_corners_keep_their_meaning(fenced, name):
    executable, sizes = compiled("masked"), {"m": 67, "n": 300}
    CORNERS[name](*(arrays := arrays_for(executable.program, sizes)))
    check(fenced, executable, arrays, sizes)


@pytest.mark.parametrize("name", OTHERS)
def test_what_is_no_plain_softmax_keeps_its_loops(name):
    assert "Flash" not in format_steps(plan(attention(OTHERS[name])))


def both_passes(queries, keys, shared):
    """The programs of a training step with dropout, and one that does both passes and saves everything."""
    kept = param("bool", (2, 2 * shared, queries, keys))

    def weigh(scores, mask):
        return ops.where(kept, ops.softmax(scores * 0.3 + mask, 3, floor=-64), 0)

    program = attention(weigh, True, queries, keys, 20, shared)
    forward, (result,) = Program([*program.params, kept], program.outputs), program.outputs
    seed = param(*result.type)
    wanted = gradients(result, seed, forward.params[:3])
    parts = split(forward, [wanted], estimate)
    backward = Program([seed, *parts.saved], parts.backwards[0])
    return parts.forward, backward, Program([seed, *forward.params], wanted)


@pytest.mark.parametrize(
    ("lengths", "shared", "is_threaded"),
    [((dim("m"), dim("n")), 2, True), ((270, 301), 1, False)],
    ids=["any", "known"],
)
def test_the_backward_pass_makes_its_scores_again_a_tile_at_a_time(fenced, team, lengths, shared, is_threaded):
    forward, backward, whole = both_passes(*lengths, shared)
    executable = compile_program(backward, team=team if is_threaded else None)
    for sizes in [{"m": 1, "n": 1}, {"m": 50, "n": 67}] if whole.size_names else [{}]:
        seed, *arrays = arrays_for(Program(whole.params[:-1], []), sizes, -9)
        kept = np.random.default_rng(0).random([resolve(n, sizes) for n in whole.params[-1].shape]) < 0.9
        verify_steps(plan(backward), sizes)
        saved = evaluate(forward, *arrays, kept, **sizes)[1:]
        results = executable(*(fenced(x, at_end=True) for x in (seed, *saved)), **sizes)
        for got, want in zip(results, evaluate(whole, seed, *arrays, kept, **sizes), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=3e-5)


@pytest.mark.parametrize("shared", [1, 2])
def test_the_memory_of_training_is_linear_in_the_length(shared):
    def nbytes(program, n):
        steps, saved = plan(program), [x for x in program.outputs if x.dtype != "bool" and x.shape[1] != 1]
        arenas = (plan_arena(steps, role).nbytes(n=n) for role in ("temporary", "scratch"))
        return sum(arenas) + sum(resolve(x.nbytes, {"n": n}) for x in saved)

    for program in both_passes(dim("n"), dim("n"), shared)[:2]:
        assert nbytes(program, 8192) <= 8 * nbytes(program, 1024)
