"""A tensor that is stored and then overwritten does not leave the graph, and nobody can tell."""

import collections
import types
from unittest import mock

import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sot


@pytest.fixture(autouse=True, scope="module")
def alone():
    """The workers of pytest-xdist have a second thread, which would keep some of the stores."""
    with mock.patch("sot_executor.translation.dead_stores.has_other_threads", lambda _: False):
        yield


def in_an_attribute(state, x):
    for _ in range(9):
        state.x = x = x * 2
        state.turns += 1
        state.log.append("turn")


def in_a_new_list(state, x):
    pairs = [None]
    for _ in range(9):
        x = x * 2
        pairs[0] = (x, x)
    return pairs


def in_a_cell(state, x):
    def double():
        nonlocal x
        x = x * 2

    for _ in range(9):
        double()
    state.x = x
    state.double = double


def in_a_history(state, x):
    for _ in range(9):
        x = x * 2
        state.log.append(x)
        if len(state.log) > 1:
            state.log.pop(0)


def in_a_bounded_queue(state, x):
    for _ in range(9):
        x = x * 2
        state.recent.append({"x": x})


def taken_back(state, x):
    for _ in range(9):
        state.x = x * 2
        x = vars(state).pop("x")
    return x


@pytest.mark.parametrize(
    "program", [in_an_attribute, in_a_new_list, in_a_cell, in_a_history, in_a_bounded_queue, taken_back]
)
def test_only_the_last_tensor_leaves_the_graph(same_as_eager, program):
    outputs = []

    def backend(graph, examples):
        outputs.append(len(graph.outputs))
        return graph

    def scenario(jit):
        state = types.SimpleNamespace(turns=0, log=[], recent=collections.deque(maxlen=1))
        return jit(program)(state, paddle.ones([2])), vars(state).get("x"), state.log, list(state.recent)

    assert same_as_eager(scenario, backend=backend).translations == 1
    assert outputs == [1]


def perform(actions, table, x):
    copies = []
    for action, key in actions:
        x = x + 1
        if action == "store":
            table[key] = x
        elif action == "number":
            table[key] = 0
        elif action == "remove":
            table.pop(key, None)
        else:
            copies.append(table.copy())
    return copies


ACTIONS = st.tuples(st.sampled_from(["store"] * 4 + ["number", "remove", "copy"]), st.sampled_from("abc"))


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
@settings(max_examples=25, deadline=None, derandomize=True)
@given(actions=st.lists(ACTIONS, min_size=3, max_size=8).map(tuple))
def test_a_hit_leaves_the_same_items_in_the_same_order(kind, actions):
    def observe(function):
        table = kind(c=1)
        copies = function(actions, table, paddle.zeros([]))
        return [[(key, float(item)) for key, item in each.items()] for each in (*copies, table)]

    sot.reset()
    translated = sot.symbolic_translate(perform, backend="replay")
    assert observe(translated) == observe(translated) == observe(perform)


def test_tensors_that_were_only_keys_stay_distinct(same_as_eager):
    def count(table, x):
        keys = [x * scale for scale in range(6)]
        for key in keys:
            table[key] = 1
        for key in keys:
            del table[key]
        return len(table)

    same_as_eager(lambda jit: jit(count)({}, paddle.ones([2])))
