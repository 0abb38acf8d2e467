"""Experts that may each be skipped, and loops that end on a tensor's value, need few translations."""

import itertools

import numpy as np
import paddle
import pytest

import sot

pytestmark = pytest.mark.filterwarnings("error::sot.TranslationWarning")

EXPERTS = 32


def by_branch(x, chosen, weights):
    total = paddle.zeros_like(x)
    for number, weight in enumerate(weights):
        mine = chosen == number
        if mine.any():
            total[mine] += x[mine] @ weight
    return total


def by_size(x, chosen, weights):
    total = paddle.zeros_like(x)
    for number in range(len(weights)):
        rows = paddle.nonzero(chosen == number)[:, 0]
        if rows.shape[0] == 0:
            continue
        total.index_add_(rows, 0, x[rows] @ weights[number])
    return total


def by_counts(read):
    def mixture(x, chosen, weights):
        ordered, parts, start = x[chosen.argsort()], [], 0
        for number, count in enumerate(read(paddle.bincount(chosen, minlength=len(weights)))):
            if count == 0:
                continue
            parts.append(ordered[start : start + count] @ weights[number])
            start += count
        return paddle.concat(parts)

    return mixture


def by_list(x, chosen, weights):
    for number in paddle.unique(chosen).tolist():
        x = paddle.where((chosen == number)[:, None], x @ weights[number], x)
    return x


def by_item(x, chosen, weights):
    states = [x]
    for _ in range(chosen.max().item() - chosen.min().item() - 16):
        states.append(x := (x @ weights[0]).tanh())
    return paddle.stack(states)


def until(x, chosen, weights):
    states, left = [x], chosen[0]
    while left > 0:
        states.append(x := (x @ weights[0]).tanh())
        left = left - 2
    return paddle.stack(states)


MIXTURES = {
    **{function.__name__: function for function in (by_branch, by_size, by_list, by_item, until)},
    "by_counts_in_a_list": by_counts(lambda counts: counts.tolist()),
    "by_counts_in_an_array": by_counts(lambda counts: counts.numpy()),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_translations_stop_growing(name):
    function, weights = MIXTURES[name], [paddle.randn([4, 4]) / 2 for _ in range(EXPERTS)]
    fast, translations = sot.symbolic_translate(function, backend="replay"), []
    for _ in range(60):
        x, chosen = paddle.randn([20, 4]), paddle.randint(0, EXPERTS, [20])
        np.testing.assert_allclose(fast(x, chosen, weights).numpy(), function(x, chosen, weights).numpy(), 1e-5, 1e-6)
        translations.append(sot.stats().translations)
    assert translations[-1] < EXPERTS and translations[-1] - translations[40] <= 1
    assert not sot.stats().fallbacks


def test_a_loop_that_data_does_not_steer_stays_unrolled():
    def function(x):
        scale = x[0].item()
        for number in range(4):
            x = x * scale if number % 2 else x
        return x

    fast = sot.symbolic_translate(function, backend="replay")
    for dtype in ("float32", "float64", "int32", "int64", "complex64"):
        for _ in range(2):
            assert fast(paddle.full([2], 2, dtype)).tolist() == [8, 8]
    assert sot.stats().cache_hits == sot.stats().translations == 10


def test_a_function_that_counts_tokens_in_python_is_left_to_the_interpreter():
    def repeats(tokens):
        counts = {}
        for row in range(tokens.shape[0]):
            ids = tokens[row].tolist()
            for pair in itertools.pairwise(ids):
                counts[pair] = counts.get(pair, 0) + 1
        return max(counts.values())

    def function(tokens):
        return (tokens * 2).sum() + repeats(tokens % 4)

    fast, translations = sot.symbolic_translate(function, backend="replay"), []
    for length in range(5, 35):
        tokens = paddle.randint(0, 100, [2, length])
        assert fast(tokens).item() == function(tokens).item()
        translations.append(sot.stats().translations)
    assert translations[-1] == translations[15] < 15
    assert not sot.stats().fallbacks
