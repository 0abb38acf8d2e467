"""A few of the random tensor programs. `fuzz_tensors.py` runs any number, and shrinks those that fail."""

import collections
from dataclasses import replace

from fuzz_tensors import Program, find_fault, shrink, write_program

from sot_kernels import ops


def test_programs_run_as_machine_code_and_give_eagers_answers():
    counts = collections.Counter()
    for seed in range(5):
        assert find_fault(write_program(seed), counts) is None, f"seed {seed}"
    assert counts["native calls"] > counts["calls"] / 2


def test_a_seed_fixes_its_program():
    assert write_program(7) == write_program(7) != write_program(8)


def test_a_small_error_in_a_rule_is_told_from_rounding_and_shrunk(monkeypatch, request):
    program = Program((("tanh", 0, 0), ("mean -1", 0, 0)), "nowhere", "float32", False, (2,))
    assert find_fault(program) is None
    mean = ops.mean
    monkeypatch.setattr(ops, "mean", lambda x, axes: mean(x, axes) * 1.0001)
    request.getfixturevalue("own_cache")  # the shared one knows nothing of the patch
    assert "result" in find_fault(program)
    assert shrink(program) == replace(program, steps=program.steps[1:])
