"""Parts of the interpreter that Python offers no name for."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, NoReturn

from sot_guards import MISSING

_IMMUTABLE_TYPE = 1 << 8
_HEAP_TYPE = 1 << 9

# Through type's own descriptors, so that no metaclass can interfere.
mro_of: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
namespace_of: Callable[[type], Any] = vars(type)["__dict__"].__get__
flags_of: Callable[[type], int] = vars(type)["__flags__"].__get__
name_of: Callable[[type], str] = vars(type)["__name__"].__get__
dict_offset_of: Callable[[type], int] = vars(type)["__dictoffset__"].__get__

set_handled_exception: Callable[[BaseException | None], None] = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyErr_SetHandledException", ctypes.pythonapi)
)

_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
_SLOT_NUMBERS = {"__getattribute__": 58, "__setattr__": 69, "__delattr__": 69}


def shares_slot(cls: type, other: type, name: str) -> bool:
    """Whether one C function implements this part of the attribute protocol for both types."""
    return bool(_get_slot(cls, _SLOT_NUMBERS[name]) == _get_slot(other, _SLOT_NUMBERS[name]))


def class_attribute(cls: type, name: str) -> Any:
    """What the class or its bases hold under `name`, with no descriptor run; or MISSING."""
    for base in mro_of(cls):
        if name in (namespace := namespace_of(base)):
            return namespace[name]
    return MISSING


def is_subtype(cls: type, base: type) -> bool:
    return type.__subclasscheck__(base, cls)


def is_immutable(cls: type) -> bool:
    return bool(flags_of(cls) & _IMMUTABLE_TYPE)


def is_heap_type(cls: type) -> bool:
    return bool(flags_of(cls) & _HEAP_TYPE)


def reraise(error: BaseException) -> NoReturn:
    """Let an exception go on its way. A `raise` alone would replace its context."""
    context = error.__context__
    try:
        raise error
    finally:
        BaseException.__setattr__(error, "__context__", context)
        del error, context  # or this frame and the traceback would keep each other alive


def chain(error: BaseException, handled: BaseException | None) -> None:
    """Make `handled` the context of a newly raised exception, without closing a cycle."""
    if handled is None or handled is error:
        return
    link, seen = handled, {id(handled)}
    while (context := link.__context__) is not None and id(context) not in seen:
        if context is error:
            BaseException.__setattr__(link, "__context__", None)
            break
        link = context
        seen.add(id(link))
    BaseException.__setattr__(error, "__context__", handled)
