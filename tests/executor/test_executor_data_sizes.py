"""Sizes that depend on data stay inside a graph, whether or not they turn out to be 0."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot

COUNTS = [5, 2, 0, 1, 7, 0, 3]


def arguments(count, with_gradient=False):
    numbers = np.random.default_rng(count)
    x = paddle.to_tensor(numbers.normal(size=(8, 4)), "float32", stop_gradient=not with_gradient)
    return x, paddle.to_tensor(numbers.permutation(8) < count)


def observed(function, count, with_gradient):
    x, mask = arguments(count, with_gradient)
    results = paddle.utils.flatten(function(x, mask))
    if losses := [y.sum() for y in results if isinstance(y, paddle.Tensor) and not y.stop_gradient]:
        sum(losses).backward()
    return [*results, x.grad]


def assert_alike(fast, function, counts=COUNTS, with_gradient=False):
    for count in counts:
        for got, want in zip(*(observed(f, count, with_gradient) for f in (fast, function)), strict=True):
            assert type(got) is type(want)
            if isinstance(want, paddle.Tensor):
                assert (got.shape, got.dtype, got.stop_gradient) == (want.shape, want.dtype, want.stop_gradient)
                np.testing.assert_allclose(got.numpy(), want.numpy(), 1e-5, 1e-6)
            else:
                assert got == want


def positives(x, mask):
    boxes = paddle.masked_select(x.tanh(), mask.unsqueeze(-1).expand([-1, 4])).reshape([-1, 4])
    return (boxes - x[mask] * 2).abs().sum(), boxes


def tokens(x, mask):
    (rows,) = paddle.where(mask)
    return paddle.zeros_like(x).index_add(rows.reshape([-1]), 0, F.silu(x[rows.reshape([-1])] @ x[:4]))


def sizes(x, mask):
    kept = x[mask]
    return kept.shape[0] * 2 + x.shape[1], [paddle.nonzero(~mask).shape], paddle.ones([kept.shape[0], 2]).sum()


def distinct(x, mask):
    ids = mask.astype("int64").cumsum()
    values, inverse, counts = paddle.unique(ids, return_inverse=True, return_counts=True)
    return (values * counts)[inverse], paddle.unique_consecutive(ids) + 1, paddle.bincount(ids) * 2


def columns(x, mask):
    return x.T.contiguous()[..., mask] + 1, x[x > 0].exp()


@pytest.mark.parametrize("backend", ["native", "pir"])
@pytest.mark.parametrize("function", [positives, tokens, sizes, distinct, columns])
def test_one_graph_serves_every_count(function, backend):
    assert_alike(sot.symbolic_translate(function, fullgraph=True, backend=backend), function)
    assert (sot.stats().translations, sot.stats().cache_hits) == (1, len(COUNTS) - 1)


@pytest.mark.parametrize("function", [positives, tokens])
def test_gradients(function):
    assert_alike(sot.symbolic_translate(function, fullgraph=True), function, with_gradient=True)
    assert sot.stats().translations == 1


def views(x, mask):
    found = paddle.nonzero(mask)[:, 0].reshape([-1, 1])
    return found, found.shape, found[1:].shape


@pytest.mark.parametrize("function", [positives, tokens, sizes, views])
@pytest.mark.parametrize("first", [0, 1])
def test_a_first_call_that_selects_little_says_nothing_about_later_ones(function, first):
    fast = sot.symbolic_translate(function, fullgraph=True)
    assert_alike(fast, function, [first, first, 3, 4, 1, 0, 2][: 4 if function is views else 7], with_gradient=True)
    assert sot.stats().translations <= 2


def test_a_branch_on_such_a_size_breaks_the_graph_once():
    def function(x, mask):
        kept = x[mask]
        return kept.max() / kept.shape[0] if kept.shape[0] else x.sum()

    assert_alike(sot.symbolic_translate(function), function)
    assert (sot.stats().translations, sot.stats().fallbacks) == (3, 0)
    assert [found.id for found in sot.explain(function)(*arguments(3)).breaks] == ["data-dependent-shape"]


def test_paddles_own_tests_for_an_empty_tensor_are_bets():
    def function(x, mask):
        labels = x.argmax(1)
        return F.cross_entropy(x[mask], labels[mask]), paddle.unique(labels[mask]), x[mask].std()

    assert_alike(sot.symbolic_translate(function, fullgraph=True), function, [5, 2, 7, 1], with_gradient=True)
    assert sot.stats().translations == 1
    fast = sot.symbolic_translate(lambda x, mask: function(x, mask)[:2])
    assert_alike(fast, lambda x, mask: function(x, mask)[:2], [3, 0, 3, 0, 0, 4, 0, 2, 0, 5])


def test_bets_that_keep_being_lost_end_in_a_break():
    def function(x, mask):
        return x[mask][1:4] * 2, x[mask][2:]

    fast = sot.symbolic_translate(function)
    assert_alike(fast, function, [6, 1, 1, 6, 6, 2, 2, 1, 6, 2])
    assert_alike(fast, function, [1, 2, 6] * 3)
    before = sot.stats().translations
    assert_alike(fast, function, [1, 2, 6])
    assert sot.stats().translations == before


def test_sizes_that_no_longer_agree_raise_paddles_error_after_one_write():
    def function(x, mask, total):
        total.add_(paddle.ones([1]))
        return x[mask] + x[:3]

    fast, total = sot.symbolic_translate(function), paddle.zeros([1])
    for _ in range(3):
        fast(*arguments(3), total)
    with pytest.raises(ValueError, match="Broadcast"):
        fast(*arguments(2), total)
    assert total.item() == 4


def test_a_lost_bet_shows_no_tensor_twice_to_hooks_on_saved_tensors():
    def function(x, mask):
        return x.tanh()[mask][1:4].exp()

    def packed(function, count):
        shapes = []
        with paddle.autograd.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
            function(*arguments(count, with_gradient=True))
        return shapes

    fast = sot.symbolic_translate(function)
    fast(*arguments(6, with_gradient=True))
    for count in (6, 6, 2, 0, 6):
        assert packed(fast, count) == packed(function, count)
