import subprocess
import sys
import textwrap

import pytest

from sot_guards import CustomCode, OpcodeExecutorCache, Translation, first_failure


def rejected(*args):
    return None


def run_in_c(guards, inputs, args):
    """The values of `inputs` if the C evaluator accepts `args`, else None."""
    # The first call only plants the entry; the target's None then marks a miss.
    answers = [Translation(guards, CustomCode(lambda *values: values, tuple(inputs)), finish=rejected)]
    cache = OpcodeExecutorCache(lambda request: answers.pop() if answers else Translation((), None, cacheable=False))
    dispatcher = cache.dispatcher(rejected)
    dispatcher(*args)
    return dispatcher(*args)


@pytest.fixture(scope="session")
def in_c():
    return run_in_c


@pytest.fixture(scope="session")
def accepts():
    """The verdict on some guards, on which both evaluators must agree."""

    def verdict(guards, *args):
        accepted = run_in_c(guards, (), args) is not None
        assert accepted == (first_failure(guards, rejected, args) is None)
        return accepted

    return verdict


@pytest.fixture(scope="session")
def run_script():
    """Run code that could kill the interpreter, and return what it printed."""

    def run(source):
        command = [sys.executable, "-c", textwrap.dedent(source)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    return run
