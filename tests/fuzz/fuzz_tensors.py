"""Compare random tensor programs, compiled, with eager Paddle: results, gradients and writes to the inputs.

A seed fixes a program and its calls, whose sizes and numbers vary and whose data has ties and corner values.

A program can magnify rounding without limit, so no fixed tolerance would do. Where the two differ, the eager program is
run again with random errors of a few units in the last place, put in wherever an op may round. The compiled answer is
right if it is as near to eager's as those runs are. Exact ops get no error, so a wrong tie or kink cannot hide.

    python tests/fuzz/fuzz_tensors.py --count 500
    python tests/fuzz/fuzz_tensors.py --first 1234 --count 1 --shrink
"""

import argparse
import collections
import math
import random
import sys
import time
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
from fuzz_tensor_ops import ABSOLUTE, ALIASING, EXACT, STEPS

import sot
from sot_executor.backends.native import compile_native, replayed_nodes

CORNERS = [0.0, -0.0, 3.0, -3.0, 6.0, 5e-16, -1e-20, 1e-40, 25.0, -100.0, 1e9, -1e9, math.inf, -math.inf, math.nan]
NUMBERS = [0.3, 0.7, 0.0, 1.0, 2.0, 3.0, -1.0, 0.5, 1e-20, 1e39]
PARAMETERS = {"matrix": (4, 4), "filters": (4, 4, 3, 3), "scale": (4,), "bias": (4,)}
CALLS = 6
ULPS, NOISY_RUNS, MARGIN = 4, 60, 4  # the size of an error, the most runs with errors, and the room around them


@dataclass(frozen=True)
class Program:
    steps: tuple  # a name, and how many values back each operand is
    mode: str  # where `backward()` is called: "nowhere", "outside" or "inside"
    dtype: str
    dynamic: bool | None
    calls: tuple  # the seed of each call's arguments


def write_program(seed):
    rng = random.Random(seed)
    steps = [(rng.choice(list(STEPS)), rng.choice([0, 0, 0, 1]), rng.randrange(5)) for _ in range(rng.randint(3, 10))]
    mode, dtype = rng.choice(["nowhere", "outside", "inside"]), rng.choice(["float32", "float32", "float64"])
    return Program(tuple(steps), mode, dtype, rng.choice([None, True]), tuple(rng.sample(range(10**6), CALLS)))


def make_arguments(program, call):
    rng = np.random.default_rng(call)
    shape = rng.integers(1, 4), 4, rng.choice([1, 2, 3, 4, 5, 6, 21]), rng.choice([1, 2, 3, 5, 8, 9, 16, 19, 35, 70])
    has_ties, corners = rng.random() < 0.6, rng.choice(CORNERS, rng.choice([0, 0, 1, 3]))

    def tensor(shape, corners=(), varies=program.mode != "nowhere"):
        data = rng.integers(-6, 7, shape) / 2 if has_ties else rng.standard_normal(shape)
        for corner in corners:
            data[rng.random(shape) < rng.choice([0.01, 0.2 if math.isfinite(corner) else 0.03])] = corner
        return paddle.to_tensor(data.astype(program.dtype), stop_gradient=not varies)

    p = SimpleNamespace(**{name: tensor(size, corners[2:]) for name, size in PARAMETERS.items()})
    p.ids, p.s, p.k = paddle.to_tensor(rng.integers(0, 4, 4)), float(rng.choice(NUMBERS)), int(rng.integers(-1, 5))
    return tensor(shape, corners), tensor(shape, corners), p, tensor(shape, varies=False)


def as_function(program, steps=STEPS):
    chosen = [(steps[name], first, second) for name, first, second in program.steps]

    def function(x, y, p, weights):
        values = [x, y]
        for step, first, second in chosen:
            values.append(step(values[~first % len(values)], values[~second % len(values)], p))
        result = values[-1] + values[-2]
        loss = (result * weights).sum()
        if program.mode == "inside" and not loss.stop_gradient:
            loss.backward()
            return result.detach(), None
        return result, loss

    return function


def observe(program, function, call):
    """Arrays by name, or the type of the exception."""
    x, y, p, weights = make_arguments(program, call)
    paddle.seed(call)
    try:
        result, loss = function(x, y, p, weights)
        if loss is not None and not loss.stop_gradient:
            loss.backward()
    except (ValueError, RuntimeError) as error:
        return type(error)
    leaves = {"x": x, "y": y, **{name: getattr(p, name) for name in PARAMETERS}}
    seen = {"result": result, "x": x, "y": y, **{f"{name}.grad": leaf.grad for name, leaf in leaves.items()}}
    return {name: np.array(tensor.numpy()) for name, tensor in seen.items() if tensor is not None}


def with_errors(name, rng):
    """A step as another correct implementation might compute it."""

    def noise(x):
        """Sometimes the same for all elements, since equal ones may cancel exactly."""
        shape = x.shape if rng.random() < 0.7 else [1] * x.ndim
        return paddle.to_tensor(rng.uniform(-ULPS, ULPS, shape), x.dtype) * paddle.finfo(x.dtype).eps

    def largest(x):
        return float(np.abs(np.nan_to_num(x.numpy(), posinf=0, neginf=0)).max())

    def blurred(x, on_gradient):
        x = x.clone() if name in EXACT else x * (1 + noise(x))
        if not x.stop_gradient:  # gradients are summed in any order, even those of exact ops
            x.register_hook(lambda g: on_gradient(g * (1 + noise(g))))
        return x

    def step(a, b, p):
        error = [0.0]  # of each operand's gradient, once the result's is known

        def entering(g):
            error[0] = largest(g) if name in ABSOLUTE else 0.0
            return g

        def operand(x):
            return blurred(x, lambda g: g + noise(g) * error[0])

        p = SimpleNamespace(**vars(p) | {name: operand(getattr(p, name)) for name in PARAMETERS})
        result = blurred(STEPS[name](operand(a), operand(b), p), entering)
        return result + noise(result) if name in ABSOLUTE else result

    return STEPS[name] if name in ALIASING else step


def distance(a, b):
    """Infinite where only one is finite, or they are different infinities."""
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))


@np.errstate(all="ignore")
def difference(program, call, want, got):
    if not (isinstance(want, dict) and isinstance(got, dict)):
        return None if want == got else f"eager gives {want!r:.60}, and compiled code {got!r:.60}"
    types = [{name: (x.dtype, x.shape) for name, x in seen.items()} for seen in (want, got)]
    if types[0] != types[1]:
        return f"eager gives {types[0]}, and compiled code {types[1]}"
    limits, rng = np.finfo(program.dtype), np.random.default_rng(call)
    allowed = {name: ULPS * np.nan_to_num(np.spacing(abs(x)), posinf=0) for name, x in want.items()}
    noisy = as_function(program, {name: with_errors(name, rng) for name, _, _ in program.steps})
    for _ in range(NOISY_RUNS):
        wrong = {name: distance(got[name], want[name]) > allowed[name] for name in want}
        if not any(places.any() for places in wrong.values()):
            return None
        if isinstance(seen := observe(program, noisy, call), dict):
            for name in allowed.keys() & seen.keys():
                allowed[name] = np.maximum(allowed[name], MARGIN * distance(seen[name], want[name]))
    name = next(name for name, places in wrong.items() if places.any())
    at = tuple(np.argwhere(wrong[name])[0].tolist())
    return f"{name}{list(at)} is {got[name][at]} and not {want[name][at]} ({wrong[name].sum()} such in {limits.dtype})"


def find_fault(program, counts=None):
    """The first difference from eager code. `counts` learns how many nodes of each op ran as machine code."""
    counts, compiled = collections.Counter() if counts is None else counts, []

    def backend(graph, inputs):
        replayed = replayed_nodes(graph)
        compiled.extend(node.op for node in graph.nodes if node not in replayed)
        counts["replayed nodes"] += len(replayed)
        return compile_native(graph, inputs)

    sot.reset()
    function = as_function(program)
    fast = sot.symbolic_translate(function, backend=backend, dynamic=program.dynamic)
    # Programs this small would not repay a compiled backward pass.
    with mock.patch("sot_executor.backends.native.planning._FOR_A_NODE", 1000), sot.override(strict_mode=True):
        for call in program.calls:
            want = observe(program, function, call)
            observe(program, fast, call)  # a call that translates runs Paddle's kernels
            before = sot.stats().native_runs
            got = observe(program, fast, call)
            counts["calls"] += 1
            if sot.stats().native_runs > before:
                counts.update(["native calls", *compiled])
                counts["native nodes"] += len(compiled)
                compiled.clear()
            if fault := difference(program, call, want, got):
                return f"call {call}: {fault}"
    return None


def shrink(program):
    """Leave out steps and calls while a fault remains."""
    for field in ("calls", "steps"):
        items = getattr(program, field)
        for at in reversed(range(len(items)) if len(items) > 1 else ()):
            if find_fault(smaller := replace(program, **{field: items[:at] + items[at + 1 :]})):
                return shrink(smaller)
    return program


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=300, help="how many programs")
    parser.add_argument("--shrink", action="store_true", help="print each failing program, made as short as possible")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no more programs after this long")
    options = parser.parse_args()
    counts, deadline = collections.Counter(), time.monotonic() + options.seconds
    for seed in range(options.first, options.first + options.count):
        if time.monotonic() > deadline:
            break
        counts["programs"] += 1
        if fault := find_fault(program := write_program(seed), counts):
            counts["failed"] += 1
            if options.shrink:
                fault = find_fault(program := shrink(program))
            print(f"--- seed {seed}: {fault}\n{program}", flush=True)
    shown = ("programs", "failed", "calls", "native calls", "native nodes", "replayed nodes")
    print(", ".join(f"{counts[name]} {name}" for name in shown))
    return int(counts["failed"] > 0 or counts["native calls"] < counts["calls"] / 2)


if __name__ == "__main__":
    sys.exit(main())
