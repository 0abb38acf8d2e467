"""The settings in force: the process's own, under the overrides of the current thread or task."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from sot_env.environment import Environment, read_environment
from sot_env.errors import SettingsError
from sot_env.model import Settings
from sot_env.variables import nearest, variables_of

F = TypeVar("F", bound=Callable[..., Any])

_OVERRIDE = "override()"


@dataclass(frozen=True, slots=True)
class _Process:
    environment: Environment
    settings: Settings


@dataclass(frozen=True, slots=True)
class _Scope:
    """An override that has been entered. The chain lives in the context, so one override serves many threads."""

    values: Mapping[str, object]  # with those of the outer scopes
    outer: _Scope | None
    outer_settings: Settings | None


ACTIVE: ContextVar[Settings | None] = ContextVar("sot_env.ACTIVE", default=None)
"""The overridden settings, or None where they equal the process's own. Only `override` sets it.

Equal settings are the same object, so a cache can compare identities and read no field.
"""

_scope: ContextVar[_Scope | None] = ContextVar("sot_env.scope", default=None)
_interned: dict[Settings, Settings] = {}


def settings() -> Settings:
    """The settings in force. The environment and `.env` are read at the first call."""
    return ACTIVE.get() or _process().settings


def reload() -> Settings:
    """Read the environment and `.env` again, and return the process's new settings.

    Overrides that are already entered keep their settings. `ACTIVE` does not change, so the caller
    must empty any cache that is keyed on it.
    """
    _process.cache_clear()
    return _process().settings


def origins() -> dict[str, str]:
    """For each field, where the value in force came from, in words: `.env, line 3`, for example."""
    scope = _scope.get()
    return _process().environment.origins | dict.fromkeys(scope.values if scope else (), _OVERRIDE)


def ignored_variables() -> dict[str, str]:
    """The variables of Paddle's translator that are set but have no effect on sot, each with the reason."""
    return dict(_process().environment.ignored)


class override:  # noqa: N801 - used like a function, as contextlib's classes are
    """Change some settings for the current thread or task, in a `with` block or in each call of a function."""

    def __init__(self, **values: object) -> None:
        variables = variables_of(Settings)
        for name in values.keys() - variables.keys():
            raise SettingsError(
                f"{name} (from {_OVERRIDE}) is not a setting. Did you mean {nearest(name.lower(), variables)}?"
            )
        self._values = {
            name: variables[name].parse(value, name=name, origin=_OVERRIDE) for name, value in values.items()
        }

    def __enter__(self) -> Settings:
        process, outer = _process(), _scope.get()
        values = {**outer.values, **self._values} if outer else self._values
        changed = _intern(tuple((process.environment.values | values).items()))
        _scope.set(_Scope(values, outer, ACTIVE.get()))
        ACTIVE.set(None if changed is process.settings else changed)
        return changed

    def __exit__(self, *exc_info: object) -> None:
        # There is no scope when an abandoned generator is closed from another thread or task.
        if scope := _scope.get():
            ACTIVE.set(scope.outer_settings)
            _scope.set(scope.outer)

    def __call__(self, function: F) -> F:
        """Wrap a function or a coroutine function, so that each call runs under this override."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("override cannot decorate a generator: use `with override(...)` where it is iterated")

        def call(*args: object, **kwargs: object) -> object:
            with self:
                return function(*args, **kwargs)

        async def call_async(*args: object, **kwargs: object) -> object:
            with self:
                return await function(*args, **kwargs)

        return cast("F", functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call))


@functools.cache
def _process() -> _Process:
    environment = read_environment(variables_of(Settings))
    return _Process(environment, _intern(tuple(environment.values.items())))


@functools.lru_cache(maxsize=256)
def _intern(values: tuple[tuple[str, Any], ...]) -> Settings:
    built = Settings.model_construct(**dict(values))
    return _interned.setdefault(built, built)  # atomic, so racing threads agree without a lock that a fork could copy
