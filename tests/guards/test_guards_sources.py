import copy
import dataclasses
import math
import operator
import types
from collections import OrderedDict, defaultdict, deque

import numpy as np
import pytest

from sot_guards import (
    MISSING,
    Argument,
    Attr,
    Call,
    Callee,
    CellContents,
    ClassAttr,
    Constant,
    CustomCode,
    Equals,
    InstanceDict,
    Is,
    IsNot,
    Item,
    Length,
    Lookup,
    OpcodeExecutorCache,
    Same,
    Translation,
    TypeOf,
    Weak,
)

X, Y = Argument(0, "x"), Argument(1, "y")


def forbidden(*args):
    pytest.fail("user code ran")  # not an Exception, so no evaluator swallows it


def lying(base, *args):
    methods = dict.fromkeys(["__getitem__", "__len__", "__iter__", "__missing__", "get"], forbidden)
    return type("Lying", (base,), methods)(*args)


class Touchy:
    __eq__ = __hash__ = __repr__ = __getattr__ = forbidden


class Base:
    shared = "base"
    guarded = property(forbidden)


class Derived(Base):
    pass


class HiddenDict:
    __dict__ = property(forbidden)

    def __init__(self):
        self.field = 1


def closed_over(value):
    return lambda default=1: value


CLOSED = closed_over(0)

READS = {
    "code": (Attr(X, "__code__"), CLOSED, CLOSED.__code__),
    "closure": (Attr(X, "__closure__"), CLOSED, CLOSED.__closure__),
    "defaults": (Attr(X, "__defaults__"), CLOSED, (1,)),
    "no closure": (Attr(X, "__closure__"), forbidden, None),
    "field of a function on another object": (Attr(X, "__code__"), types.SimpleNamespace(__code__=7), 7),
    "list": (Item(X, 1), [1, 2], 2),
    "from the end": (Item(X, -2), (1, 2), 1),
    "past the end": (Item(X, 2), [1, 2], MISSING),
    "before the start": (Item(X, -3), [1, 2], MISSING),
    "huge index": (Item(X, 2**70), [1], MISSING),
    "deque": (Item(X, -1), lying(deque, [1, 2]), 2),
    "list subclass": (Item(X, 0), lying(list, [7]), 7),
    "dict subclass": (Item(X, "a"), lying(dict, {"a": 1}), 1),
    "defaultdict": (Item(X, "a"), defaultdict(forbidden), MISSING),
    "lookup": (Lookup(X, Constant("a")), OrderedDict(a=1), 1),
    "absent lookup": (Lookup(X, Constant("b")), lying(dict), MISSING),
    "C descriptor": (Attr(X, "imag"), 1 + 2j, 2.0),
    "absent attribute": (Attr(X, "nothing"), Touchy(), MISSING),
    "inherited": (ClassAttr(TypeOf(X), "shared"), Derived(), "base"),
    "uncalled descriptor": (TypeOf(ClassAttr(X, "guarded")), Derived, property),
    "metaclass is not searched": (ClassAttr(X, "mro"), Derived, MISSING),
    "hidden dict": (Item(InstanceDict(X), "field"), HiddenDict(), 1),
    "module dict": (Item(InstanceDict(X), "pi"), math, math.pi),
    "function dict": (Length(InstanceDict(X)), lambda: 0, 0),
    "cell": (CellContents(X), types.CellType(3), 3),
    "empty cell": (CellContents(X), types.CellType(), MISSING),
    "call": (Call(operator.add, (X, Constant(1))), 2, 3),
    "call with many arguments": (Call(max, tuple(Item(X, i) for i in range(40))), list(range(40)), 39),
    "callee": (TypeOf(Callee()), None, types.FunctionType),
    "weak": (Weak(Base), None, Base),
    "weak that cannot be": (Weak(5), None, 5),
    **{
        f"length of {kind.__name__}": (Length(X), lying(kind, "abc"), 3)
        for kind in (list, tuple, set, frozenset, deque, str)
    },
}


@pytest.mark.parametrize("case", READS)
def test_value(accepts, case):
    source, argument, value = READS[case]
    assert accepts([Equals(source, value)], argument)
    assert not accepts([Equals(source, "something else")], argument)


@pytest.mark.parametrize(
    ("source", "argument"),
    [
        (Y, 0),
        (Item(X, 0), "text"),
        (Item(X, "key"), [1]),
        (Lookup(X, Constant(0)), [1]),
        (Lookup(X, X), {}),
        (ClassAttr(X, "shared"), Base()),
        (InstanceDict(X), 1),
        (InstanceDict(X), int),
        (CellContents(X), None),
        (Length(X), range(3)),
        (Call(operator.truediv, (X, X)), 0),
    ],
)
def test_a_source_that_cannot_be_read_fails_its_guard(accepts, source, argument):
    assert not accepts([Same(source, source)], argument)


def test_keyboard_interrupt_is_not_swallowed(in_c):
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        in_c([Is(Call(interrupted), None)], (), ())


def test_sources_are_read_once_lazily_and_in_order(in_c):
    log = []

    def note(name):
        log.append(name)
        return name

    def logged(name):
        return Call(note, (Constant(name),))

    guards = [Equals(logged("b"), "b"), IsNot(logged("a"), None), IsNot(logged("b"), None), Is(X, True)]
    assert in_c(guards, [logged("c"), logged("a")], [True]) == ("c", "a")
    assert log == ["b", "a", "c"]
    log.clear()
    assert in_c(guards, [logged("c")], [False]) is None
    assert log == ["b", "a"]


def test_equality_is_structural():
    def build(name):
        return Call(operator.add, (Item(Attr(Argument(0, name), "a"), (1, "k")), Constant(float("nan"))))

    assert len({build("x"), build("other")}) == 1
    assert Call(Derived.mro) == Call(Derived.mro)


def test_equality_tells_apart_what_python_does_not():
    values = [1, True, 1.0, 1 + 0j, 0.0, -0.0, (1,), (True,), frozenset([1]), frozenset([1.0]), range(0), range(1, 1)]
    sources = [make(value) for value in values for make in (Constant, lambda key: Item(X, key))]
    sources += [Attr(X, "a"), ClassAttr(X, "a"), TypeOf(X), Length(X)]
    assert all((a == b) == (a is b) for a in sources for b in sources)


@pytest.mark.parametrize("hold", [Constant, Weak])
def test_held_objects_are_not_asked_anything(hold):
    first, second = Touchy(), Touchy()
    assert len({hold(first), hold(first), hold(second)}) == 2
    assert "Touchy" in str(hold(first))


def test_weak_sources_differ_even_if_an_address_is_reused():
    assert len({Weak(Base()) for _ in range(50)}) == 50


def test_sources_are_immutable():
    source = Item(X, 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        source.key = 1
    assert copy.deepcopy(source) is source


def test_depth_is_not_limited_by_recursion(accepts):
    def chain():
        source = X
        for _ in range(2000):
            source = Item(source, 0)
        return source

    loop = []
    loop.append(loop)
    assert chain() == chain()
    assert str(chain()) == "x" + "[0]" * 2000
    assert accepts([Same(chain(), X)], loop)


def test_shared_operands_cost_linear_time(accepts):
    def doubling():
        source = X
        for _ in range(100):
            source = Call(operator.add, (source, source))
        return source

    assert accepts([Equals(doubling(), 2**100), IsNot(doubling(), None)], 1)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (Item(InstanceDict(Argument(2)), "w"), "args[2].__dict__['w']"),
        (ClassAttr(TypeOf(Callee()), "__call__"), "type(callee).__call__"),
        (Lookup(Weak(Base), CellContents(X)), "Base[x.cell_contents]"),
        (Call(operator.mul, (Call(operator.add, (Length(X), Constant(1))), Y)), "((len(x) + 1) * y)"),
        (Call(operator.contains, (X, Y)), "(y in x)"),
        (Call(max, (X, Y)), "max(x, y)"),
        (Call(np.isfinite, (X,)), "isfinite(x)"),
    ],
)
def test_printing(source, text):
    assert str(source) == text


def test_an_item_is_read_again_after_every_kind_of_write():
    class Holder:
        def set(self, value):
            self.x = value  # run often enough for the interpreter to specialise it

    holder = Holder()
    holder.set(0)
    source = Item(InstanceDict(Argument(0)), "x")
    cache = OpcodeExecutorCache(lambda request: Translation((), CustomCode(lambda x: x, (source,))))
    read = cache.dispatcher(lambda holder: None)
    writes = [
        holder.set,
        lambda value: vars(holder).update(x=value),
        lambda value: holder.__dict__.clear() or holder.set(value),
    ]
    for write in writes:
        for value in range(1000, 1100):
            write(value)
            assert (read(holder), read(holder)) == (value, value)
