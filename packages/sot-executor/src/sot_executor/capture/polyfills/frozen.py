"""The methods of a frozen layer. As polyfills, these wrappers appear in no location of a break."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle.base.core import _has_grad, _set_has_grad


def without_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        if not _has_grad():
            return function(*args, **kwargs)
        _set_has_grad(False)
        try:
            return function(*args, **kwargs)
        finally:
            _set_has_grad(True)

    return method


def never(self: Any) -> bool:
    return False


def itself(self: Any) -> Any:
    return self
