"""Our listing of a code object says what `dis` does."""

import argparse
import contextlib
import dataclasses
import dis
import inspect
from types import CodeType

import pytest

from sot_executor.capture.bytecode.listing import list_instructions

RESOLVED = {*dis.hasconst, *dis.hasname, *dis.hascompare, *dis.hasjrel} - {dis.opmap.get("KW_NAMES")}


def codes_in(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@pytest.mark.parametrize("module", [argparse, contextlib, dataclasses])
def test_it_agrees_with_dis(module):
    for code in codes_in(compile(inspect.getsource(module), "module", "exec")):
        for ours, theirs in zip(list_instructions(code), dis.get_instructions(code), strict=True):
            assert (ours.opname, ours.offset, ours.positions) == (theirs.opname, theirs.offset, theirs.positions)
            assert theirs.arg in (None, ours.arg)
            assert theirs.opcode not in RESOLVED or ours.argval == theirs.argval
            assert ours.opname != "CALL_INTRINSIC_1" or ours.argval == theirs.argrepr


def test_code_without_a_table_of_lines():
    code = (lambda x: x + 1).__code__.replace(co_linetable=b"")
    assert {instr.positions.lineno for instr in list_instructions(code)} == {None}
