"""Wrappers around translated code. As polyfills, they appear in no traceback and in no location of a break."""

from __future__ import annotations

from typing import Any


def call_layer(self: Any, /, *inputs: Any, **kwargs: Any) -> Any:
    return self._sot_dispatcher(*inputs, **kwargs)


def call_method(self: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return self._sot_callee(args, kwargs)(layer, *args, **kwargs)


def inherited_method(self: Any, layer: Any, owner: Any = None) -> Any:
    return getattr(super(self._sot_base, owner if layer is None else layer), self._sot_name)


def call_recomputed(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def call_static_function(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    function = self._sot_dispatcher if self._program_trans.enable_to_static else self._dygraph_function
    if self._sot_first_call is None:
        self._sot_remember(args, kwargs)
    if self._class_instance is None:
        return function(*args, **kwargs)
    return function(self._class_instance(), *args, **kwargs)


def tensors_in(result: Any) -> list[Any]:
    """The leaves of a result, in order, less those that are None."""
    if isinstance(result, dict):
        result = list(result.values())
    elif hasattr(type(result), "__dataclass_fields__"):
        result = [getattr(result, name) for name in result.__dataclass_fields__]
    if isinstance(result, (list, tuple)):
        return [leaf for part in result for leaf in tensors_in(part)]
    return [] if result is None else [result]


def call_for_export(target: Any, /, *args: Any) -> list[Any]:
    return tensors_in(target(*args))
