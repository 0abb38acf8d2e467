"""The C evaluator against the reference, on random data and random paths into it."""

import operator
import pickle
import types
from collections import OrderedDict, deque

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import sot_guards as g
from sot_guards.constants import same_value
from sot_guards.reference import Evaluator

quick = settings(max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck])

X = g.Argument(0)
atoms = st.sampled_from(
    [None, 0, 1, -1, True, False, 0.0, -0.0, 1.0, float("nan"), 1j, 2**70, "a", "b", b"a", range(1)]
)
hashables = st.recursive(
    atoms, lambda inner: st.lists(inner, max_size=3).map(tuple) | st.frozensets(inner, max_size=3), max_leaves=4
)
constants = hashables | st.builds(slice, hashables, atoms)


def containers(inner):
    items, mappings = st.lists(inner, max_size=3), st.dictionaries(atoms, inner, max_size=3)
    return st.one_of(
        items,
        items.map(tuple),
        items.map(deque),
        mappings,
        mappings.map(OrderedDict),
        st.builds(types.SimpleNamespace, a=inner),
        st.builds(types.CellType, inner),
    )


values = containers(st.recursive(atoms, containers, max_leaves=5))
KEYS = [0, 1, -1, 2, True, 0.0, "a", None, 2**70]


def steps_from(source):
    yield from (g.Item(source, key) for key in KEYS)
    yield from (g.Lookup(source, g.Constant(key)) for key in KEYS[:3])
    yield from (kind(source, name) for kind in (g.Attr, g.ClassAttr) for name in ("a", "real"))
    yield from (kind(source) for kind in (g.TypeOf, g.InstanceDict, g.CellContents, g.Length))
    yield g.Call(operator.neg, (source,))


def readable(source, value):
    return Evaluator(None, [value]).can_read([source])


@quick
@given(values, st.data())
def test_sources_agree(in_c, value, data):
    source = X
    for _ in range(2):
        steps = list(steps_from(source))
        for step in steps:
            found = in_c((), [step], [value])
            assert (found is not None) == readable(step, value), step
            assert found is None or same_value(found[0], Evaluator(None, [value]).value(step)), step
        source = data.draw(st.sampled_from([step for step in steps if readable(step, value)]))


@quick
@given(values, values)
def test_guards_learnt_from_one_value_agree_on_another(accepts, example, other):
    sources = [X, *(g.Item(X, key) for key in KEYS[:3] if readable(g.Item(X, key), example))]
    guards = [g.Distinct(tuple(sources[1:2]), tuple(sources[2:])), g.Same(sources[-1], sources[len(sources) // 2])]
    for source in sources:
        seen = Evaluator(None, [example]).value(source)
        learnt = [g.Is(source, seen), g.TypeIs(source, type(seen)), g.Equals(source, seen)]
        if isinstance(seen, dict):
            learnt += [g.KeysAre(source, tuple(seen)), g.LengthIs(source, len(seen))]
        assert accepts(learnt, example)
        guards += [*learnt, g.IsNot(source, seen)]
    for guard in guards:
        accepts([guard], other)  # which asserts that the evaluators agree


@quick
@given(constants, constants)
def test_equal_guards_are_those_that_accept_each_other(accepts, a, b):
    assert accepts([g.Equals(X, a)], pickle.loads(pickle.dumps(a)))
    assert accepts([g.Equals(X, a)], b) == (g.Equals(X, a) == g.Equals(X, b))


def terms_over(x, y):
    identities = [g.Is(x, None), g.IsNot(x, None), g.TypeIs(x, list), g.Same(x, y), g.Distinct((x,), (y, x))]
    contents = [g.Equals(x, (1, "a")), g.KeysAre(x, ("a",)), g.LengthIs(x, 2)]
    return [*steps_from(x), g.Lookup(x, y), g.Call(operator.add, (y, x)), *identities, *contents]


def test_a_term_can_be_given_other_operands():
    others = g.Argument(2), g.Item(g.Argument(3), 0)
    for term, wanted in zip(terms_over(X, g.Argument(1)), terms_over(*others)):
        moved = term.with_operands(wanted.operands)
        assert (moved, hash(moved), repr(moved)) == (wanted, hash(wanted), repr(wanted))
        assert all(getattr(moved, name) == getattr(wanted, name) for name in ("source", "base") if hasattr(term, name))
