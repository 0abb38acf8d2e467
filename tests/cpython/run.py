"""Run modules of CPython's own regression tests with each test method translated.

Every test runs twice eagerly and twice translated, so that the second run meets the cache. Its
results must be the same both ways, and the translator must meet no internal error.

    python tests/cpython/run.py                     # every module in modules.py
    python tests/cpython/run.py test_list -k slice  # some tests of one module
"""

import argparse
import collections
import contextlib
import fnmatch
import gc
import importlib
import importlib.util
import io
import multiprocessing
import sys
import tempfile
import traceback
import unittest
from typing import NamedTuple
from unittest import mock

from modules import KNOWN, MODULES, TOO_SLOW

import sot
from sot_executor.base import reasons
from sot_executor.capture.vm import machine
from sot_executor.reporting import reporter as reporting
from sot_executor.translation import translator

RUNS = 2
# Some tests loop for millions of instructions. Past this many, the rest of the call is left to the interpreter.
INSTRUCTIONS = 20_000
SECONDS_OF_SILENCE = 120  # a test that takes longer has hung


class Result(NamedTuple):
    verdicts: tuple[str, ...]
    details: str = ""
    faults: tuple[str, ...] = ()
    translations: int = 0
    hits: int = 0


def is_listed(name, table):
    return any(fnmatch.fnmatchcase(name, pattern) for patterns in table.values() for pattern in patterns.split())


def cases_of(suite):
    for item in suite:
        if isinstance(item, unittest.TestSuite):
            yield from cases_of(item)
        elif type(item).__module__ != "doctest":
            yield item


def run_once(case, translated):
    case, result = type(case)(case._testMethodName), unittest.TestResult()
    if translated:
        case._callTestMethod = lambda method: sot.symbolic_translate(method)()
    with contextlib.redirect_stdout(io.StringIO()):
        unittest.TestSuite([case]).run(result)
    kinds = ("errors", "failures", "skipped", "expectedFailures", "unexpectedSuccesses")
    verdict = " ".join(kind for kind in kinds if getattr(result, kind)) or "ok"
    return verdict, "".join(text for _, text in [*result.errors, *result.failures][:1])


def _ignore(*_):
    """A mock would keep its arguments alive."""


@contextlib.contextmanager
def recorded_faults():
    """Internal errors are collected, and nothing is warned about, since many tests count warnings."""
    faults, report = [], reporting.Reporter.stop

    def stop(self, stop, where, within=(), cause=None):
        if stop.reason is reasons.INTERNAL_ERROR:
            faults.append(f"at {where}:\n{''.join(traceback.format_exception(cause, limit=-4, chain=False))}")
        report(self, stop, where, within, cause)

    with (
        mock.patch.object(reporting.Reporter, "stop", stop),
        mock.patch.object(reporting, "warn", _ignore),
        mock.patch.object(translator, "warn", _ignore),
        mock.patch.object(machine, "MAX_INSTRUCTIONS", INSTRUCTIONS),
    ):
        yield faults


def serve(connection, module, pattern, done, translated):
    """In a child process: announce each test, then send its result."""
    cases = cases_of(unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(f"test.{module}")))
    with recorded_faults() as faults:
        for case in cases:
            name = f"{module}.{type(case).__name__}.{case._testMethodName}"
            if name in done or pattern not in name or is_listed(name, TOO_SLOW):
                continue
            done.add(name)
            connection.send(name)
            sot.reset()
            verdicts, details = zip(*[run_once(case, translated) for _ in range(RUNS)], strict=True)
            stats = sot.stats()
            connection.send(
                Result(verdicts, details[0] or details[1], (*faults,), stats.translations, stats.cache_hits)
            )
            faults.clear()


def run_module(module, pattern, translated):
    """Results by test. A test that kills its process is recorded, and a new process goes on from there."""
    results, fork = {}, multiprocessing.get_context("fork")
    while True:
        ours, theirs = fork.Pipe(duplex=False)
        child = fork.Process(target=serve, args=(theirs, module, pattern, set(results), translated))
        child.start()
        theirs.close()
        name = None
        with contextlib.suppress(EOFError):
            while ours.poll(SECONDS_OF_SILENCE):
                if name is None:
                    name = ours.recv()
                else:
                    results[name], name = ours.recv(), None
        child.kill()
        child.join()
        if name is None:
            return results
        results[name] = Result(("crashed or hung",))


def classify(name, eager, translated):
    if translated.faults:
        return "internal errors"
    if eager.verdicts != translated.verdicts:
        return "known" if is_listed(name, KNOWN) else "different"
    if set(eager.verdicts) == {"skipped"}:
        return "skipped"
    return "same" if translated.translations or "ok" not in eager.verdicts else "not translated"


def compare(module, pattern):
    eager, translated = (run_module(module, pattern, translated) for translated in (False, True))
    tally = collections.Counter()
    for name, expected in eager.items():
        found = translated.get(name, Result(("not run",)))
        kind = classify(name, expected, found)
        tally.update({kind: 1, "translations": found.translations, "hits": found.hits})
        if kind not in ("same", "skipped", "known"):
            print(f"--- {name}: {kind}: eager {expected.verdicts}, translated {found.verdicts}")
            print(*found.faults[:1] or ["\n".join(found.details.splitlines()[-12:])], flush=True)
    return tally


def describe(tally):
    kinds = ("same", "skipped", "known", "different", "internal errors", "not translated", "translations", "hits")
    return ", ".join(f"{tally[kind]} {kind}" for kind in kinds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modules", nargs="*", default=MODULES, help="names such as test_list")
    parser.add_argument("-k", dest="pattern", default="", help="only the tests whose names contain this")
    options = parser.parse_args()
    if not (importlib.util.find_spec("test") and importlib.util.find_spec("test.test_list")):
        print("This interpreter was installed without its regression tests.")
        return 0
    gc.freeze()  # many tests collect garbage, and need not walk all of Paddle each time
    total = collections.Counter()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), sot.override(backend="replay"):
        for module in options.modules:
            if not importlib.util.find_spec(f"test.{module}"):
                parser.error(f"this interpreter has no test.{module}")
            tally = compare(module, options.pattern)
            print(f"{module}: {describe(tally)}", flush=True)
            total += tally
    print(f"Python {sys.version.split()[0]}, {len(options.modules)} modules: {describe(total)}")
    return int(any(total[kind] for kind in ("different", "internal errors", "not translated")) or not total["same"])


if __name__ == "__main__":
    sys.exit(main())
