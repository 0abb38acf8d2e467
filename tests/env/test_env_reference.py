"""The generated files are current, and say what the model does."""

import re
from pathlib import Path

import pytest

import sot_env
from sot_env import reference

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", reference.FILES)
def test_generated_file_is_current(name):
    written = (ROOT / name).read_text(encoding="utf-8")
    assert written == reference.FILES[name](), "run: python -m sot_env.reference ."


@pytest.mark.filterwarnings("error")
def test_the_example_sets_every_field_to_its_default_once_uncommented():
    defaults = sot_env.settings()
    Path(".env").write_text(re.sub(r"(?m)^# (?=SOT_)", "", reference.env_example()), encoding="utf-8")
    assert sot_env.reload() is defaults
    assert all(origin.startswith(".env") for origin in sot_env.origins().values())
