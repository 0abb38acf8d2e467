"""Views, in-place updates and overlapping arguments leave the same memory and versions as eager code."""

import random

import numpy as np
import paddle
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import sot
from sot_executor.backends.native.planning import plan


def block(*shape):
    return paddle.to_tensor(np.random.default_rng(shape).integers(-4, 5, shape).astype("float32"))


def writes_to_the_argument(x):
    before = x * 2
    x[0] = 1.0
    x[1:, ::2] = before[:2, :2]
    x[-1, 1] += 5
    return before, x.sum(axis=0)


def writes_through_views(x):
    base = x * 2
    column = base[:, 1]
    base.reshape([-1])[5] = 100.0
    column.scale_(3.0)
    base.detach().unsqueeze(0).clip_(-2.0, 50.0)
    return base, column, column + 1


def masks_and_fills(x):
    y, z = x.clone(), x.clone()
    y[y < 0] = 0.5
    z[1].fill_(2.0)
    return y, z, x.exp_().sqrt_()


def returns_views(x):
    y = x + 1
    return x[1], x.T, x.reshape([-1]), y[:, 1:], y.unbind(0), (x * 2).reshape([2, 6]), (x * 3).T, x + 1


@pytest.mark.parametrize("function", [writes_to_the_argument, writes_through_views, masks_and_fills, returns_views])
def test_one_region_does_it_all(compiled, function):
    subject = compiled(function)
    assert subject.check(lambda: [block(3, 4)]) == 1
    assert subject.replayed == []


def test_arguments_that_overlap_are_replayed(compiled):
    def function(a, b):
        a.scale_(3.0)
        return b + 1

    def overlapping():
        x = block(5)
        return x[:4], x[1:]

    subject = compiled(function)
    assert subject.check(lambda: [block(4), block(4)]) == 1
    assert subject.check(overlapping) == 0


def test_an_operand_that_overlaps_its_target_keeps_paddles_order(compiled):
    def function(x):
        y = x + 1
        y[1:].add_(y[:-1])
        y[::-1] = y
        return y * 2

    assert compiled(function).check(lambda: [block(6)]) >= 1


def test_strided_arguments_are_read_natively_and_written_by_paddle(compiled):
    def strided():
        return [block(8, 6)[::2, ::2].T]

    assert compiled(lambda x: (x * 2, x[1], x.reshape([-1]))).check(strided) == 1
    assert compiled(writes_to_the_argument).check(strided) == 0


def test_a_crop_of_a_strided_argument_is_compiled(compiled):
    subject = compiled(lambda x: x.T[:2, :3] * 2)
    assert subject.check(lambda: [block(128, 128).T]) == 1
    assert subject.replayed == []


def test_a_write_through_views_updates_only_its_window():
    def append(cache, key):
        cache[1][:, 5:6] = key

    (graph,) = sot.explain(append)(paddle.zeros([2, 3, 64, 4]), paddle.ones([3, 1, 4])).graphs
    (region,) = plan(graph)
    assert [value.operands[1].shape for value in region.program.body if value.op == "update"] == [(1, 3, 1, 4)]


def test_a_bad_index_raises_before_anything_is_written_twice(compiled):
    def function(table, ids, total):
        total.add_(paddle.nn.functional.embedding(ids, table).sum())

    fast, total = compiled(function).fast, paddle.zeros([])
    for _ in range(2):
        fast(paddle.ones([3, 2]), paddle.to_tensor([0, 2]), total)
    with pytest.raises(ValueError, match="embedding"):
        fast(paddle.ones([3, 2]), paddle.to_tensor([0, 3]), total)
    assert total.item() == 8


# Each step works on tensors of four by four, and may add one to those in play.
STEPS = [
    "{a} + {b}",
    "paddle.maximum({a}, {b}) - 1",
    "({a} @ {b}).clip(-5.0, 5.0)",
    "{a} - {b}.max(axis=1, keepdim=True)",
    "{a}.T",
    "{a}[::-1]",
    "{a}[:]",
    "{a}.reshape([2, 8]).reshape([4, 4])",
    "{a}.unsqueeze(0).squeeze(0)",
    "{a}.flatten().reshape([4, 4])",
    "{a}.detach()",
    "{a}.clone()",
    "{a}.cumsum(0)",
    "paddle.concat([{a}[2:], {b}[:2]])",
    "{a}.add_({b})",
    "{a}.scale_(-1.0)",
    "{a}[1:3].subtract_({b}[:2] + 1).tile([2, 1])",
    "{a}[:, 1].scale_(2.0) + {b}",
    "{a}; {a}[1] = {b}[:, 2]",
    "{a}; {a}[1:, :2] = {b}[:3, 2:] * 2",
    "{a}; {a}[:, ::2] = 3.0",
    "{a}; {a}[1:][::2, None][1:, :, 1:3] = 5.0",
    "{a}; {a}.T[2][1:] = {b}[0, :3] + 1",
]


def check_random_graph(compiled, rng):
    lines, count = ["def function(t0, t1):"], rng.randint(3, 11)
    for new in range(2, count):
        lines.append(
            f"    t{new} = " + rng.choice(STEPS).format(a=f"t{rng.randrange(new)}", b=f"t{rng.randrange(new)}")
        )
    lines.append(f"    return t{count - 1}, t{rng.randrange(count)}, t{rng.randrange(count)} + 1")
    print(source := "\n".join(lines))
    scope = {"paddle": paddle}
    exec(source, scope)
    compiled(scope["function"]).check(lambda: [block(4, 4), block(2, 8).reshape([4, 4])], atol=1e-6)


@settings(max_examples=50, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(seed=st.integers(0, 2**32))
def test_random_graphs_match_eager(compiled, seed):
    check_random_graph(compiled, random.Random(seed))
