"""The functions of `psdb`, as the interpreter runs them. `models.runtime` gives their meaning in a translation."""

from __future__ import annotations

import builtins
import inspect
import pdb  # noqa: T100 - for `breakpoint`
import sys
import weakref
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, TypeVar

from sot_executor.base.reasons import Scope
from sot_executor.capture.polyfills import functions

F = TypeVar("F", bound=Callable[..., Any])

# By identity, since code objects from different files can be equal.
_must_not_break: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
_must_not_fall_back: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()


def breakgraph() -> None:
    """End the graph here, and start another."""


def fallback(recursive: bool = False) -> None:
    """Leave the rest of the calling frame, and whatever it calls, to the interpreter."""


def in_sot() -> bool:
    """Whether this line is part of a translation."""
    return False


def assert_true(condition: object) -> None:
    """Raise AssertionError unless `condition` holds."""
    functions.assert_true(condition)


def print(*args: object, **kwargs: Any) -> None:
    """Print on every call, with no graph break. Tensors are shown as they are when the graph has run."""
    builtins.print(*args, **kwargs)  # noqa: T201


def breakpoint() -> None:
    """Enter pdb in the calling frame, the rest of which runs in the interpreter."""
    pdb.Pdb().set_trace(sys._getframe(1))


def check_no_breakgraph(function: F) -> F:
    """Make a graph break inside `function` raise `GraphBreakError`."""
    code = inspect.unwrap(function).__code__
    _must_not_break[id(code)] = code
    return function


def check_no_fallback(function: F) -> F:
    """Make a fallback inside `function` raise `GraphBreakError`."""
    code = inspect.unwrap(function).__code__
    _must_not_fall_back[id(code)] = code
    return function


def forbid(scope: Scope, running: Iterable[CodeType]) -> bool:
    """Whether one of the running functions has been decorated to forbid a break, or a fallback, of this scope."""
    checked = _must_not_break if scope is Scope.STEP else _must_not_fall_back
    return any(id(code) in checked for code in running)
