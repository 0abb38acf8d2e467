"""Translation with no decorator, through the frame hook."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import paddle
from paddle import nn

import sot_hook
from sot_executor.base import cpython
from sot_executor.base.options import Options
from sot_executor.capture.vm import libraries, markers
from sot_executor.capture.vm.locations import is_users
from sot_executor.translation.entries import GAVE_UP
from sot_executor.translation.translator import NOT_A_PLAIN_CALL, cache, code_of, table_for
from sot_guards import Table

_OPTIONS = Options.of()
# These methods are often given tensors, and seldom compute with them.
_HOUSEKEEPING = frozenset(
    {"__init__", "__new__", "__del__", "__getattr__", "__setattr__", "__repr__", "__str__", "__hash__"}
)


@contextmanager
def enabled() -> Iterator[None]:
    """In this thread, translate calls of layers, and of the user's functions that are given a tensor or a layer."""
    with sot_hook.intercept(_choose):
        yield


def _choose(function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    code = function.__code__
    if function is nn.Layer.__call__:
        forward = code_of(cpython.class_attribute(type(args[0]), "forward")) or code
        return _dispatcher(function, args, cache.table(forward))
    if (
        code.co_flags & NOT_A_PLAIN_CALL
        or code.co_name in _HOUSEKEEPING
        or not is_users(code)
        or libraries.is_opaque(function)
    ):
        sot_hook.skip(code)
        return None
    if is_given_tensors(args, kwargs):
        return _dispatcher(function, args, table_for(function))
    return None


def _dispatcher(function: FunctionType, args: tuple[Any, ...], table: Table) -> Callable[..., Any] | None:
    """None for a frame that stays in the interpreter, where the hook can still translate what it calls."""
    if markers.is_marked(function, args[0] if args else None):
        return function  # as its own replacement, it runs with the hook off
    return None if table.history.get(GAVE_UP) else cache.dispatcher(function, table, _OPTIONS)


def is_given_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Or layers. A call with neither is unlikely to repay its translation."""
    return any(map(_holds_tensor_or_layer, itertools.chain(args, kwargs.values())))


def _holds_tensor_or_layer(argument: Any) -> bool:
    cls = type(argument)
    contents = argument.values() if cls is dict else argument if cls is list or cls is tuple else (argument,)
    return any(issubclass(type(item), (paddle.Tensor, nn.Layer)) for item in itertools.islice(contents, 8))
