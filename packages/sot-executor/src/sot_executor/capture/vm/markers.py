"""Functions and `Layer` classes that the user has asked to be left to the interpreter."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, overload

from paddle import nn

from sot_executor.base import cpython

T = TypeVar("T", bound=Callable[..., Any])

_PADDLES_MARK = "___jit_transform_options___"
_PADDLES_LISTS = "paddle.jit.sot.utils.paddle_api_config"  # read if the user's marker has loaded it; never imported

_marked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def force_dynamic(target: T) -> T:
    """Leave a function, or every call of a `Layer` class, to the interpreter. Each call is one graph break."""
    marked = getattr(target, "__func__", target)
    if not (isinstance(marked, FunctionType) or (isinstance(marked, type) and issubclass(marked, nn.Layer))):
        raise TypeError(f"only a function or a Layer class can be left to the interpreter, not {type(target).__name__}")
    _marked[id(marked)] = marked
    return target


@overload
def not_to_static(func: T) -> T: ...


@overload
def not_to_static(func: None = None) -> Callable[[T], T]: ...


def not_to_static(func: Any = None) -> Any:
    """`force_dynamic` under its older name, which may also be written with empty parentheses."""
    return force_dynamic if func is None else force_dynamic(func)


def is_marked(function: FunctionType, receiver: object) -> bool:
    """`receiver` is the first argument of the call, or None."""
    if _is_marked(function, vars(function), "break_graph_functions"):
        return True
    classes = cpython.mro_of(type(receiver)) if function.__code__.co_name == "__call__" else ()
    return any(_is_marked(cls, cpython.namespace_of(cls), "break_graph_layer_classes") for cls in classes)


def _is_marked(target: Any, attributes: Any, paddles_list: str) -> bool:
    listed: Collection[object] = getattr(sys.modules.get(_PADDLES_LISTS), paddles_list, ())
    if id(target) in _marked or any(target is each for each in listed):
        return True
    # Paddle's `unified` sets the flag SOT too, and means only that the function needs no help.
    skipped = getattr(attributes.get(_PADDLES_MARK), "skip_transform_mode", None)
    return getattr(skipped, "name", None) == "AST" and not _is_installed(target.__module__)


def _is_installed(module: str) -> bool:
    """A library uses `not_to_static` to get round Paddle's source converter, and its users cannot take the mark off."""
    package = sys.modules.get(module.partition(".")[0])
    return any(any(Path(folder).parent.glob("*.dist-info")) for folder in getattr(package, "__path__", ()))
