"""Containers that a call fills and then replaces."""

import copy
import gc
from types import SimpleNamespace

import paddle
import pytest

import sot

MEMO = {}


class Memo:
    def __init__(self):
        self.seen = {}


def outputs_of_the_graph(function, *args):
    explained = sot.explain(function)
    for _ in range(3):
        report = explained(*args)
    (graph,) = report.graphs
    return len(graph.outputs)


def fill_and_replace(memo, x):
    memo.seen[x] = y = x * 2
    total = memo.seen[x] + y
    memo.seen = {}
    return total


def with_a_list(memo, x):
    memo.rows.append(x * 2)
    memo.rows.extend([x * 3])
    total = sum(memo.rows)
    memo.rows = []
    return total


def with_one_in_another(memo, x):
    memo.rows.append(x * 2)
    memo.seen["rows"] = memo.rows
    total = memo.seen["rows"][0] + 1
    memo.seen, memo.rows = {}, []
    return total


def with_a_global(_, x):
    global MEMO  # noqa: PLW0603
    MEMO["double"] = x * 2
    total = MEMO["double"] + 1
    MEMO = {}
    return total


def new_memo():
    memo = Memo()
    memo.rows = []
    return memo


@pytest.mark.parametrize("function", [fill_and_replace, with_a_list, with_one_in_another, with_a_global])
def test_what_nobody_can_see_stays_in_the_graph(same_as_eager, function):
    gc.disable()  # a translation must not leave the new container to the collector
    try:
        assert outputs_of_the_graph(function, new_memo(), paddle.ones([2])) == 1
    finally:
        gc.enable()
    same_as_eager(lambda jit: [(jit(function)(m := new_memo(), paddle.rand([2])), vars(m)) for _ in range(3)])


@pytest.mark.parametrize("strict", [False, True])
def test_whoever_holds_the_container_sees_it_filled(same_as_eager, strict):
    def scenario(jit):
        memo, f, seen = Memo(), jit(fill_and_replace), []
        for holds in (False, False, True, True, False, True):
            held = memo.seen if holds else {}
            seen += [f(memo, paddle.rand([2])), list(held.values())]
        return seen

    with sot.override(enable_strict_guard_check=strict):
        assert same_as_eager(scenario).translations == 2


ESCAPES = {
    "returned": lambda memo: memo.seen,
    "a method": lambda memo: memo.seen.values,
    "a view": lambda memo: memo.seen.values(),
    "a copy of its holder": lambda memo: vars(memo).copy(),
    "a copy of its owner": copy.copy,
    "another owner": lambda memo: SimpleNamespace(**vars(memo)),
}


def contents(escaped):
    if isinstance(escaped, (Memo, SimpleNamespace)):
        escaped = escaped.seen
    if isinstance(escaped, dict):
        escaped = escaped.get("seen", escaped).values()
    return list(escaped() if callable(escaped) else escaped)


@pytest.mark.parametrize("name", ESCAPES)
def test_a_container_that_escapes_is_filled(same_as_eager, name):
    def f(memo, x):
        memo.seen["double"] = x * 2
        escaped = ESCAPES[name](memo)
        memo.seen = {}
        return escaped

    same_as_eager(lambda jit: [contents(jit(f)(Memo(), paddle.rand([2]))) for _ in range(3)])


def test_a_container_that_outlives_a_break_or_an_error_is_filled(same_as_eager):
    def f(memo, x, fails):
        memo.seen["double"] = x * 2
        if fails:
            raise ValueError
        total = float(x.sum()) + memo.seen["double"]
        memo.seen = {}
        return total

    def scenario(jit):
        memos = [Memo() for _ in range(3)]
        for memo in memos:
            with pytest.raises(ValueError):  # noqa: PT011
                jit(f)(memo, paddle.rand([2]), True)
        return [memo.seen for memo in memos], [jit(f)(Memo(), paddle.rand([2]), False) for _ in range(3)]

    same_as_eager(scenario)
