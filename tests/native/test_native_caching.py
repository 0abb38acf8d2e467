"""Graphs from the disk cache and from the background give what freshly compiled ones do."""

import logging
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import paddle
import pytest

import sot
import sot_executor
from sot_executor.backends.native import assembly, background
from sot_kernels.building import Request
from sot_kernels.runtime import workers

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture
def lowered(monkeypatch):
    """The graphs that the cache did not have."""
    graphs, assemble = [], assembly.assemble
    monkeypatch.setattr(assembly, "assemble", lambda graph: graphs.append(graph) or assemble(graph))
    return graphs


def ramp(*shape):
    return paddle.linspace(-2, 2, int(np.prod(shape))).reshape(shape)


def mixed(x, out, scale, axis, dtype):
    """Two regions, with a replayed op between them, a write and a view."""
    y = paddle.kron((x * scale).tanh().cumsum(axis), x)
    out.add_(x)
    return (y + 1).astype(dtype)[1:], paddle.full([2], scale)


def test_a_graph_is_lowered_once_and_any_difference_counts(compiled, lowered):
    usual = {"shape": (3, 3), "scale": 0.5, "axis": 0, "dtype": paddle.float32}
    changes = [{}, {"shape": (3, 4)}, {"scale": 0.0}, {"scale": -0.0}, {"axis": 1}, {"dtype": paddle.float64}]
    for change in changes * 2:
        sot.reset()
        shape, *others = (usual | change).values()
        assert compiled(mixed).check(lambda: [ramp(*shape), ramp(*shape), *others], atol=1e-3)  # noqa: B023
    assert len(lowered) == len(changes)


def test_a_cached_region_that_declines_replays_the_new_graph(compiled, lowered):
    def double(x, y):
        return x.add_(y * 2) + y

    for _ in range(2):
        sot.reset()
        subject = compiled(double)
        assert subject.check(lambda: [ramp(4), ramp(4)]) == 1
        assert subject.check(lambda: [(x := ramp(4)), x[:]]) == 0
    assert len(lowered) == 1


def test_a_replayed_index_may_have_an_ellipsis(compiled, lowered):
    def assign(x):
        y = x * 2
        y[..., x[0] > -1.5] = 0.0
        return y + 1

    for _ in range(2):
        sot.reset()
        assert compiled(assign).check(lambda: [ramp(2, 4)])
    assert len(lowered) == 1


def test_any_file_of_the_cache_may_be_missing(compiled, own_cache):
    def check():
        sot.reset()
        assert compiled(lambda x: x.exp() * 3).check(lambda: [ramp(5)]) == 1

    check()
    for path in list(own_cache.iterdir()):
        path.unlink()
        check()


def test_a_folder_that_cannot_be_written_gets_one_warning(compiled, tmp_path, caplog):
    (tmp_path / "file").touch()
    with sot.override(cache_dir=tmp_path / "file" / "cache"), caplog.at_level(logging.WARNING, "sot"):
        for size in (3, 4):
            assert compiled(lambda x: x * 5).check(lambda: [ramp(size)]) == 1  # noqa: B023
    (message,) = caplog.messages
    assert str(tmp_path / "file" / "cache") in message


SCRIPT = """
import os, sys
import paddle, sot
from paddle.nn.functional import dropout, relu

def function(x):
    return relu(dropout(x * 2, 0.5)).sum() + relu(-x).sum()

def answer(function):
    paddle.seed(1)
    return float(function(paddle.arange(64, dtype="float32") - 3))

for path in sys.argv[1:]:
    os.utime(path)
fast = sot.symbolic_translate(function)
print([answer(fast) for _ in range(2)][1] == answer(function), "sot_kernels.building" in sys.modules)
"""


def test_a_second_process_imports_no_compiler_until_a_rule_is_edited(tmp_path):
    copy = shutil.copytree(Path(sot_executor.__file__).parent, tmp_path / "path" / "sot_executor")
    variables = {"PYTHONPATH": str(copy.parent), "SOT_CACHE_DIR": str(tmp_path / "cache")}

    def run(*edited_after_import):
        command = [sys.executable, "-c", SCRIPT, *edited_after_import]
        return subprocess.check_output(command, env=os.environ | variables, text=True).strip()

    assert [run(copy / "graph" / "replay.py"), run(), run()] == ["True True", "True True", "True False"]
    with (copy / "backends" / "native" / "rules" / "activations.py").open("a") as rules:
        rules.write("\nfrom .registry import RULES, Rule\nRULES['relu'] = Rule(lambda context, x: abs(x), False)\n")
    assert run() == "False True"


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def until_compiled(call):
    until(lambda: call() or sot.stats().native_runs)


@pytest.fixture
def held_back(monkeypatch):
    """Background work waits for this event."""
    event, finish = threading.Event(), background.Job.finish
    monkeypatch.setattr(background.Job, "finish", lambda *args: event.wait() and finish(*args))
    with sot.override(background_compile=True):
        sot.reset()
        yield event
    event.set()


def checked(function):
    fast = sot.symbolic_translate(function)
    return lambda: np.testing.assert_allclose(fast(ramp(6)).numpy(), function(ramp(6)).numpy(), 1e-5)


def test_a_graph_is_replayed_until_another_process_has_built_it(held_back, monkeypatch, lowered):
    monkeypatch.setattr(Request, "start", None)
    call = checked(lambda x: x.sin() * 7)
    for _ in range(3):
        call()
    assert sot.stats().native_runs == 0
    held_back.set()
    until_compiled(call)

    held_back.clear()
    sot.reset()
    call()
    call()
    assert (sot.stats().native_runs, len(lowered)) == (1, 1)


@pytest.mark.needs_paddle_3_3("has no compiled gradients")
def test_gradients_in_the_background_and_without_a_worker(held_back, monkeypatch):
    def call():
        x = ramp(300, 100)
        x.stop_gradient = False
        fast(x).backward()
        np.testing.assert_allclose(x.grad.numpy(), 3 * np.exp(x.numpy()), 1e-5)

    monkeypatch.setattr(workers, "_command", lambda: None)
    fast = sot.symbolic_translate(lambda x: (x.exp() * 3).sum())
    held_back.set()
    until_compiled(call)


def test_a_forked_child_finishes_what_its_parent_began(held_back, monkeypatch):
    def child():
        held_back.set()
        until_compiled(call)

    monkeypatch.setattr(workers, "_command", lambda: None)
    call = checked(lambda x: x.cos() * 11)
    call()
    call()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_a_failure_in_the_background_is_reported_once(held_back, monkeypatch):
    monkeypatch.setattr(workers, "_command", lambda: None)
    monkeypatch.setattr(Request, "build", lambda _: 1 / 0)
    call = checked(lambda x: x.cos() * 13)
    held_back.set()
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        until(lambda: call() or sot.stats().internal_errors)
    call()
    assert (sot.stats().internal_errors, sot.stats().native_runs) == (1, 0)
