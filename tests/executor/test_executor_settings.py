import logging

import paddle
import pytest

import sot
from sot_executor.translation import translator


def f(x):
    return x * 2 + 1


def run(function, *sizes):
    for size in sizes:
        x = paddle.ones(size if isinstance(size, list) else [size, 2])
        result = function(x)
        assert (result.shape, result.tolist()) == (x.shape, f(x).tolist())
    return sot.stats()


@pytest.mark.needs_paddle_3_3("has small graphs replayed")
def test_an_empty_input_falls_back_once_and_other_sizes_stay_compiled():
    fast = sot.symbolic_translate(f)
    stats = run(fast, 3, 0, 0, [0, 7], 3)
    assert (stats.translations, stats.graphs, stats.fallbacks, stats.native_runs) == (2, 1, 1, 1)
    assert run(fast, [3, 0]).fallbacks == 2


@pytest.mark.parametrize("setting", ["enable_0_size_fallback", "allow_dynamic_shape"])
def test_an_empty_input_is_compiled_if_either_setting_is_off(setting):
    with sot.override(**{setting: False}):
        stats = run(sot.symbolic_translate(f), 0, 0)
    assert (stats.graphs, stats.fallbacks, stats.cache_hits) == (1, 0, 1)


def test_a_setting_takes_effect_on_code_that_is_already_cached():
    fast = sot.symbolic_translate(f)
    assert run(fast, 0).fallbacks == 1
    with sot.override(enable_0_size_fallback=False):
        assert run(fast, 0).graphs == 1


def test_reset_reads_the_environment_again(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SOT_ENABLE_0_SIZE_FALLBACK", "0")
        sot.reset()
        assert run(sot.symbolic_translate(f), 0).fallbacks == 0
    sot.reset()
    assert run(sot.symbolic_translate(f), 0).fallbacks == 1


def test_thirty_different_arguments_pass_the_limit_of_twenty_with_one_warning():
    fast, x = sot.symbolic_translate(lambda x, shape: x * len([*shape])), paddle.ones([1])
    with pytest.warns(sot.TranslationWarning, match=r"20 times.*len\(shape\)") as caught:
        assert [fast(x, (0,) * n).item() for n in list(range(30)) * 2] == list(range(30)) * 2
    assert (len(caught), sot.stats().cache_hits) == (1, 20)


def test_disable_runs_everything_eagerly():
    with sot.override(disable=True):
        assert sot.symbolic_translate(lambda: sot.psdb.in_sot())() is False
        assert run(sot.symbolic_translate(f), 2, 2) == sot.stats()
    assert (sot.stats().translations, sot.stats().graphs) == (0, 0)


@pytest.mark.parametrize(("size", "runs"), [(2, 1), (3, 0)])
@pytest.mark.needs_paddle_3_3("has small graphs replayed")
def test_small_graphs_skip_the_backend(size, runs):
    with sot.override(min_graph_size=size):
        assert run(sot.symbolic_translate(f), 2, 2).native_runs == runs


def test_chosen_graphs_skip_the_backend():
    compiled = []
    fast = sot.symbolic_translate(f, backend=lambda graph, _: compiled.append(graph.name) or graph, dynamic=False)
    with sot.override(force_fallback_sir_ids="1-2"):
        run(fast, 1, 2, 3, 4)
    assert compiled == ["graph0", "graph3"]


@pytest.mark.parametrize(
    ("options", "settings", "translations"),
    [
        ({}, {}, 2),
        ({"dynamic": True}, {}, 1),
        ({"dynamic": False}, {}, 4),
        ({}, {"allow_dynamic_shape": False}, 4),
        ({}, {"specialized_dim_numbers": "01"}, 3),
    ],
)
def test_when_sizes_become_symbolic(options, settings, translations):
    with sot.override(**settings):
        assert run(sot.symbolic_translate(f, **options), 2, 3, 4, 1).translations == translations


@pytest.mark.parametrize(("specialised", "translations"), [("no", 2), ("0", 3)])
def test_a_size_of_zero_can_be_symbolic(specialised, translations):
    rows = sot.symbolic_translate(lambda x: x.shape[0] + 1)  # an op would still treat empty tensors apart
    with sot.override(specialized_dim_numbers=specialised, enable_0_size_fallback=False):
        assert [rows(paddle.ones([size])) for size in (2, 3, 0, 1)] == [3, 4, 1, 2]
    assert sot.stats().translations == translations


def test_the_unsafe_fast_path_stops_looking():
    state = {"flag": False}
    fast, x = sot.symbolic_translate(lambda x: x + 1 if state["flag"] else x - 1), paddle.ones([1])
    with sot.override(unsafe_cache_fastpath=True):
        for _ in range(40):
            fast(x)
        state["flag"] = True
        assert fast(x).item() == 0
    assert fast(x).item() == 2


def test_guards_agree_with_their_reference():
    layer = paddle.nn.Sequential(paddle.nn.Linear(2, 2), paddle.nn.LayerNorm(2))
    fast = sot.symbolic_translate(layer)
    with sot.override(enable_strict_guard_check=True):
        assert all(paddle.allclose(fast(x), layer(x)) for x in (paddle.rand([n, 2]) for n in (1, 1, 2, 3, 3)))
    assert sot.stats().cache_hits == 3


@pytest.mark.parametrize("limit", ["SECONDS_FOR_ONE_CODE", "SECONDS_IN_ALL"])
def test_translation_stops_when_its_time_is_up(monkeypatch, limit):
    monkeypatch.setattr(translator, limit, -1)
    with pytest.warns(sot.TranslationWarning, match="limit of time"):
        assert run(sot.symbolic_translate(f), 2, 2).graphs == 0
    with sot.override(enable_compile_time_limit=False):
        assert run(sot.symbolic_translate(f), 2).graphs == 1


def test_each_log_level_adds_detail(caplog):
    def branching(x):
        return x + 1 if x.sum() > 0 else x

    def logged(level):
        sot.reset()
        caplog.clear()
        with caplog.at_level(logging.INFO, "sot"), sot.override(log_level=level):
            for size in (1, 2):
                sot.symbolic_translate(branching)(paddle.ones([size]))
        return "\n".join(caplog.messages)

    assert logged(0) == ""
    assert f"graph break at {__file__}:{branching.__code__.co_firstlineno + 1}" in logged(1)
    assert "again" in logged(1) and "graph0(" not in logged(1)
    assert "graph0(" in logged(2) and "guards:" not in logged(2)
    assert "guards:" in logged(3) and "def translated" not in logged(3)
    assert "def translated" in logged(4)
