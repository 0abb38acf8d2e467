"""What is sure to vary is symbolic from the first translation that meets it."""

from collections import OrderedDict, defaultdict

import paddle
import pytest

import sot

SELECTIONS = {
    "masked_select": lambda x: paddle.masked_select(x, x > 0),
    "nonzero": lambda x: paddle.nonzero(x > 0),
    "a mask": lambda x: x[x > 0],
    "a mask on rows": lambda x: x[x[:, 0] > 0],
    "a mask on columns": lambda x: x[:, x[0] > 0],
    "unique": lambda x: paddle.unique(x.astype("int64"), return_counts=True)[1],
    "segments, which breaks": lambda x: paddle.geometric.segment_sum(x, (x[:, 0] > 0).astype("int64").cumsum()),
    "nms": lambda x: paddle.vision.ops.nms(paddle.concat([x[:, :2], x[:, :2] + 1], 1), 0.3),
}


def with_positives(count):
    x = -paddle.ones([9, 9])
    x[:count, :count] = paddle.arange(1, count + 1, dtype="float32")[:, None]
    return x


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_size_that_depends_on_data_is_translated_once(same_as_eager, name):
    def f(x):
        picked = SELECTIONS[name](x) * 2
        return picked + 1, picked.sum()

    stats = same_as_eager(lambda jit: [jit(f)(with_positives(count)) for count in (2, 5, 3, 7)])
    assert (stats.graph_breaks, stats.translations) == ((1, 2) if "breaks" in name else (0, 1))


def test_such_a_size_stays_symbolic_over_later_breaks(same_as_eager):
    def f(x):
        picked = x[x > 0]
        doubled, count = picked * 2, picked.shape[0]
        untouched = paddle.masked_select(x, x < 0)
        sot.psdb.breakgraph()
        sot.psdb.breakgraph()
        return doubled / count, untouched + 1

    stats = same_as_eager(lambda jit: [jit(f)(with_positives(count)) for count in (2, 5, 3, 7)])
    assert (stats.graph_breaks, stats.translations) == (2, 3)


def test_without_dynamic_shapes_it_is_static(same_as_eager):
    def f(x):
        return x[x > 0] * 2

    stats = same_as_eager(lambda jit: [jit(f)(with_positives(count)) for count in (2, 5, 3)], dynamic=False)
    assert stats.translations == 4


def test_a_counter_that_the_first_call_starts(same_as_eager):
    """As Paddle's are, for the names of layers' helpers."""

    def f(counts, x):
        counts["calls"] += 1
        return x + 1

    def scenario(jit):
        counts = defaultdict(int)
        return [jit(f)(counts, paddle.ones([2])) for _ in range(5)], dict(counts)

    assert same_as_eager(scenario).translations == 2


def with_varying_keys(table, first, second):
    before = first in table, table.get(second)
    table[first] = "first"
    table.setdefault(second, "second")
    during = 3 in table, table.get(4.0), len(table), list(table.items())
    return before, during, table.pop(first), second in table, list(table)


@pytest.mark.parametrize("table", [{}, {"name": 0}, {5: "five"}, {6.0: "six"}, {True: "yes"}, OrderedDict({7: 0})])
@pytest.mark.parametrize("is_fresh", [False, True])
def test_keys_that_vary_may_meet_each_other_and_any_that_is_there(same_as_eager, table, is_fresh):
    def f(table, first, second):
        return with_varying_keys(table.copy() if is_fresh else table, first, second)

    def scenario(jit):
        pairs = [(10, 11), (12, 13), (14, 15), (16, 16), *((n, 20) for n in range(8)), *((20, n) for n in range(8))]
        return [(jit(f)(mine := table.copy(), *pair), mine) for pair in pairs]

    with sot.override(max_cache_size=40):
        same_as_eager(scenario, fullgraph=True)


def test_a_new_key_for_each_call_is_translated_twice(same_as_eager):
    def f(table, serial):
        table[serial] = serial + 1
        return list(table.items()), table.pop(serial)

    assert same_as_eager(lambda jit: [jit(f)({-1: 0}, serial) for serial in range(9)]).translations == 2
