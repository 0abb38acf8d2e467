"""Calls that are alike stop causing translations, and those that cannot are soon left to the interpreter."""

import collections
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import paddle
import paddle.nn.functional as F
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn

import sot
from sot_executor.backends import choices

REPLAYED = {"backend": "replay", "fullgraph": True}


def test_sizes_that_vary_in_turn_are_generalised_at_once(same_as_eager):
    def scenario(jit):
        f = jit(lambda query, memory: F.softmax(query @ memory[0].transpose([0, 2, 1])))
        sizes = [(2, 3, 4), (2, 3, 5), (2, 6, 5), (3, 6, 5), (4, 2, 7)]
        return [f(paddle.randn([batch, n, 8]), [paddle.randn([batch, m, 8])]) for batch, n, m in sizes]

    assert same_as_eager(scenario, **REPLAYED).translations == 2


def test_features_and_sizes_of_one_stay_static():
    graphs, linear = [], nn.Linear(8, 8)

    def f(x):
        half = x.shape[2] // 2
        return linear(x).reshape([1, -1, 2, half])

    fast = sot.symbolic_translate(f, backend=lambda graph, _: graphs.append(graph) or graph)
    for length in (3, 5):
        fast(paddle.ones([1, length, 8]))
    [batch, length, features], [*_, half] = graphs[-1].inputs[0].shape, graphs[-1].outputs[0].shape
    assert (batch, features, half) == (1, 8, 4) and not isinstance(length, int)


def test_min_and_max_do_not_guard_the_order(same_as_eager):
    def f(x, n, rate):
        return x[: min(n, 4)] * max(rate, 0.5), max(x.shape), min([n, x.shape[0], 5]), max(n, 3, key=lambda _: 0)

    def scenario(jit):
        return [jit(f)(paddle.ones([9, width]), n, n / 8) for width, n in [(2, 2), (3, 3), (12, 7), (9, 4), (4, 6)]]

    assert same_as_eager(scenario, **REPLAYED).translations == 2


def with_a_hook():
    layer = nn.Linear(4, 4)
    layer.register_forward_post_hook(lambda layer, inputs, output: output + 1)
    return layer


@pytest.mark.parametrize(
    "make", [lambda: nn.Upsample(scale_factor=2, mode="linear"), lambda: nn.BatchNorm1D(4), with_a_hook]
)
@pytest.mark.filterwarnings("ignore:When training")
def test_what_paddle_sets_up_in_a_first_call_causes_no_second_translation(same_as_eager, make):
    def scenario(jit):
        with paddle.utils.unique_name.guard():
            layer, f = make(), jit(lambda layer, x: layer(x))
            results = [f(layer, paddle.randn([2, 4, 4])) for _ in range(3)]
            state = [vars(layer).get(name) for name in ("data_format", "_data_format", "_built")]
            return results, state, dict(paddle.base.unique_name.generator.ids)

    assert same_as_eager(scenario, **REPLAYED).translations == 1


NEW_ARGUMENT = pytest.mark.needs_paddle_3_3("lacks this argument")
HOOKS = [
    ("register_forward_pre_hook", {}),
    ("register_forward_post_hook", {}),
    pytest.param("register_forward_pre_hook", {"prepend": True}, marks=NEW_ARGUMENT),
    pytest.param("register_forward_post_hook", {"always_call": True}, marks=NEW_ARGUMENT),
]


@pytest.mark.parametrize(("register", "options"), HOOKS)
def test_hooks_that_each_call_replaces(same_as_eager, register, options):
    def scenario(jit):
        model, handles = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), {}

        @jit
        def f(x):
            seen = []
            for name, layer in model.named_children():
                if name in handles:
                    handles[name].remove()
                handles[name] = getattr(layer, register)(lambda _, inputs, *rest: seen.append(inputs[0]), **options)
            return model(x), seen

        return [f(paddle.randn([2, 4])) for _ in range(8)]

    assert same_as_eager(scenario, **REPLAYED).translations == 3


def test_a_hook_that_the_caller_replaces(same_as_eager):
    def scenario(jit):
        model = nn.Linear(4, 4)
        fast, results = jit(model), []
        for _ in range(8):
            handle = model.register_forward_post_hook(lambda layer, inputs, output: output * 2)
            results.append(fast(paddle.randn([2, 4])))
            handle.remove()
        return results

    assert same_as_eager(scenario, **REPLAYED).translations == 2


def running_mean(log, step):
    log.append(step / 2)
    return sum(log) / len(log), max(log)


def recent(log, step):
    log += [step, -step]
    return log[0], log[-1], log[-3:], len(log)


def by_name(log, step):
    log[f"step {step}"] = step
    log.pop(f"step {step - 1}", None)
    return {f"size at {step}": len(log)}


def seen_before(log, step):
    log.add(step)
    return step - 1 in log, step in {100, 200}, len(log)


@pytest.mark.parametrize(
    ("f", "log"),
    [
        (running_mean, []),
        (running_mean, collections.deque(maxlen=9)),
        (recent, [0]),
        (by_name, {}),
        (seen_before, set()),
    ],
)
def test_logs_that_grow(same_as_eager, f, log):
    def scenario(jit):
        mine = log.copy()
        return [jit(f)(mine, step) for step in range(15)], list(mine)

    assert same_as_eager(scenario, **REPLAYED).translations <= 3


ON_DICTS = [
    lambda table, key: table.get(key),
    lambda table, key: table.pop(key, None),
    lambda table, key: table.setdefault(key, key),
    lambda table, key: table.update({key: len(table)}),
    lambda table, key: table.__setitem__(key, "new"),
    lambda table, key: table.__setitem__(1, key),
    lambda table, key: (2 in table, table.get("a"), table.get(1.0)),
    lambda table, key: list(table.items()),
    lambda table, key: len(table),
]
ON_SETS = [
    lambda members, key: key in members,
    lambda members, key: members.add(key),
    lambda members, key: members.discard(key),
    lambda members, key: members.add(1),
    lambda members, key: sorted(map(str, members)),
    lambda members, key: len(members),
]
ON_SEQUENCES = [
    lambda log, item: log.append(item),
    lambda log, item: log.extend([item, 7]),
    lambda log, item: (log[0], log[-1]) if log else None,
    lambda log, item: log[-2] if len(log) > 1 else None,
    lambda log, item: log[-2:] if type(log) is list else None,
    lambda log, item: (sum(log), len(log)),
    lambda log, item: list(log),
]
NUMBERS = st.integers(0, 4)
KINDS = {
    "dict": (ON_DICTS, NUMBERS, lambda keys: {key: -key for key in keys}),
    "long dict": (ON_DICTS, NUMBERS, lambda keys: {key: -key for key in range(20)}),
    "dict of names": (ON_DICTS, st.sampled_from("abcd"), lambda keys: {key: key * 2 for key in keys}),
    "set": (ON_SETS, NUMBERS, set),
    "list": (ON_SEQUENCES, NUMBERS, list),
    "deque": (ON_SEQUENCES, NUMBERS, lambda items: collections.deque(items, 3)),
}


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.data())
def test_any_program_over_a_container_with_varying_keys(kind, data):
    operations, keys, make = KINDS[kind]
    program = data.draw(st.lists(st.tuples(st.sampled_from(operations), st.integers(0, 1)), min_size=2, max_size=4))
    calls = data.draw(st.lists(st.tuples(st.lists(keys, max_size=3), keys, keys), min_size=10, max_size=10))

    def f(container, *given):
        return [operation(container, given[which]) for operation, which in program]

    sot.reset()
    fast = sot.symbolic_translate(f, fullgraph=True)
    for contents, *arguments in calls * 2:
        ours, theirs = make(contents), make(contents)
        assert (fast(ours, *arguments), repr(ours)) == (f(theirs, *arguments), repr(theirs))
    assert sot.stats().internal_errors == 0


def test_a_model_that_never_hits_is_soon_left_to_the_interpreter():
    model, x = nn.Linear(2, 2), paddle.ones([2])
    fast = sot.symbolic_translate(lambda x, shape: model(x) * len([*shape]), backend="replay")
    with pytest.warns(sot.TranslationWarning, match=r"keeps missing.*len\(shape\)") as caught:
        for n in range(40):
            assert fast(x, (0,) * n).tolist() == (model(x) * n).tolist()
    assert (len(caught), sot.stats().translations) == (1, 6)


def test_threads_that_make_the_first_call_together_translate_once():
    barrier, model = threading.Barrier(4, timeout=60), nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))

    def f(x):
        y = model(x)
        barrier.wait()
        return y + 1

    fast, x = sot.symbolic_translate(f, backend="replay"), paddle.ones([4])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fast, [x] * 4))
    assert all(result.tolist() == (model(x) + 1).tolist() for result in results)
    assert sot.stats().translations == 2


def test_the_log_says_why_each_translation_was_made(caplog):
    def f(x, scale=1):
        sot.psdb.breakgraph()
        return x

    fast = sot.symbolic_translate(f)
    with caplog.at_level(logging.INFO, "sot"), sot.override(log_level=1):
        fast(paddle.ones([1])), fast(paddle.ones([1]), scale=1)
        sot.symbolic_translate(f, dynamic=True)(0)
        with sot.override(min_graph_size=3):
            fast(0)
        for size in (1, 2):
            sot.symbolic_translate(paddle.nn.functional.relu)(paddle.ones([size]))
    causes = [message.partition(": ")[2] for message in caplog.messages if message.startswith("translating")]
    assert causes[:2] == ["first call", "resuming there for the first time"]
    assert {
        "the arguments are passed differently (expected 1 positional, found 1 positional and scale=)",
        "the options differ (dynamic was None, is True)",
        "the settings differ (min_graph_size was 0, is 3)",
    } <= {*causes}
    assert causes[-1].endswith("(expected float32[1] on cpu, found float32[2] on cpu)")
    assert len(causes) == sot.stats().translations


def test_sizes_that_were_only_likely_to_vary_are_compiled_in_until_they_do(same_as_eager):
    shapes = []

    def scenario(jit):
        f = jit(lambda x: (x[:, : x.shape[1] // 2] * 2).tanh() + 1)
        return [f(paddle.randn(shape)) for shape in [(2, 6), (3, 6), (4, 6), (5, 6), (5, 8), (2, 10), (7, 6)]]

    with choices.wrapping(lambda graph, compiled: shapes.append(graph.outputs[0].shape) or compiled):
        assert same_as_eager(scenario, fullgraph=True).translations == 2
    assert [[size if isinstance(size, int) else None for size in shape] for shape in shapes[:2]] == [
        [None, 3],
        [None] * 2,
    ]


@pytest.mark.parametrize(("kind", "names"), [("AdamW", ["beta1", "weight_decay"]), ("RMSProp", ["rho", "momentum"])])
@pytest.mark.parametrize("in_groups", [False, True])
def test_hyperparameters_that_follow_a_schedule(same_as_eager, kind, names, in_groups):
    def scenario(jit):
        model = nn.Linear(4, 4)
        parameters = [{"params": [model.weight]}, {"params": [model.bias]}] if in_groups else model.parameters()
        optimizer = getattr(paddle.optimizer, kind)(0.01, parameters=parameters)

        @jit
        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()

        holders = [(group, "") for group in optimizer._param_groups] if in_groups else [(vars(optimizer), "_")]
        for count in range(7):
            for holder, prefix in holders:
                holder.update({prefix + name: 0.9 - count / 100 for name in names})
            step(paddle.randn([2, 4]))
        return model.weight, model.bias

    assert same_as_eager(scenario, backend="replay").translations == 4
