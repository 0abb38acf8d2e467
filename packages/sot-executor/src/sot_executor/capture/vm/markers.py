"""Functions and `Layer` classes that the user has asked to be left to the interpreter."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import Any, TypeVar, overload

from paddle import nn

from sot_executor.base import cpython

T = TypeVar("T", bound=Callable[..., Any])

_PADDLES_MARK = "___jit_transform_options___"
_PADDLES_LISTS = "paddle.jit.sot.utils.paddle_api_config"  # read if the user's marker has loaded it; never imported

HONOURED = ContextVar("markers.HONOURED", default=True)  # not during an export, whose model has no interpreter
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
    if not HONOURED.get():
        return False
    classes = cpython.mro_of(type(receiver))
    if _is_listed(function, "break_graph_functions"):
        return True
    if _is_not_to_static(vars(function)):
        return not _only_evades_the_converter(function, classes)
    return function.__code__.co_name == "__call__" and any(
        _is_listed(cls, "break_graph_layer_classes") or _is_not_to_static(cpython.namespace_of(cls)) for cls in classes
    )


def _is_listed(target: object, paddles_list: str) -> bool:
    listed: Collection[object] = getattr(sys.modules.get(_PADDLES_LISTS), paddles_list, ())
    return id(target) in _marked or any(target is each for each in listed)


def _is_not_to_static(attributes: Any) -> bool:
    # Paddle's `unified` sets the flag SOT too, and means only that the function needs no help.
    skipped = getattr(attributes.get(_PADDLES_MARK), "skip_transform_mode", None)
    return getattr(skipped, "name", None) == "AST"


def _only_evades_the_converter(function: FunctionType, classes: Sequence[type]) -> bool:
    """Paddle's source converter forces its mark on two kinds of function, which Paddle's own tracer then follows.

    One replaces the `forward` of a class of Paddle's, which the converter would have skipped. The other calls
    `recompute`, which the converter cannot handle, and which is left to the interpreter in any case.
    """
    paddles = (cpython.namespace_of(cls) for cls in classes if cls.__module__.startswith("paddle.nn."))
    return "recompute" in function.__code__.co_names or any(each.get("forward") is function for each in paddles)
