"""A loop that runs a model on each turn is translated a few times, however many turns it takes."""

import paddle
import pytest

import sot
from sot_executor.capture.vm import repetition

WIDTH = 8


@pytest.fixture(autouse=True)
def small_models_count(monkeypatch):
    monkeypatch.setattr(repetition, "LEAST_OPS", 2)
    monkeypatch.setattr(repetition, "LEAST_ELEMENTS", WIDTH * WIDTH)


def weights(count):
    return [paddle.randn([WIDTH, WIDTH]) for _ in range(count)]


def model(x, layers):
    for weight in layers:
        x = (x @ weight).tanh()
    return x


def decode(rows, layers, more):
    start = rows.shape[0]
    limit = start + more
    while rows.shape[0] < limit:
        rows = paddle.concat([rows, model(rows[-1:], layers) * (rows.shape[0] - start)])
    return rows


def denoise(x, layers, steps):
    for step in range(steps):
        x = x - model(x, layers) / (step + 1)
    return x


def traced_ops(function, *args, **options):
    sizes = []
    sot.symbolic_translate(function, backend=lambda graph, _: sizes.append(len(graph.nodes)) or graph, **options)(*args)
    return sizes


@pytest.mark.parametrize("loop", [decode, denoise])
def test_more_turns_add_nothing_to_translate(same_as_eager, loop):
    same_as_eager(lambda jit: jit(loop)(paddle.randn([3, WIDTH]), weights(3), 9))
    few, many = (traced_ops(loop, paddle.randn([3, WIDTH]), weights(3), turns) for turns in (10, 40))
    assert few == many
    assert sot.stats().graph_breaks == 0


def test_the_first_turn_may_leave_out_a_weight():
    def from_embedded(x, layers, table):
        for turn in range(6):
            x = model(x @ table if turn else x, layers)
        return x

    assert traced_ops(from_embedded, paddle.ones([1, WIDTH]), weights(3), *weights(1))[0] == 6 + 7


def test_a_frozen_model_counts_too():
    layer = sot.freeze(paddle.nn.Sequential(paddle.nn.Linear(256, 256), paddle.nn.Tanh()))

    def repeat(x, turns):
        for _ in range(turns):
            x = layer(x)
        return x

    assert traced_ops(repeat, paddle.ones([1, 256]), 10) == traced_ops(repeat, paddle.ones([1, 256]), 20)


def test_where_a_loop_begins_and_ends_varies_with_its_size():
    fast, layers, translations = sot.symbolic_translate(decode, backend="replay"), weights(2), []
    for length in (3, 20):
        rows = paddle.randn([length, WIDTH])
        assert paddle.allclose(fast(rows, layers, 9), decode(rows, layers, 9))
        translations.append(sot.stats().translations)
    assert translations[1] == translations[0] + 1  # up to the first split


def test_what_is_better_whole_stays_one_graph():
    x, layers = paddle.randn([3, WIDTH]), weights(6)
    assert len(traced_ops(model, x, layers)) == 1
    assert len(traced_ops(denoise, x, layers, 6, fullgraph=True)) == 1
    x.stop_gradient = False
    assert len(traced_ops(denoise, x, layers, 6)) == 1


def test_turns_that_all_differ_are_unrolled_after_all(same_as_eager):
    layers = weights(2)

    def scheduled(x, shapes):
        for shape in shapes:
            x = model(x.reshape([*shape, WIDTH]), layers)
        return x

    shapes = [[1] * rank for rank in range(1, 9)] + [[1]] * 8
    counters = same_as_eager(lambda jit: jit(scheduled)(paddle.ones([WIDTH]), shapes))
    assert counters.translations == sot.stats().translations == 4


def test_a_generator_is_not_left_to_the_interpreter():
    def stream(x, layers):
        for _ in range(6):
            yield (x := model(x, layers))

    assert len(traced_ops(lambda *args: list(stream(*args)), paddle.ones([WIDTH]), weights(2))) == 1


def attend(token, cache):
    grown = [[paddle.concat([old, token], 1) for old in pair] for pair in cache]
    return sum(key * value for key, value in grown).mean(1, keepdim=True), grown


def test_a_key_value_cache_is_expected_to_grow(same_as_eager):
    def scenario(jit):
        step, token = jit(attend), paddle.randn([2, 1, 3, 4])
        cache = [[paddle.randn([2, 5, 3, 4]) for _ in "kv"] for _ in range(2)]
        for _ in range(3):
            token, cache = step(token, cache)
        return token

    assert same_as_eager(scenario).translations == 1
    sot.reset()
    assert same_as_eager(scenario, dynamic=False).translations == 3


def generate(token, layers, turns):
    cache, position = [[token * 1, token * 2] for _ in layers], 0
    for _ in range(turns):
        token, cache = attend(model(token, layers), cache)
        position += 1
        token = token / position
    return token


def test_a_loop_with_a_key_value_cache_has_one_translation_for_all_turns_but_the_first(same_as_eager):
    token, layers = paddle.randn([2, 1, 3, WIDTH]), weights(2)
    same_as_eager(lambda jit: jit(generate)(token, layers, 6))
    first, turn = traced_ops(generate, token, layers, 6)
    assert first == turn + 4


def test_a_loop_over_layers_that_was_given_a_cache_stays_whole():
    def forward(token, layers, cache):
        for weight, (keys, values) in zip(layers, cache):
            token = token @ weight + (keys * values).sum(1, keepdim=True)
        return token

    cache = [[paddle.randn([2, 5, 3, WIDTH]) for _ in "kv"] for _ in range(3)]
    assert len(traced_ops(forward, paddle.randn([2, 1, 3, WIDTH]), weights(3), cache)) == 1
