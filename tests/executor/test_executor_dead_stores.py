"""A tensor that is stored and then overwritten does not leave the graph, and nobody can tell."""

import collections
import types

import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sot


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
    state.double = double


@pytest.mark.parametrize("program", [in_an_attribute, in_a_new_list, in_a_cell])
def test_only_the_last_tensor_leaves_the_graph(program):
    outputs = []

    def backend(graph, examples):
        outputs.append(len(graph.outputs))
        return graph

    sot.symbolic_translate(program, backend=backend)(types.SimpleNamespace(turns=0, log=[]), paddle.ones([2]))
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
