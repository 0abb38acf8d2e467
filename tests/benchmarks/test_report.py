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


def laboratory(**exceptions):
    """sot is ten times as fast as eager on two workloads, apart from the contenders that are given other results."""
    usual = {"eager": {"ms": 20.0}, "builtin": {"ms": 40.0}, "sot": {"ms": 2.0}}
    results = {name: usual | exceptions.get(name, {}) for name in ("first", "second")}
    return SimpleNamespace(measure=lambda *args, **options: results)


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


def test_a_rivals_failure_is_left_out_of_the_mean(report):
    text = report.sections.small(laboratory(second={"builtin": {"error": "mismatch"}, "sot": {"ms": 0.5}}))
    assert cells(text, "first") == ["20.0", "40.0", "2.00", "10.0x", "20.0x"]
    assert cells(text, "second") == ["20.0", "failed", "0.500", "40.0x", "failed"]
    assert cells(text, "**geometric mean**") == ["", "", "", "20.0x", "20.0x"]


def test_a_failure_of_sot_spoils_the_mean(report):
    text = report.sections.small(laboratory(first={"sot": {"error": "mismatch"}}))
    for label in ("first", "**geometric mean**"):
        assert cells(text, label)[-2:] == ["failed", "failed"]


def test_published_models_need_their_libraries(report, tmp_path, monkeypatch):
    monkeypatch.delenv("MODEL_LIBRARIES", raising=False)
    with pytest.raises(SystemExit, match="MODEL_LIBRARIES"):
        report.sections.training(report.sections.Laboratory(tmp_path, tmp_path, tmp_path))
