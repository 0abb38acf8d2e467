"""Overrides nest, stay in their thread or task, and are interned."""

import asyncio
import inspect
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sot_env
from sot_env import ACTIVE, SettingsError, override, settings


def test_overrides_nest_and_unwind_through_an_exception():
    before = settings()
    with override(log_level=1, backend="pir") as outer:
        with pytest.raises(KeyError), override(log_level=2):
            raise KeyError
        with override(log_level=3):
            assert (settings().log_level, settings().backend) == (3, "pir")
        assert settings() is outer is ACTIVE.get()
    assert settings() is before
    assert ACTIVE.get() is None


def test_equal_overrides_are_one_object_however_they_are_spelt():
    with override(disable="yes", force_fallback_sir_ids="1,2,3", specialized_dim_numbers="0") as first:
        pass
    with override(force_fallback_sir_ids=range(1, 4), specialized_dim_numbers=0), override(disable=True):
        assert ACTIVE.get() is first


def test_an_override_that_changes_nothing_leaves_the_variable_alone():
    with override(), override(**dict(settings())):
        assert ACTIVE.get() is None
    with override(log_level=1) as outer, override(log_level=1, backend="native"):
        assert ACTIVE.get() is outer


@given(st.lists(st.fixed_dictionaries({}, optional={"log_level": st.integers(0, 2), "disable": st.booleans()})))
def test_nested_overrides_equal_one_merged_override(changes):
    with override(**{name: value for change in changes for name, value in change.items()}):
        merged = ACTIVE.get()
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(override(**change))
        assert ACTIVE.get() is merged
    assert ACTIVE.get() is None


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"bakend": "pir"}, "bakend (from override()) is not a setting. Did you mean backend?"),
        ({"SOT_LOG_LEVEL": 1}, "SOT_LOG_LEVEL (from override()) is not a setting. Did you mean log_level?"),
        ({"log_level": -1}, "log_level=-1 (from override()) is not valid: expected a whole number, 0 or more"),
    ],
)
def test_mistakes_are_reported_where_the_override_is_made(values, message):
    with pytest.raises(SettingsError) as caught:
        override(**values)
    assert str(caught.value) == message


def test_a_decorated_function_may_recurse_and_keeps_its_signature():
    @override(log_level=5)
    def levels(depth):
        return [*(levels(depth - 1) if depth else []), settings().log_level]

    assert (levels(2), settings().log_level) == ([5, 5, 5], 0)
    assert (levels.__name__, str(inspect.signature(levels))) == ("levels", "(depth)")


def test_a_generator_function_is_refused_since_its_body_would_run_outside_the_override():
    with pytest.raises(TypeError, match="generator"):
        override(log_level=1)(lambda: (yield))


def test_threads_share_an_override_object_but_not_its_effect():
    shared, barrier = override(backend="pir"), threading.Barrier(4, timeout=60)

    def work(level):
        with override(log_level=level):
            with shared:
                barrier.wait()
                inside = settings()
                barrier.wait()
            return inside.log_level, inside.backend, settings().log_level, settings().backend

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [(level, "pir", level, "native") for level in range(4)]


def test_interleaved_tasks_keep_their_own_settings():
    async def level_after_a_pause():
        await asyncio.sleep(0)
        return settings().log_level

    async def main():
        decorated = [override(log_level=level)(level_after_a_pause) for level in (1, 2)]
        return await asyncio.gather(*(function() for function in [*decorated, level_after_a_pause]))

    assert asyncio.run(main()) == [1, 2, 0]


def test_the_environment_is_read_again_only_on_reload():
    os.environ["SOT_LOG_LEVEL"] = "7"
    assert settings().log_level == 0
    assert sot_env.reload() is settings()
    assert settings().log_level == 7


def test_importing_and_decorating_read_nothing(tmp_path):
    (tmp_path / ".env").write_text("SOT_BACKEND=fast")
    script = "import sot_env; sot_env.override(disable=1)(print); print('imported'); sot_env.settings()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.stdout == "imported\n"
    assert "SettingsError: SOT_BACKEND='fast'" in result.stderr
