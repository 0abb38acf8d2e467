"""The functions that `sot` exports."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, overload

from paddle import nn

import sot_env
from sot_executor.base.options import Backend, Options
from sot_executor.layers import Translated, translate_layer
from sot_executor.paddle_abi.tensors import native_runs, reset_native_runs
from sot_executor.reporting.counters import Stats, counts
from sot_executor.translation.translator import cache, table_for
from sot_guards import Dispatcher

C = TypeVar("C", bound=Callable[..., Any])

_COUNTED = ("pir_runs", "translations", "graphs", "graph_breaks", "fallbacks", "internal_errors")
_AS_DECORATOR: Any = object()


@overload
def symbolic_translate(
    target: C, *, fullgraph: bool = ..., backend: str | Backend | None = ..., dynamic: bool | None = ...
) -> C: ...


@overload
def symbolic_translate(
    *, fullgraph: bool = ..., backend: str | Backend | None = ..., dynamic: bool | None = ...
) -> Callable[[C], C]: ...


def symbolic_translate(
    target: Any = _AS_DECORATOR,
    *,
    fullgraph: bool = False,
    backend: str | Backend | None = None,
    dynamic: bool | None = None,
) -> Any:
    """Return a callable that behaves as `target` does, and is compiled as it is called.

    Args:
        target: Any callable. A `Layer` gives a `Layer` that shares all its state, and is itself left as it was.
        fullgraph: Raise `GraphBreakError` instead of breaking the graph or falling back.
        backend: "native", "replay", "pir", or a callable `(graph, example_inputs) -> callable`. None is the setting's.
        dynamic: Whether sizes and numbers are symbolic. By default, each becomes so once it has been seen to vary.
    """
    options = Options.of(fullgraph, backend, dynamic)
    return functools.partial(_wrap, options=options) if target is _AS_DECORATOR else _wrap(target, options)


def _wrap(target: Any, options: Options) -> Any:
    if isinstance(target, nn.Layer):
        return translate_layer(untranslated(target), options, functools.partial(symbolic_translate, **vars(options)))
    if isinstance(target, (staticmethod, classmethod)):
        return type(target)(_wrap(target.__func__, options))
    if not callable(target):
        raise TypeError(
            f"symbolic_translate needs a function, a Layer or another callable, not {type(target).__name__}"
        )
    target = untranslated(target)
    copied = functools.WRAPPER_UPDATES if isinstance(target, FunctionType) else ()
    return functools.update_wrapper(cache.dispatcher(target, table_for(target), options), target, updated=copied)


def untranslated(target: Any) -> Any:
    """What `symbolic_translate` was given, if `target` came from it."""
    dispatcher = target._sot_dispatcher if isinstance(target, Translated) else target
    return (
        dispatcher.target if isinstance(dispatcher, Dispatcher) and isinstance(dispatcher.options, Options) else target
    )


def stats() -> Stats:
    """The counters since the last `reset()`."""
    return Stats(**{name: counts[name] for name in _COUNTED}, cache_hits=cache.hit_count, native_runs=native_runs())


def reset() -> None:
    """Empty the caches in memory, zero the counters, and read the settings again."""
    cache.clear()
    counts.clear()
    reset_native_runs()
    sot_env.reload()
