"""What model libraries use of the standard library stays in one graph, and behaves as it does eagerly."""

import collections
import contextvars
import copy
import enum
import functools
import heapq
import inspect
import itertools
import threading
import typing
import warnings

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn
from paddle.optimizer import lr
from paddle.quantization import PTQ, QAT, ImperativeQuantAware, QuantConfig
from paddle.quantization.observers import AbsmaxObserver
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver as Quanter

import sot

WHOLE = {"fullgraph": True, "backend": "replay"}


def thrice(f, *args):
    return lambda jit: [jit(f)(paddle.full([2], float(n)), *args) for n in range(3)]


def test_unions(same_as_eager):
    def f(x):
        kinds = (tuple | list, int | None, nn.Layer | paddle.Tensor, str | int | float, int | int)
        return x + 1, [isinstance(each, kind) for each in (x, [], None, 2.0) for kind in kinds], kinds[1]

    assert same_as_eager(thrice(f), **WHOLE).translations == 1


def test_unions_from_typing(same_as_eager):
    def f(x):
        return x + 1, [isinstance(each, typing.Union[list, paddle.Tensor]) for each in (x, 2)]  # noqa: UP007

    same_as_eager(thrice(f), **WHOLE)


def test_context_variables(same_as_eager):
    def scenario(jit):
        scale, unset = contextvars.ContextVar("scale", default=2), contextvars.ContextVar("unset")

        @jit
        def f(x, keep):
            before = x * scale.get() + unset.get(5)
            token = scale.set(x.sum())
            during = x * scale.get()
            if not keep:
                scale.reset(token)
            return before, during, scale.get(7), scale.get()

        return [(f(paddle.full([2], float(n)), n == 2), scale.get()) for n in range(5)]

    same_as_eager(scenario, **WHOLE)


def test_two_names_for_one_context_variable(same_as_eager):
    def f(x, first, second):
        first.set(3)
        return x * second.get(1)

    def scenario(jit):
        a, b = (contextvars.ContextVar(name) for name in "ab")
        return [contextvars.Context().run(jit(f), paddle.ones([1]), *pair) for pair in [(a, b), (a, a), (a, b)]]

    same_as_eager(scenario)


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock])
def test_locks_with_no_other_thread(same_as_eager, monkeypatch, make):
    monkeypatch.setattr("sot_executor.capture.models.concurrency.has_other_threads", lambda _: False)

    def f(x, lock):
        with lock:
            y = x + 1
        lock.acquire()
        return y * 2

    def scenario(jit):
        lock = make()
        return [(jit(f)(paddle.ones([2]), lock), lock.release()) for _ in range(3)]

    assert same_as_eager(scenario, **WHOLE).translations == 1


def test_a_lock_is_really_held_around_the_ops_while_another_thread_runs():
    done, lock = threading.Event(), threading.Lock()
    other = threading.Thread(target=done.wait)
    other.start()

    def f(x):
        with lock:
            return x + 1

    try:
        assert "other threads" in sot.explain(f)(paddle.ones([1])).breaks[0].reason
    finally:
        done.set()
        other.join()


class Mode(enum.Enum):
    FAST = 1


class Criteria(list):
    pass


class Config:
    def __init__(self):
        self.sizes = self.same = [1, 2.5]
        self.options = {"mode": Mode.FAST, "dtype": paddle.float32, "pair": (1, "a"), "act": len, "kind": int}
        self.criteria = Criteria([{"n": 3}])
        self.criteria.note = "kept"
        self.me = self


def test_a_deep_copy_of_a_configuration(same_as_eager):
    def f(x, config):
        mine = copy.deepcopy(config)
        mine.sizes.append(7)
        return x * len(mine.same), mine

    def scenario(jit):
        config, seen = Config(), []
        for change in ["", "", "config.same = [1, 2.5]", "config.sizes[1] = 4.0", "config.extra = None"]:
            exec(change)
            y, mine = jit(f)(paddle.ones([2]), config)
            state = {name: item for name, item in vars(mine).items() if name != "me"}
            shared = [mine.me is mine, mine.same is mine.sizes, mine.criteria[0] is config.criteria[0]]
            seen.append((y, state, shared, vars(mine.criteria), list(config.sizes)))
        return seen

    same_as_eager(scenario, fullgraph="__deepcopy__" in vars(enum.Enum), backend="replay")


class Counted:
    def __deepcopy__(self, memo):
        return "its own way"


@pytest.mark.parametrize("item", [Counted(), ([1],), {2}, collections.OrderedDict(a=[1]), np.ones(2)])
def test_a_deep_copy_of_anything_else(same_as_eager, item):
    same_as_eager(thrice(lambda x: (x + 1, copy.deepcopy([item]))), backend="replay")


def test_signatures(same_as_eager):
    class Step:
        def __call__(self, x, scale=2):
            return x * scale

    def f(x, step):
        parameters = inspect.signature(step.__call__).parameters
        return step(x) + len(parameters), list(parameters.keys()), parameters["scale"].default, inspect.isclass(step)

    def scenario(jit):
        Step.__call__.__defaults__ = (2,)
        seen = thrice(f, Step())(jit)
        Step.__call__.__defaults__ = (5,)
        return seen + thrice(f, Step())(jit)

    same_as_eager(scenario, **WHOLE)


def test_a_signature_is_new_and_follows_a_wrapped_function_that_has_changed(same_as_eager):
    def scenario(jit):
        def inner(scale=1): ...

        outer = functools.wraps(inner)(lambda *_: None)

        def f(x):
            are_one = inspect.signature(outer) is inspect.signature(outer)
            inner.__defaults__ = (inner.__defaults__[0] + 1,)
            return x * inspect.signature(outer).parameters["scale"].default, are_one

        return [jit(f)(paddle.ones([1])) for _ in range(4)]

    same_as_eager(scenario, backend="replay")


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, 5), max_size=9), st.lists(st.sampled_from("push pop replace pushpop".split()), max_size=6)
)
def test_heaps(start, steps):
    def f():
        heap, taken = [(n, at) for at, n in enumerate(start)], []
        heapq.heapify(heap)
        for at, step in enumerate(steps):
            try:
                taken.append(getattr(heapq, "heap" + step)(heap, *[(at, -1)] * (step != "pop")))
            except IndexError as error:
                taken.append(str(error))
        return heap, taken, heapq.nlargest(2, start)

    sot.reset()
    fast = sot.symbolic_translate(f, **WHOLE)
    assert fast() == fast() == f()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), max_size=8), st.lists(st.integers(-1, 2), max_size=7), st.integers(0, 7))
def test_groups_inside_a_translation_and_after_it(numbers, steps, inside):
    def follow(groups, group, steps, log):
        for count in steps:
            if count < 0:
                key, group = next(groups, (None, group))
                log.append(key)
            else:
                log.append(list(itertools.islice(group, count)))
        return groups, group

    def f(log):
        groups = itertools.groupby(numbers, key=lambda number: log.append(number) or number // 2)
        return follow(groups, iter(()), steps[:inside], log)

    def outcome(function):
        groups, group = follow(*function(log := []), steps[inside:], log)
        return type(groups), type(group), list(group), [(key, list(rest)) for key, rest in groups], log

    sot.reset()
    fast = sot.symbolic_translate(f, backend="replay")
    assert outcome(fast) == outcome(fast) == outcome(f)


def test_groups_of_layers(same_as_eager):
    def f(x):
        for kind, group in itertools.groupby(enumerate("aabccc"), lambda pair: pair[1]):
            x = x * len(list(group)) + ord(kind)
        return x, [list(group) for _, group in list(itertools.groupby("aab"))]

    same_as_eager(thrice(f), **WHOLE)


def test_cached_functions(same_as_eager):
    width = functools.lru_cache(lambda n: n * 2)
    width(3)

    def f(x):
        return x * width(3)

    same_as_eager(thrice(f), **WHOLE)


def test_numpy_functions(same_as_eager):
    def f(x, a):
        rows, columns = np.meshgrid(np.arange(2), np.arange(3))
        table = np.append(a, np.linalg.norm(a)) + np.einsum("ij->", rows * columns) + np.interp(0.5, [0, 1], a)
        return x.sum() + paddle.to_tensor(table), np.shape(a), np.percentile(a, 30)

    same_as_eager(lambda jit: [jit(f)(paddle.ones([2]), np.array([1.0, n])) for n in range(3)], **WHOLE)


def test_numpy_warns_once_of_too_few_elements(same_as_eager):
    def f(x, a):
        return x + 1, np.isnan([np.mean(a), np.median(a), a.var(ddof=1)])

    def scenario(jit):
        with warnings.catch_warnings(record=True, action="always") as caught:
            results = [jit(f)(paddle.ones([2]), np.ones(length)) for length in (2, 2, 0, 1, 0)]
        return results, [str(each.message) for each in caught]

    same_as_eager(scenario, backend="replay")


def calibrated(model):
    method = PTQ(QuantConfig(activation=AbsmaxObserver(), weight=AbsmaxObserver()))
    model.eval()
    (model := method.quantize(model))(paddle.randn([3, 4]))
    with warnings.catch_warnings(action="ignore"):
        return method.convert(model)


def in_place(**options):
    return lambda model: ImperativeQuantAware(**options).quantize(model) or model


QUANTISATIONS = {
    "quanters": lambda model: QAT(QuantConfig(activation=Quanter(), weight=Quanter())).quantize(model),
    "layers": in_place(),
    "layers by channel": in_place(weight_quantize_type="channel_wise_abs_max"),
    "converted": calibrated,
}


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", QUANTISATIONS)
def test_fake_quantisation(same_as_eager, name, is_training):
    def scenario(jit):
        model = QUANTISATIONS[name](nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)))
        model(paddle.randn([3, 4]))
        model.train() if is_training else model.eval()
        outputs = [jit(model)(paddle.randn([rows, 4])) for rows in (3, 3, 2, 5)]
        if is_training:
            outputs[-1].sum().backward()
        return outputs, [(weight, weight.grad) for weight in model.parameters()]

    same_as_eager(scenario, fullgraph=True)


SCHEDULES = {
    "step": lambda: lr.StepDecay(0.1, 5),
    "cosine": lambda: lr.CosineAnnealingDecay(0.1, 50),
    "warm-up": lambda: lr.LinearWarmup(lr.PolynomialDecay(0.1, 40), 6, 0.0, 0.1),
    "piecewise": lambda: lr.PiecewiseDecay([4, 9], [0.1, 0.05, 0.01]),
    "noam": lambda: lr.NoamDecay(64, 8),
    "one cycle": lambda: lr.OneCycleLR(0.1, 40),
    "lambda": lambda: lr.LambdaDecay(0.1, lambda epoch: 0.9**epoch),
    "multiplicative": lambda: lr.MultiplicativeDecay(0.1, lambda _: 0.9),
    "cyclic": lambda: lr.CyclicLR(0.01, 0.1, 4),
    "multistep": lambda: lr.MultiStepDecay(0.1, [3, 8]),
    "linear": lambda: lr.LinearLR(0.1, 10),
    "restarts": lambda: lr.CosineAnnealingWarmRestarts(0.1, 7),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedulers_step(same_as_eager, name):
    def f(x, schedule):
        y = x * schedule()
        schedule.step()
        return y

    def scenario(jit):
        schedule = SCHEDULES[name]()
        return [(jit(f)(paddle.ones([1]), schedule), schedule.last_lr) for _ in range(30)]

    stats = same_as_eager(scenario, backend="replay")
    assert (stats.graph_breaks > 0, stats.translations <= 5) == (name == "multiplicative", True), stats
