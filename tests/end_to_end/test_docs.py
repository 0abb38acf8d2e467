import re
import runpy
from pathlib import Path

import pytest

import sot

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), ROOT / "packages" / "sot-executor" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCES = [
    path
    for folder in ("packages", "src", "tests", "benchmarks", "examples")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".py", ".c", ".h", ".txt")
]


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(examples(page)), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))
    assert sot.stats().internal_errors == 0


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        destination = page.parent / target if target else page
        assert destination.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", destination.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_excerpts_paths_and_sessions_exist(page):
    for excerpt in examples(page, "py"):
        assert any(excerpt in path.read_text(encoding="utf-8") for path in SOURCES if "src" in path.parts), excerpt
    text = page.read_text(encoding="utf-8")
    for path in re.findall(r"`(\w+/(?:\w+/)*(?:\w+\.(?:py|c|h))?)`", text):
        assert path == "dist/" or any(f"/{path}" in source.as_posix() for source in SOURCES), path
    for session in re.findall(r"nox -s ([a-z_]+)", text):
        assert f"def {session}(" in (ROOT / "noxfile.py").read_text(encoding="utf-8")


def test_the_exported_ocr_model_gives_paddles_result(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["exported_ocr.py"])
    runpy.run_path(str(ROOT / "examples" / "exported_ocr.py"), run_name="__main__")
    differences = [float(found) for found in re.findall(r"at most (\S+)", capsys.readouterr().out)]
    assert len(differences) == 3 and max(differences) < 1e-5


def test_the_quickstart_prints_its_speed_up_and_its_difference(capsys):
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"), run_name="__main__")
    lines = dict(line.split(":") for line in capsys.readouterr().out.splitlines())
    assert lines["speed-up"].endswith("x") and float(lines["difference"].split()[0]) < 1e-5
