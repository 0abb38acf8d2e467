"""Running a program eagerly and translated, and finding the first thing that differs."""

import contextlib
import functools
import gc
import itertools
import random
import re
import sys
import traceback
import warnings
from collections import OrderedDict, deque
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import paddle

import sot
from sot_executor.base import reasons
from sot_executor.capture.vm.handlers import HANDLERS
from sot_executor.reporting import reporter as reporting

CALLS = 5
_PRELUDE = compile(Path(__file__).with_name("fuzz_prelude.py").read_text(encoding="utf-8"), "<prelude>", "exec")
_DYNAMIC = (None, None, None, True, False)
_OURS = ("<prelude>", "<fuzz>")
_ADDRESS = re.compile(r"0x[0-9a-f]+")

# Changes made between two calls, which only guards can notice.
_PATCHES = [
    "Box.shared = 9",
    "Box.bump = lambda self, by: by - 1",
    "Box.extra = property(lambda self: 4)",
    "Box.__bool__ = lambda self: False",
    "Child.double = 3",
    "scaled.__defaults__ = (5,)",
    "scaled.__code__ = (lambda v, by=0: v + by).__code__",
    "counter = _make_counter()",
    "abs = lambda v: v",
    "SHARED = [7]",
]
# Each input is drawn from these. One of them changes between most calls, and the rest stay, so that guards are tried.
_CHOICES = {
    "rows": [(2, 2), (3, 3), (1, 2), (4, 1), (3, 2)],
    "fill": [0, 1, -3],
    "n": [0, 1, 2, 3, 5, -1],
    "m": [0, 1, 2, 4, True],
    "a": [[1, 2], [3, 0, 1], [2, 1], [], [1, 2, 4]],
    "d": [{"k": 1, "j": 2}, {"j": 2, "k": 1}, {"k": 3}, {1: 0, "k": 1}, OrderedDict(k=1, j=2)],
    "s": [{1, 2}, {0, 8}, {8, 0}, set()],
    "limit": [None, 2],
    "class": ["Box", "Child"],
    "alias": "none none y=x y=view b=a a=SHARED p=o items=a t=x d=TABLE it=a NESTED=a,b NESTED=a,a SPACE=b".split(),
    "rate": [0.5, 0.25, 2.0, -1.5, 3],
    "patch": [None, None, *_PATCHES],
    "row": [0, 0, 0, 9],
    "handling": [False, False, True],
}


class Injected(Exception):
    """A fault put into the translator on purpose."""


def plan_calls(seed):
    chance = random.Random(seed)
    plans = [{name: chance.choice(options) for name, options in _CHOICES.items()} | {"patch": None}]
    while len(plans) < CALLS:
        changed = chance.sample([*_CHOICES, "alias", "alias", "fill", "row", "n", "patch"], chance.choice([0, 1, 1, 2]))
        plans.append({**plans[-1], **{name: chance.choice(_CHOICES[name]) for name in changed}})
    return plans


def _tensor(rows, fill):
    return paddle.to_tensor(np.arange(fill, fill + 2 * rows, dtype="float32").reshape(rows, 2))


def make_arguments(plan, namespace):
    alias, box = plan["alias"], namespace[plan["class"]]
    x, y = (_tensor(rows, plan["fill"]) for rows in plan["rows"])
    y = x if alias == "y=x" else x[:1] if alias == "y=view" else y
    a = namespace["SHARED"] if alias == "a=SHARED" else plan["a"].copy()
    b = a if alias == "b=a" else [2, 5]
    d = namespace["TABLE"] if alias == "d=TABLE" else plan["d"].copy()
    o = box(1, a if alias == "items=a" else [4, 1])
    p = o if alias == "p=o" else namespace["Box"](2, [0])
    o.t = x if alias == "t=x" else o.t
    if alias.startswith("NESTED"):
        namespace["NESTED"][:] = a, a if alias == "NESTED=a,a" else b
    if alias == "SPACE=b":
        namespace["SPACE"].items = b
    it = iter(a if alias == "it=a" else [3, 1, 2])
    return x, y, plan["n"], plan["m"], a, b, d, plan["s"].copy(), deque([1, 2], plan["limit"]), o, p, abs, it


def picture(value, seen):
    """Plain data that is equal for two values if nothing tells them apart, including which parts are shared."""
    cls = type(value)
    if cls in (int, float, bool, type(None)) or (callable(value) and not hasattr(value, "items")):
        return getattr(value, "__qualname__", None) or _ADDRESS.sub("", repr(value))
    if cls is str:
        return _ADDRESS.sub("", value)
    if isinstance(value, tuple):
        return cls.__name__, [picture(item, seen) for item in value]
    if id(value) in seen:
        return "same as", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    return cls.__name__, picture(_contents(value), seen)


def _contents(value):
    if isinstance(value, paddle.Tensor):
        return str((value.dtype, value.shape, value.stop_gradient, value.tolist()))
    if isinstance(value, BaseException):
        entries = traceback.walk_tb(value.__traceback__)
        lines = tuple((frame.f_code.co_name, line) for frame, line in entries if frame.f_code.co_filename in _OURS)
        return value.args, lines, value.__context__, value.__cause__, value.__suppress_context__
    if isinstance(value, dict):
        return tuple(value.items())
    if isinstance(value, (list, set, deque)):
        return tuple(value)
    if isinstance(value, Iterator):
        return type(value) is value.__class__, _drain(value)
    return tuple(vars(value).items())


def _drain(iterator):
    items = []
    try:
        items.extend(itertools.islice(iterator, 6))
    except (Exception, GeneratorExit) as error:
        items.append(error)
    return tuple(items)


def _attempt(function, arguments):
    try:
        return function(*arguments)
    except (Exception, GeneratorExit) as error:
        return error


def observe(code, plans, jit):
    """For each call, all that it returned, raised and changed."""
    namespace = {"__name__": "program"}
    exec(_PRELUDE, namespace)
    exec(code, namespace)
    main, observations = jit(namespace["main"]), []
    paddle.seed(0)
    for plan in plans:
        arguments = make_arguments(plan, namespace)
        namespace["ROWS"][0], namespace["RATE"] = plan["row"], plan["rate"]
        exec(plan["patch"] or "", namespace)
        if plan["handling"]:
            try:
                raise LookupError("outer")
            except LookupError:
                outcome = _attempt(main, arguments)
        else:
            outcome = _attempt(main, arguments)
        state = {"outcome": outcome, "log": tuple(namespace["log"]), "grad": paddle.is_grad_enabled()}
        state |= {"left over": sys.exception(), "shared": namespace["Box"].shared, "arguments": arguments}
        state |= {name: namespace[name] for name in ("COUNT", "SHARED", "TABLE", "WEIGHT", "NESTED", "SPACE", "kept")}
        seen = {}
        observations.append({name: picture(value, seen) for name, value in state.items()})
        while namespace["kept"]:
            with contextlib.suppress(Exception, GeneratorExit):
                namespace["kept"].pop().close()
        namespace["log"].clear()
        paddle.set_grad_enabled(True)
    return observations


@contextlib.contextmanager
def _recorded_faults():
    faults, report = [], reporting.Reporter.stop

    def stop(self, stop, where, cause=None, forbidden=False):
        if stop.reason is reasons.INTERNAL_ERROR and not isinstance(cause, Injected):
            faults.append(f"internal error at {where}:\n{''.join(traceback.format_exception(cause, limit=-3))}")
        report(self, stop, where, cause, forbidden)

    with mock.patch.object(reporting.Reporter, "stop", stop):
        yield faults


def _injecting(seed):
    """Make the handlers of a few instructions fail: before they have done anything, as a fault in them would."""
    chance, clock = random.Random(seed), itertools.count()
    moments = set(itertools.accumulate(int(chance.expovariate(1 / 200)) + 1 for _ in range(3)))

    def faulty(handler, *args):
        if next(clock) in moments:
            raise Injected
        return handler(*args)

    return mock.patch.dict(HANDLERS, {op: functools.partial(faulty, handler) for op, handler in HANDLERS.items()})


@contextlib.contextmanager
def _undisturbed():
    """No warnings or reports from finalisers, and no collection at a moment that differs between the two runs."""
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"), mock.patch.object(sys, "unraisablehook", id):
            yield
    finally:
        gc.enable()


def find_fault(source, seed, inject=False):
    """A description of the first difference from eager or internal error, or None."""
    with _undisturbed():
        code, plans = compile(source, "<fuzz>", "exec"), plan_calls(seed)
        expected = observe(code, plans, lambda main: main)
        sot.reset()
        with _recorded_faults() as faults, _injecting(seed) if inject else contextlib.nullcontext():
            found = observe(code, plans, sot.symbolic_translate(dynamic=_DYNAMIC[seed % len(_DYNAMIC)]))
    if faults:
        return faults[0]
    for call, (plan, eager, translated) in enumerate(zip(plans, expected, found, strict=True)):
        for name in eager:
            if eager[name] != translated[name]:
                wanted, got = _narrow(eager[name], translated[name])
                return f"call {call} differs in {name}: {plan}\n  eager:      {wanted}\n  translated: {got}"
    return None


def _narrow(left, right):
    """The smallest parts that differ and are still long enough to recognise."""
    if isinstance(left, (list, tuple)) and type(left) is type(right) and len(str(left)) + len(str(right)) > 300:
        for one, other in itertools.zip_longest(left, right, fillvalue="nothing"):
            if one != other:
                return _narrow(one, other)
    return left, right


def shrink(source, seed, inject):
    """Remove statements, and lift blocks out of theirs, for as long as a fault remains."""
    lines, position = source.splitlines(), 0
    while position < len(lines):
        for candidate in _without(lines, position):
            with contextlib.suppress(SyntaxError, KeyError):
                if find_fault("\n".join(candidate), seed, inject):
                    lines = candidate
                    break
        else:
            position += 1
    return "\n".join(line for line in lines if line)


def _without(lines, position):
    def indent(line):
        return len(line) - len(line.lstrip())

    head, depth = lines[position], indent(lines[position])
    if "log" in head and ("len(log)" in head or head.strip() in ("log.append(0)", "log.append(n)")):
        return  # these make the program end
    body = list(itertools.takewhile(lambda line: indent(line) > depth, lines[position + 1 :]))
    rest = lines[position + 1 + len(body) :]
    clauses = (" ", "except", "else", "finally")
    rest = list(itertools.dropwhile(lambda line: indent(line) >= depth and line[depth:].startswith(clauses), rest))
    yield lines[:position] + rest
    if body and depth:
        yield lines[:position] + [line[4:] for line in body] + rest
        yield [*lines[:position], " " * depth + "pass", *rest]
    elif depth and head.strip() != "pass":
        yield [*lines[:position], " " * depth + "pass", *lines[position + 1 :]]
