"""Each field's default, its spellings, and the message for a bad value."""

import os
import pickle
from pathlib import Path

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sot_env
from sot_env import Settings, SettingsError, SettingsWarning
from sot_env.values import REPORTS, GraphIds, Reports


def load(**variables):
    os.environ.update(variables)
    return sot_env.reload()


def test_defaults():
    values = sot_env.settings().model_dump()
    assert values.pop("cache_dir").is_relative_to(os.environ["HOME"])
    assert values == {
        "disable": False,
        "background_compile": False,
        "backend": "native",
        "strict_mode": False,
        "min_graph_size": 0,
        "allow_dynamic_shape": True,
        "enable_0_size_fallback": True,
        "specialized_dim_numbers": "0",
        "max_cache_size": 20,
        "unsafe_cache_fastpath": False,
        "enable_strict_guard_check": False,
        "enable_compile_time_limit": True,
        "log_level": 0,
        "collect_info": "",
        "serialize_info": False,
        "ce_debug_mode": False,
        "force_fallback_sir_ids": "",
        "export": None,
    }


def test_settings_are_frozen_and_picklable():
    settings = load(SOT_COLLECT_INFO="compile_count", SOT_FORCE_FALLBACK_SIR_IDS="2-4")
    assert pickle.loads(pickle.dumps(settings)) == settings
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        settings.disable = True


def test_the_model_reads_the_same_sources_beneath_its_arguments():
    loaded = load(SOT_LOG_LEVEL="2", SOT_COLLECT_INFO="subgraph_info[details]", SOT_FORCE_FALLBACK_SIR_IDS="1")
    assert Settings() == loaded
    assert Settings(log_level=3).log_level == 3
    assert Settings(collect_info="compile_count").collect_info == Reports.parse("compile_count")


@pytest.mark.parametrize("case", [str.lower, str.upper, str.title])
@pytest.mark.parametrize(
    ("yes", "no"), [("y", "n"), ("yes", "no"), ("t", "f"), ("true", "false"), ("on", "off"), ("1", "0")]
)
def test_booleans_take_all_of_paddles_spellings(yes, no, case):
    settings = load(SOT_DISABLE=case(yes), SOT_ALLOW_DYNAMIC_SHAPE=f" {case(no)} ")
    assert (settings.disable, settings.allow_dynamic_shape) == (True, False)


def test_names_and_keywords_take_any_case():
    settings = load(sot_backend="PIR", Sot_Specialized_Dim_Numbers="No", SOT_LOG_LEVEL="1", sot_log_level="2")
    assert (settings.backend, settings.specialized_dim_numbers, settings.log_level) == ("pir", "no", 1)


@pytest.mark.parametrize("field", Settings.model_fields)
def test_an_empty_value_means_the_default(field):
    default = sot_env.settings()
    assert load(**{f"SOT_{field.upper()}": " "}) is default


def test_paddles_names_are_read_but_ours_win():
    settings = load(STRICT_MODE="1", SOT_STRICT_MODE="", MIN_GRAPH_SIZE="10", SOT_MIN_GRAPH_SIZE="3")
    assert (settings.strict_mode, settings.min_graph_size) == (True, 3)
    assert sot_env.origins()["strict_mode"] == "the environment, as STRICT_MODE"


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("SOT_BACKEND", "fast", "native, replay or pir"),
        ("SOT_DISABLE", "maybe", "true or false"),
        ("SOT_STRICT_MODE", "2", "true or false"),
        ("SOT_LOG_LEVEL", "debug", "a whole number, 0 or more"),
        ("SOT_LOG_LEVEL", "1.5", "a whole number, 0 or more"),
        ("SOT_MAX_CACHE_SIZE", "0", "a whole number, 1 or more"),
        ("SOT_SPECIALIZED_DIM_NUMBERS", "1", "no, 0 or 01"),
        ("SOT_COLLECT_INFO", "everything", "breakgraph_reason, subgraph_info, compile_count"),
        ("SOT_COLLECT_INFO", "subgraph_info[details", "name[option],name"),
        ("SOT_FORCE_FALLBACK_SIR_IDS", "5-3", "1,3-5"),
        ("SOT_FORCE_FALLBACK_SIR_IDS", "one", "1,3-5"),
        ("SOT_EXPORT", "C:\temp", "single quotes"),
        ("SOT_ENV_FILE", "missing.env", "a file that exists"),
    ],
)
def test_a_bad_value_gives_one_line_with_all_that_is_needed(name, value, allowed):
    with pytest.raises(SettingsError) as caught:
        load(**{name: value})
    (message,) = str(caught.value).splitlines()
    assert message.startswith(f"{name}={value!r} (from the environment)")
    assert allowed in message
    assert caught.value.__cause__ is None


@pytest.mark.parametrize(("name", "meant"), [("SOT_BAKEND", "SOT_BACKEND"), ("SOT_LOGLEVEL", "SOT_LOG_LEVEL")])
def test_a_misspelt_name_warns_with_the_nearest(name, meant):
    with pytest.warns(SettingsWarning, match=rf"{name} \(from the environment\).*Did you mean {meant}\?"):
        load(**{name: "1"})


@pytest.mark.filterwarnings("error")
def test_paddles_other_variables_are_recognised():
    load(SOT_ENABLE_FASTER_GUARD="1", SOTHEBYS="open")
    assert sot_env.ignored_variables() == {"SOT_ENABLE_FASTER_GUARD": "Guards are always evaluated in C."}


def test_folders_are_expanded_and_absolute():
    settings = load(SOT_EXPORT="graphs", SOT_CACHE_DIR="~/${PROJECT}", PROJECT="kernels")
    assert settings.export == Path.cwd() / "graphs"
    assert settings.cache_dir == Path(os.environ["HOME"], "kernels")


def test_reports_map_names_to_options():
    reports = load(SOT_COLLECT_INFO="Subgraph_Info[a, b] , compile_count,").collect_info
    assert dict(reports) == {"subgraph_info": ("a", "b"), "compile_count": ()}


def test_debug_mode_implies_two_reports_as_json_while_it_is_on():
    settings = load(SOT_CE_DEBUG_MODE="1", SOT_COLLECT_INFO="subgraph_info[details]")
    assert settings.serialize_info
    assert dict(settings.collect_info) == {"breakgraph_reason": (), "subgraph_info": ("details",)}
    with sot_env.override(ce_debug_mode=False) as plain:
        assert (plain.serialize_info, list(plain.collect_info)) == (False, ["subgraph_info"])


def test_a_huge_range_of_graph_ids_is_cheap():
    ids = load(SOT_FORCE_FALLBACK_SIR_IDS=f"1, 3 - {10**30}").force_fallback_sir_ids
    assert [number in ids for number in (1, 2, 3, 10**30, 10**30 + 1)] == [True, False, True, True, False]


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 5))))
def test_graph_ids_are_the_union_of_their_spans(spans):
    ids = GraphIds.parse(",".join(f"{first}-{first + extra}" for first, extra in spans))
    members = {first + i for first, extra in spans for i in range(extra + 1)}
    assert {number for number in range(40) if number in ids} == members
    assert ids == GraphIds.parse(members) == GraphIds.parse(str(ids))


@given(st.dictionaries(st.sampled_from(REPORTS), st.lists(st.text("abc", min_size=1), max_size=3).map(tuple)))
def test_reports_survive_being_written_and_read(options):
    reports = Reports.parse(options)
    assert dict(reports) == options
    assert hash(Reports.parse(str(reports))) == hash(reports)
