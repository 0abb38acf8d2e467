"""Saves each case of tests/sweep as a static program, and compares sot on the loaded model with Paddle's executor.

    python loaded.py [TEXT...]      # the cases that contain one of these

A case that static Paddle cannot build or run is skipped. A different answer fails; an unreadable program is listed.
"""

import collections
import multiprocessing
import os
import re
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

os.environ["GLOG_minloglevel"] = "3"  # noqa: SIM112

import paddle

import sot

SWEEP = Path(__file__).parents[1] / "sweep"
sweep = runpy.run_path(str(SWEEP / "conftest.py"))
CASES = runpy.run_path(str(SWEEP / "test_sweep.py"))["CASES"]


def saved(case, folder):
    """With the first axis of any length, if the case allows that."""
    comparison = sweep["Comparison"](case)
    examples = sweep["arguments"](comparison.names, (3, 4), 1)
    others = sweep["arguments"](comparison.names, (5, 4), 1)
    tensors = [at for at, x in enumerate(examples) if isinstance(x, paddle.Tensor)]
    shapes = [[a if a == b else None for a, b in zip(examples[at].shape, others[at].shape)] for at in tensors]
    layer = comparison.layers[0]

    class Case(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.layer = layer

        @paddle.jit.not_to_static
        def compute(self, inputs):
            args = [inputs[tensors.index(at)] if at in tensors else x for at, x in enumerate(examples)]
            return [x for x in sweep["flat"](comparison.bare(self.layer, *args)) if isinstance(x, paddle.pir.Value)]

        def forward(self, inputs):
            return self.compute(inputs)

    specs = [paddle.static.InputSpec(shape, examples[at].dtype) for shape, at in zip(shapes, tensors)]
    paddle.jit.save(paddle.jit.to_static(Case(), [specs], full_graph=True), f"{folder}/model")
    loaded = paddle.jit.load(f"{folder}/model")
    return loaded, lambda *draw: [sweep["arguments"](comparison.names, *draw)[at] for at in tensors]


def observed(function, args):
    paddle.seed(0)
    return sweep["plain"]([function(*args), paddle.rand([1])])


def outcome(case, reached):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            loaded, draw = saved(case, folder)
            rows = (3, 3) if re.search(r"\bn\b", case) else (3, 3, 5, 6)  # a number is saved as a constant
            expected = [observed(loaded, draw((n, 4), seed)) for seed, n in enumerate(rows)]
        except Exception:
            return "skipped", ""
        reached("sot")
        explained = sot.explain(loaded, backend="replay")
        try:
            for seed, (n, wanted) in enumerate(zip(rows, expected)):
                sweep["assert_same"](observed(lambda *xs: explained(*xs).result, draw((n, 4), seed)), wanted, 1e-5)
        except Exception as error:
            return "FAILED", " ".join(str(error).split())[:200]
        breaks = explained(*draw((3, 4), 0)).breaks
        stops = [x for x in breaks if x.id in ("exported-model", "failing-op", "internal-error")]
        return ("left to Paddle", stops[0].reason) if stops else ("same", "")


def work(cases, pipe):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    for case in cases:
        pipe.send(outcome(case, pipe.send))


def main():
    pending = [case for case in CASES if not sys.argv[1:] or any(text in case for text in sys.argv[1:])]
    pending = [case for case in pending if "empty" not in case]  # whose contents are anything
    counts = collections.Counter()
    while pending:
        ours, theirs = multiprocessing.Pipe()
        worker = multiprocessing.get_context("fork").Process(target=work, args=(pending[:], theirs))
        worker.start()
        theirs.close()
        is_alive = True
        while pending and is_alive:
            died = "skipped", ""  # static Paddle crashes on some cases
            try:
                if (message := ours.recv()) == "sot":
                    died = "FAILED", "the process died"
                    message = ours.recv()
            except EOFError:
                message, is_alive = died, False
            kind, detail = message
            counts[kind] += 1
            case = pending.pop(0)
            if detail:
                print(f"{kind}: {case}: {detail}", flush=True)
        worker.join()
    print(dict(counts))
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(main())
