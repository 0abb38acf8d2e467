"""Paddle's public API, translated and eagerly.

Each line of `cases/*.txt` is a case, over the arguments that `conftest.py` names. `{a b}` stands for one case with
each word. A case is captured whole and serves every size after three translations, unless its comment says:

    # breaks: REASON    the graph breaks, for the reason with this id
    # breaks on some data
    # static            more translations are needed, as when sizes are specialised

Static sizes are tried with gradients, and symbolic ones without. SWEEP_THOROUGH=1 adds the other way round.
"""

import os
import re
from pathlib import Path

import paddle
import pytest

import sot
from sot_executor.paddle_abi.version import PADDLE_3_2


def read_cases():
    for path in sorted(Path(__file__).with_name("cases").glob("*.txt")):
        for line in path.read_text().replace("\n    ", " ").splitlines():
            template, _, note = map(str.strip, line.partition("#"))
            words = re.search(r"\{([\w\s]+)\}", template)
            for word in words[1].split() if words else [""] * bool(template):
                yield (template.replace(words[0], word) if words else template), note


CASES = dict(read_cases())


@pytest.mark.parametrize("symbolic_gradients", [False, True] if os.environ.get("SWEEP_THOROUGH") else [False])
@pytest.mark.parametrize("case", CASES)
def test_same_as_eager(compare, case, symbolic_gradients):
    breaks = re.search(r"breaks: ([\w-]+)", CASES[case])
    if PADDLE_3_2 and not compare.runs_eagerly(case):
        pytest.skip("this Paddle lacks the function, or this form of it")
    may_break = breaks or "breaks on some data" in CASES[case]
    comparison = compare(case, fullgraph=not may_break)
    for _ in ("cold", "warm"):
        comparison.call(3, 4, gradients=not symbolic_gradients)
    before = sot.stats().translations
    returned = [comparison.call(*sizes, gradients=symbolic_gradients) for sizes in ((5, 6), (4, 7), (3, 4), (7, 8))]
    assert any(returned) or symbolic_gradients, "the case fails in eager mode"
    assert may_break or "static" in CASES[case] or symbolic_gradients or sot.stats().translations - before <= 2
    comparison.call(7, 8, strided=True)
    for _ in range(6 if {"rate", "step"} & {*comparison.names} else 1):
        comparison.call(7, 8, hostile=True)
    for sizes in ((1, 5), (4, 1)):
        comparison.call(*sizes, gradients=symbolic_gradients)
    if breaks:
        with pytest.raises(sot.GraphBreakError, match=rf"\[{breaks[1]}\]"):
            compare(case, fullgraph=True).call(3, 4)


def test_covers_400_functions():
    owners = {"paddle": paddle, "F": paddle.nn.functional, "linalg": paddle.linalg}
    calls = {call for case in CASES for call in re.findall(r"(\w+)\.(\w+)\(", case)}
    functions = {getattr(owners.get(owner, paddle.Tensor), name, None) for owner, name in calls}
    assert len(functions - {None}) >= 400


@pytest.mark.needs_paddle_3_3("lacks layers that the cases are written for")
def test_covers_every_layer():
    abstract = {"Layer", "RNNCellBase"}
    need_a_gpu = {"SyncBatchNorm"}
    used = {getattr(paddle.nn, name, None) for case in CASES for name in re.findall(r"(\w+)\(", case)}
    used |= {getattr(paddle.nn, name) for name in abstract | need_a_gpu}
    members = vars(paddle.nn)
    layers = {name: cls for name, cls in members.items() if isinstance(cls, type) and issubclass(cls, paddle.nn.Layer)}
    assert [name for name, cls in layers.items() if cls not in used] == []
