import gc
import operator
import sys
import types
import weakref
from collections import OrderedDict

import pytest

import sot_guards as g
from sot_guards._native import Program

X, Y = g.Argument(0, "x"), g.Argument(1, "y")


class Thing:
    pass


def identity(x):
    return x


def caching(make_guards, **options):
    return g.OpcodeExecutorCache(
        lambda request: g.Translation(make_guards(*request.args), g.CustomCode(id, (X,))), **options
    )


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize(
    "guard", [lambda x: g.Is(X, x), lambda x: g.IsNot(g.Callee(), x), lambda x: g.Same(X, g.Weak(x))]
)
def test_an_entry_goes_when_its_object_dies(guard):
    cache = caching(lambda x: [guard(x)])
    fast, thing = cache.dispatcher(identity), Thing()
    fast(thing), fast(thing)
    assert (cache.hit_count, len(fast.table)) == (1, 1)
    del thing
    assert len(fast.table) == 0


def test_an_entry_goes_when_its_class_dies():
    fast = caching(lambda x: [g.TypeIs(X, type(x))]).dispatcher(identity)
    fast(type("Passing", (), {})())
    gc.collect()
    assert len(fast.table) == 0


def test_a_reused_address_does_not_hit():
    cache = caching(lambda x: [g.Is(X, x)])
    fast = cache.dispatcher(identity)
    for _ in range(50):
        fast(Thing())
    assert (cache.translate_count, cache.hit_count) == (50, 0)


def test_a_dropped_entry_makes_room():
    cache = caching(lambda x: [g.Is(X, x)], policy=lambda: g.CachePolicy(size_limit=1), on_full=lambda request: None)
    fast, first, second = cache.dispatcher(identity), Thing(), Thing()
    assert [fast(first), fast(second)] == [id(first), second]
    del first
    assert fast(second) == id(second)


@pytest.mark.usefixtures("no_collector")
def test_nothing_keeps_the_target_its_code_or_its_translation():
    def translate(request):
        replacement = lambda: 0  # noqa: E731
        watched.append(weakref.ref(replacement))
        return g.Translation([g.TypeIs(X, Thing)], g.CustomCode(replacement, ()))

    cache = g.OpcodeExecutorCache(translate)
    target, argument = types.FunctionType(identity.__code__.replace(), {}), Thing()
    fast = cache.dispatcher(target)
    watched = [weakref.ref(obj) for obj in (target, target.__code__, argument, fast, fast.table)]
    fast(argument), fast(argument)
    del target, argument, fast
    assert [reference() for reference in watched] == [None] * 6


def test_cycles_through_the_c_types_are_collected():
    def build():
        owner = Thing()
        probe = g.TensorProbe(lambda tensor: owner)
        guards = [g.Is(g.Constant((owner, probe)), None)]
        code = g.CustomCode(lambda: owner, ())
        cache = g.OpcodeExecutorCache(lambda request: g.Translation(guards, code))
        owner.fast = cache.dispatcher(lambda: owner, cache.new_table("cyclic"), options=owner)
        owner.fast.itself = owner.fast
        owner.tail = g.TailCall(owner.fast, (owner,))
        assert owner.fast() is owner
        return weakref.ref(owner)

    reference = build()
    gc.collect()
    assert reference() is None


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("cross_check", [False, True])
@pytest.mark.parametrize("outcome", ["value", "declined", "tail call", "error", "left alone", "miss", "full"])
def test_calls_leak_nothing(outcome, cross_check):
    thing, key = Thing(), (1000.5, frozenset([float("nan")]), range(1000))
    thing.cell = types.CellType(thing)
    mapping = OrderedDict([(key, thing), ("list", [thing] * 200), ("slice", slice(1000.5))])
    probe = g.TensorProbe(lambda tensor: (thing, (1000,), thing))
    many = tuple(g.Item(g.Item(Y, "list"), i) for i in range(200))
    guards = [
        g.TypeIs(X, Thing),
        g.Is(g.CellContents(g.Item(g.InstanceDict(X), "cell")), thing),
        g.Same(g.Lookup(Y, g.Constant(key)), g.Weak(thing)),
        g.Same(g.Attr(X, "absent"), g.ClassAttr(g.TypeOf(X), "absent")),
        g.KeysAre(Y, ((1000.5, frozenset([float("nan")]), range(1000)), "list", "slice")),
        g.Equals(g.Item(Y, "slice"), slice(1000.5)),
        g.Distinct((Y, g.Callee()), many),
        g.TensorIs.like(X, probe, thing, (None,)),
        g.Equals(g.Call(operator.add, (g.Length(Y), g.Dimension(X, 0, probe))), 1003),
    ]
    if outcome in ("miss", "full"):
        guards.append(g.LengthIs(X, 0))

    def code(*values):
        if outcome == "error":
            raise LookupError
        return {"declined": g.DECLINED, "tail call": g.TailCall(last, (thing,))}.get(outcome, thing)

    answers = [g.Translation(guards, None if outcome == "left alone" else g.CustomCode(code, many))]
    cache = g.OpcodeExecutorCache(
        lambda request: answers.pop() if answers else g.Translation([], g.CustomCode(id, (X,)), cacheable=False),
        policy=lambda: g.CachePolicy(1 if outcome == "full" else 2, cross_check=cross_check),
        on_full=lambda request: None,
    )
    fast, last = cache.dispatcher(lambda x, y: x), caching(lambda x: []).dispatcher(identity)
    tracked = [thing, mapping, key, probe, code, fast, fast.target, fast.table, last, g.MISSING, g.DECLINED]

    def measure_after(calls):
        for _ in range(calls):
            try:
                fast(thing, y=mapping)
            except LookupError:
                assert outcome == "error"
        return [sys.getrefcount(obj) for obj in tracked], sys.getallocatedblocks()

    calls = 10 if cross_check else 2500  # the first round fills CPython's free lists, of up to 2,000 objects
    (counts_before, blocks_before), (counts_after, blocks_after) = measure_after(calls), measure_after(calls)
    assert counts_after == counts_before
    assert cross_check or blocks_after - blocks_before < calls / 10
    assert cache.hit_count == (0 if outcome in ("miss", "full") else 2 * calls - 1)


@pytest.mark.parametrize(
    "line",
    [
        ("no such operation", None, 0, ()),
        ("type", None, 0, (1,)),
        ("type", None, 0, ()),
        ("attr", 5, 0, (0,)),
        ("is", "not a weak reference", 1, (0,)),
        ("distinct", None, 2, (0,)),
        ("keys_are", [], 0, (0,)),
        ("dimension", None, 0, (0,)),
        ("tensor_is", (None, 0, 0), 0, (0,)),
    ],
)
def test_a_program_that_could_crash_is_refused(line):
    with pytest.raises(ValueError, match=r"unknown operation|before it is filled|malformed"):
        Program((("callee", None, 0, ()), line), ())


def test_the_collector_skips_only_the_terms_that_cannot_be_in_a_cycle():
    thing, path = Thing(), g.Item(g.InstanceDict(X), "name")
    assert not any(map(gc.is_tracked, [path, g.Is(path, thing), g.TypeIs(path, Thing), g.Equals(path, (1, 2.0))]))
    watcher, box = weakref.ref(thing), {}
    guards = g.Is(g.Item(g.Constant(thing), 0), None), g.Is(path, box), g.Equals(path, (1, (box,)))
    thing.guards, box["thing"] = guards, thing
    del thing, box, guards
    gc.collect()
    assert watcher() is None
