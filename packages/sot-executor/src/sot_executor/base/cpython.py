"""Parts of the interpreter that Python offers no name for."""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, NoReturn

from sot_guards import MISSING

_IMMUTABLE_TYPE = 1 << 8
_HEAP_TYPE = 1 << 9

# Through type's own descriptors, so that no metaclass can interfere.
mro_of: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
namespace_of: Callable[[type], Any] = vars(type)["__dict__"].__get__
flags_of: Callable[[type], int] = vars(type)["__flags__"].__get__
name_of: Callable[[type], str] = vars(type)["__name__"].__get__
weak_offset_of: Callable[[type], int] = vars(type)["__weakrefoffset__"].__get__
dict_offset_of: Callable[[type], int] = vars(type)["__dictoffset__"].__get__
_subclass_check: Callable[[type, type], bool] = vars(type)["__subclasscheck__"]

# Likewise, whatever an exception's class overrides.
traceback_of: Callable[[BaseException], TracebackType | None] = vars(BaseException)["__traceback__"].__get__
context_of: Callable[[BaseException], BaseException | None] = vars(BaseException)["__context__"].__get__
set_context: Callable[[BaseException, BaseException | None], None] = vars(BaseException)["__context__"].__set__

set_handled_exception: Callable[[BaseException | None], None] = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyErr_SetHandledException", ctypes.pythonapi)
)

_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
_SLOT_NUMBERS = {"__getattribute__": 58, "__setattr__": 69, "__delattr__": 69}
_NAME_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)  # `tp_name` follows the header and the size


class Types:
    """A set of classes. Asking a real set or a tuple could run a metaclass's `__hash__` or `__eq__`."""

    def __init__(self, *classes: Any) -> None:
        self._by_identity = {id(cls): cls for cls in classes}
        self.ids = frozenset(self._by_identity)  # for loops that cannot spare the call of `__contains__`

    def __contains__(self, cls: object) -> bool:
        return id(cls) in self._by_identity

    def __iter__(self) -> Iterator[Any]:
        return iter(self._by_identity.values())

    def __or__(self, other: Iterable[Any]) -> Types:
        return Types(*self, *other)


def is_instance(obj: object, classes: type | tuple[type, ...]) -> bool:
    """For built-in `classes`. When the answer is no, `isinstance` goes on to ask the object for its `__class__`."""
    return issubclass(type(obj), classes)


def c_name_of(cls: type) -> str:
    """The name by which CPython's messages know a class."""
    return (ctypes.c_char_p.from_address(id(cls) + _NAME_OFFSET).value or b"").decode()


class _SetHeader(ctypes.Structure):
    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        *((name, ctypes.c_ssize_t) for name in ("fill", "used", "mask")),
        ("table", ctypes.POINTER(ctypes.c_ssize_t)),  # of pairs: a key and its hash
    )


def layout_of_set(members: set[Any] | frozenset[Any]) -> tuple[int, ...]:
    """The hash in each slot of the table, which is -1 where a member has been removed."""
    if not is_instance(members, (set, frozenset)):
        raise TypeError("only a set has such a table")
    header = _SetHeader.from_address(id(members))
    return tuple(header.table[1 : 2 * header.mask + 2 : 2])  # with no call in between, so no other thread runs


def referent_of(proxy: object) -> Any:
    """What a weak proxy stands for, or None."""
    if type(proxy) not in weakref.ProxyTypes:
        raise TypeError("only a weak proxy has a referent")
    return ctypes.py_object.from_address(id(proxy) + object.__basicsize__).value


class _CacheLink(ctypes.Structure):
    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("place", ctypes.c_void_p * 4),
        ("result", ctypes.py_object),
    )


class _CacheHeader(ctypes.Structure):
    _fields_ = (
        ("root", _CacheLink),
        ("call", ctypes.c_void_p),
        ("is_typed", ctypes.c_int),
        ("entries", ctypes.py_object),
        *((name, ctypes.c_ssize_t) for name in ("hits", "function", "limit", "misses")),
        ("before_keywords", ctypes.py_object),
    )


def cached_result(wrapper: object, names: tuple[str, ...], *values: object) -> Any:
    """What an `lru_cache` holds for a call whose last arguments have these names, or MISSING. It notices nothing."""
    if type(wrapper) is not functools._lru_cache_wrapper:
        raise TypeError("only an lru_cache has such entries")
    header, positional = _CacheHeader.from_address(id(wrapper)), len(values) - len(names)
    key: object = values
    if names or header.is_typed:
        keywords = (header.before_keywords, *itertools.chain(*zip(names, values[positional:], strict=True)))
        key = (*values[:positional], *(keywords if names else ()), *(map(type, values) if header.is_typed else ()))
    elif len(values) == 1 and (type(values[0]) is int or type(values[0]) is str):
        key = values[0]
    found = header.entries.get(key, MISSING)
    if header.limit < 0 or found is MISSING:
        return found
    result = _CacheLink.from_address(id(found)).result
    return result if header.entries.get(key) is found else MISSING  # another thread may have reused the link


def shares_slot(cls: type, other: type, name: str) -> bool:
    """Whether one C function implements this part of the attribute protocol for both types."""
    return bool(_get_slot(cls, _SLOT_NUMBERS[name]) == _get_slot(other, _SLOT_NUMBERS[name]))


def class_attribute(cls: type, name: str) -> Any:
    """What the class or its bases hold under `name`, with no descriptor run; or MISSING."""
    for base in mro_of(cls) or cls.__mro__:  # a few C types are not ready until an attribute is asked for
        if name in (namespace := namespace_of(base)):
            return namespace[name]
    return MISSING


def is_subtype(cls: type, base: type) -> bool:
    return _subclass_check(base, cls)


def is_immutable(cls: type) -> bool:
    return bool(flags_of(cls) & _IMMUTABLE_TYPE)


def is_heap_type(cls: type) -> bool:
    return bool(flags_of(cls) & _HEAP_TYPE)


def reraise(error: BaseException) -> NoReturn:
    """Let an exception go on its way. A `raise` alone would replace its context."""
    context = context_of(error)
    try:
        raise error
    finally:
        set_context(error, context)
        del error, context  # or this frame and the traceback would keep each other alive


def chain(error: BaseException, handled: BaseException | None) -> None:
    """Make `handled` the context of a newly raised exception, without closing a cycle."""
    if handled is None or handled is error:
        return
    link, seen = handled, {id(handled)}
    while (context := context_of(link)) is not None and id(context) not in seen:
        if context is error:
            set_context(link, None)
            break
        link = context
        seen.add(id(link))
    set_context(error, handled)


def rechain(error: BaseException, before: BaseException | None, after: BaseException | None) -> None:
    """`error` was raised while `before` was being handled. Make it look as if that had been `after`."""
    seen = {id(before), id(after)}
    while id(error) not in seen:
        seen.add(id(error))
        if (context := context_of(error)) is None or context is before:
            set_context(error, after)
        else:
            error = context
