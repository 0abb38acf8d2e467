"""A few hundred of the random programs. `run.py` runs any number, and shrinks those that fail."""

from unittest import mock

import pytest
from fuzz_harness import find_fault, shrink
from fuzz_programs import write_program

import sot
from sot_executor.capture.vm.registry import models

BATCH = 40


@pytest.fixture(autouse=True)
def replay_backend():
    with sot.override(backend="replay"):
        yield


@pytest.mark.parametrize("first", range(0, 4 * BATCH, BATCH))
def test_programs_behave_as_they_do_eagerly(first):
    hits = 0
    for seed in range(first, first + BATCH):
        assert find_fault(write_program(seed), seed) is None, f"seed {seed}"
        hits += sot.stats().cache_hits
    assert hits > BATCH


def test_an_internal_error_anywhere_still_gives_eagers_answer():
    injected = 0
    for seed in range(2 * BATCH):
        assert find_fault(write_program(seed), seed, inject=True) is None, f"seed {seed}"
        injected += sot.stats().internal_errors
    assert injected > BATCH


def test_a_seed_fixes_its_program():
    assert write_program(7) == write_program(7) != write_program(8)


def test_a_wrong_translation_is_found_and_shrunk():
    source = "def main(x, y, n, m, a, *rest):\n    x = x + 1\n    a.append(5)\n    return x"
    with mock.patch.dict(models.by_id, {id(list.append): lambda t, *_: t.fixed(None)}):
        assert "differs in" in find_fault(source, 0)
        assert shrink(source, 0, inject=False) == "def main(x, y, n, m, a, *rest):\n    a.append(5)"
