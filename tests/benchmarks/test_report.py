"""The writer of docs/performance.md, on made-up measurements."""

import importlib
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return SimpleNamespace(**{name: importlib.import_module(f"report.{name}") for name in ("page", "sections")})


@pytest.fixture
def page(report, tmp_path):
    return report.page.Page(Path(shutil.copy(ROOT / "docs" / "performance.md", tmp_path)))


def laboratory(folder, **exceptions):
    """sot is ten times as fast as eager, apart from the workloads that are given other times."""
    usual = {"eager": 20.0, "builtin": 40.0, "sot": 2.0}
    return SimpleNamespace(
        pictures=folder, timings=lambda names, setup=None: {name: usual | exceptions.get(name, {}) for name in names}
    )


def cells(text, label):
    (row,) = [line for line in text.splitlines() if line.startswith(f"| {label} |")]
    return [cell.strip() for cell in row.split("|")[2:-1]]


def test_every_section_has_its_place_and_rewrites_only_that(report, page):
    names = ["machine", *report.sections.SECTIONS]
    for name in names:
        page.replace(name, f"old {name}.")
    old = page.path.read_text(encoding="utf-8")
    assert all(old.count(f"old {name}.") == 1 for name in names)
    page.replace("threads", r"new \1")
    assert page.path.read_text(encoding="utf-8") == old.replace("old threads.", r"new \1")


def test_a_page_without_the_markers_is_left_as_it_is(page):
    before = page.path.read_bytes()
    with pytest.raises(ValueError, match="begin unknown"):
        page.replace("unknown", "text")
    assert page.path.read_bytes() == before


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.0012345, "0.00123"), (0, "0.00"), (9.996, "10.0"), (123.4, "123"), (12345.6, "12,346"), (math.nan, "failed")],
)
def test_figures(report, value, text):
    assert report.page.figure(value) == text


def test_speed_ups_are_judged_against_their_targets(report, tmp_path, monkeypatch):
    monkeypatch.setattr(report.sections.chart, "draw", lambda *args: None)
    text = report.sections.workloads(laboratory(tmp_path, adam_update={"builtin": math.nan}))
    assert cells(text, "deepfm") == ["20.0", "2.00", "10.0x", "20.0", "2.00", "10.0x", "≥ 10x, met", "0.500x"]
    assert cells(text, "lstm_loop")[-2] == "≥ 25x, **missed**"
    assert cells(text, "adam_update")[-1] == "failed"
    assert cells(text, "**geometric mean of 12**")[-3:] == ["10.0x", "≥ 8x, met", "0.500x"]
    assert cells(text, "**geometric mean of 6**")[-2] == "≥ 4x, met"


def test_a_failure_of_sot_meets_no_target(report, tmp_path, monkeypatch):
    monkeypatch.setattr(report.sections.chart, "draw", lambda *args: None)
    text = report.sections.workloads(laboratory(tmp_path, mlp_infer={"sot": math.nan}))
    for label in ("mlp_infer", "**geometric mean of 12**"):
        assert cells(text, label)[-3:-1] == ["failed", "≥ 8x, **missed**"]


def test_published_models(report, monkeypatch):
    usual = {"eager": 6.0, "sot": 2.0, "translations": 3, "graphs": 2, "graph_breaks": 0, "cold": 4.5, "warm": 1.25}
    failed = {"eager": 6.0, "sot": math.nan}
    lab = SimpleNamespace(from_cold=lambda name: failed if name == "more_t5" else usual)
    monkeypatch.delenv("MODEL_LIBRARIES", raising=False)
    with pytest.raises(SystemExit, match="MODEL_LIBRARIES"):
        report.sections.libraries(lab)
    monkeypatch.setenv("MODEL_LIBRARIES", "anywhere")
    text = report.sections.libraries(lab)
    assert cells(text, "nlp_ernie") == ["3", "2", "0", "6.00", "2.00", "3.00x", "≥ 2x, met", "4.50", "1.25"]
    assert cells(text, "nlp_llama_decode")[6] == "≥ 4x, **missed**"
    assert cells(text, "more_t5") == ["", "", "", "6.00", "failed", "failed", "", "failed", "failed"]
    assert cells(text, "**mean of the six**")[5:7] == ["3.00x", "≥ 2.5x, met"]
    assert cells(text, "**mean of the ten**")[5] == "failed"
