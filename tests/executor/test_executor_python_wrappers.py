"""Caches, proxies and sort keys: C objects that stand between the program and its own."""

import bisect
import dataclasses
import enum
import functools
import types
import weakref

import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sot


def attempt(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("maxsize", [None, 0, 2, 16])
def test_lru_cache_counts_and_evicts_as_in_eager(same_as_eager, maxsize, typed):
    def scenario(jit):
        log = []

        @functools.lru_cache(maxsize, typed)
        def scale(n, *, power=1):
            log.append((n, power))
            return paddle.rand([3])

        f = jit(lambda x, n: x * scale(n) + scale(1, power=2) + scale((2, "a")))
        results = [f(paddle.rand([3]), n) for n in (1, 1, 1.0, 2, 1, 2, True, 3, 1)]
        before = scale.cache_info()
        scale.cache_clear()
        return results, before, f(paddle.rand([3]), 1), log, scale.cache_info()

    same_as_eager(scenario)


@pytest.mark.parametrize("maxsize", [None, 16])
def test_a_hit_in_a_cache_is_no_break(maxsize):
    class Rotary:
        @functools.lru_cache(maxsize)  # noqa: B019
        def table(self, length, *, base=2.0):
            return paddle.arange(length, dtype="float32") * base

    rotary = Rotary()

    def f(x):
        return x + rotary.table(x.shape[0], base=3.0)

    inputs = [paddle.rand([length]) for length in range(2, 9)]
    expected = [f(x).tolist() for x in inputs]
    assert [sot.symbolic_translate(f, fullgraph=True)(x).tolist() for x in inputs] == expected
    assert (Rotary.table.cache_info().hits, sot.stats().translations) == (7, 3)


def test_a_size_in_a_cached_result_varies_with_its_key():
    plan = functools.lru_cache(lambda shape: ([shape[1], shape[0]], len(shape)))

    def f(x):
        return x.reshape(plan(tuple(x.shape))[0])

    inputs = [paddle.rand([length, 9]) for length in range(3, 9)]
    expected = [f(x).tolist() for x in inputs]
    assert [sot.symbolic_translate(f, fullgraph=True)(x).tolist() for x in inputs] == expected
    assert sot.stats().translations == 2


def test_cached_property_of_a_new_object(same_as_eager):
    class Box:
        def __init__(self, x):
            self.x, self.count = x, 0

        @functools.cached_property
        def double(self):
            self.count += 1
            return self.x * 2

    def f(x):
        box = Box(x)
        return box.double + box.double, vars(box), Box.double.attrname

    same_as_eager(lambda jit: [jit(f)(paddle.rand([2])) for _ in range(3)], fullgraph=True)


def test_weak_proxy(same_as_eager):
    def f(proxy, x):
        return proxy(x) + proxy.bias, bool(proxy), getattr(proxy, "absent", 1), isinstance(proxy, paddle.nn.Linear)

    def scenario(jit):
        layers = [paddle.nn.Linear(2, 2) for _ in range(3)]
        return [jit(f)(weakref.proxy(layer), paddle.rand([2])) for layer in layers]

    same_as_eager(scenario, fullgraph=True)


def test_weak_proxy_whose_object_dies(same_as_eager):
    class Owner:
        scale = 2

    def scenario(jit):
        owner = Owner()
        proxy = weakref.proxy(owner)
        f = jit(lambda x: x * proxy.scale)
        results = [f(1), f(1)]
        del owner
        return results, attempt(f, 1), attempt(f, 1)

    same_as_eager(scenario)


def test_mapping_proxy_shows_changes_to_its_dict(same_as_eager):
    class Colour(enum.Enum):
        RED = 1

    def f(view, table):
        table["b"] = view.get("b", 0) + view["a"]
        own = types.MappingProxyType(table)
        return len(view), "c" in view, list(view), dict(own.items()), attempt(own.__getitem__, 1), [*Colour.__members__]

    def scenario(jit):
        table = {"a": 1}
        return [jit(f)(types.MappingProxyType(table), table) for _ in range(3)]

    same_as_eager(scenario, fullgraph=True)


def test_namespace_of_a_class_that_the_call_changes(same_as_eager):
    def scenario(jit):
        class Settings:
            level = 0

        namespace = vars(Settings)

        def f():
            before = namespace["level"]
            Settings.level = before + 1
            return before, namespace["level"]

        return [jit(f)() for _ in range(3)]

    same_as_eager(scenario)


def test_sorts_that_are_captured(same_as_eager):
    @dataclasses.dataclass(order=True)
    class Stage:
        depth: int

    def f(x, n):
        named = sorted({"b": x, "a": x * 2, "c": -x}.items(), reverse=True)
        downwards = sorted([1, n, 3], key=functools.cmp_to_key(lambda a, b: b - a))
        return named, downwards, [s.depth for s in sorted([Stage(n), Stage(2)])], bisect.bisect([1, 3], n)

    same_as_eager(lambda jit: [jit(f)(paddle.rand([2]), n) for n in (0, 0, 2, 5, 4)], fullgraph=True)


@given(st.lists(st.integers(0, 5), max_size=7), st.booleans(), st.integers(0, 15), st.sampled_from(["raise", "break"]))
def test_sort_makes_cpythons_comparisons(numbers, reverse, turn, event):
    def f(log):
        def compare(left, right):
            log.append((left, right))
            if len(log) == turn:
                sot.psdb.breakgraph() if event == "break" else 1 / 0
            return left[0] - right[0]

        rows = [(number, position) for position, number in enumerate(numbers)]
        return attempt(lambda: rows.sort(key=functools.cmp_to_key(compare), reverse=reverse)), rows, log

    sot.reset()
    fast = sot.symbolic_translate(f)
    assert fast([]) == fast([]) == f([])
    assert sot.stats().internal_errors == 0


@pytest.mark.parametrize(("key", "breaks"), [(None, 1), (lambda x: (0, x), 3)])
def test_sorting_by_tensors_takes_few_breaks(same_as_eager, key, breaks):
    def scenario(jit):
        f = jit(lambda x: sorted(x.unbind(), key=key))
        return [f(paddle.rand([6])) for _ in range(30)]

    assert same_as_eager(scenario).graph_breaks <= breaks
