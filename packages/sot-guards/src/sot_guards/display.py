"""Short descriptions of the objects in sources, guards and failures."""

from __future__ import annotations

from types import BuiltinFunctionType, CodeType, FunctionType, GetSetDescriptorType, MethodDescriptorType, ModuleType
from typing import Any

from sot_guards._native import Sentinel
from sot_guards.constants import is_atom, parts_of

_WIDTH = 80
_NAME_ATTRIBUTES: dict[type, str] = {
    type: "__qualname__",
    FunctionType: "__qualname__",
    BuiltinFunctionType: "__name__",
    MethodDescriptorType: "__qualname__",
    ModuleType: "__name__",
}


def show(obj: Any) -> str:
    """Describe an object whose identity matters. Its `repr` may be long, slow or have effects, so it is avoided."""
    kind = type(obj)
    if kind is Sentinel or kind is CodeType or _is_literal(obj):
        return show_value(obj)
    for base, attribute in _NAME_ATTRIBUTES.items():
        if issubclass(kind, base):
            return str(getattr(obj, attribute, f"<{kind.__name__}>"))
    if callable(obj) and isinstance(vars(kind).get("__name__"), GetSetDescriptorType):  # as NumPy names its functions
        return str(obj.__name__)
    return f"<{kind.__qualname__} at {id(obj):#x}>"


def show_value(value: object) -> str:
    """Describe an object whose value matters."""
    try:
        text = repr(value)
    except Exception:
        return f"<unprintable {type(value).__qualname__}>"
    return text if len(text) <= _WIDTH else text[: _WIDTH - 3] + "..."


def _is_literal(value: object) -> bool:
    parts = parts_of(value)
    return is_atom(value) if parts is None else all(map(_is_literal, parts))
