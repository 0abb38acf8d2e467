"""The functions that opcodes stand for, where neither `builtins` nor `operator` has one."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from sot_executor.capture.polyfills.primitives import defines, has_type, refuse, special, type_name
from sot_guards import MISSING

DONE = type("Done", (), {"__repr__": lambda _: "DONE"})()
"""What a `for` loop gets from an iterator that has ended."""

# Through BaseException's own descriptors, whatever a subclass overrides.
_set_cause = vars(BaseException)["__cause__"].__set__
_traceback_of = vars(BaseException)["__traceback__"].__get__


def build_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def build_list(*items: Any) -> list[Any]:
    return list(items)


def build_set(*items: Any) -> set[Any]:
    built = set()
    for item in items:
        built.add(item)
    return built


def build_dict(*flat: Any) -> dict[Any, Any]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def build_dict_with_keys(*values_then_keys: Any) -> dict[Any, Any]:
    return dict(zip(values_then_keys[-1], values_then_keys, strict=False))


def build_string(*parts: str) -> str:
    return "".join(parts)


def format_converted(value: object, spec: str, conversion: Callable[[object], str]) -> str:
    return format(conversion(value), spec)


def is_iterable(obj: object) -> bool:
    return defines(obj, "__iter__") or defines(obj, "__getitem__")


def extend_display(display: list[Any], items: Any) -> None:
    if not is_iterable(items):
        raise TypeError(f"Value after * must be an iterable, not {type_name(items)}")
    display.extend(items)


def update_display(display: dict[Any, Any], mapping: Any) -> None:
    if not hasattr(mapping, "keys"):
        raise TypeError(f"'{type_name(mapping)}' object is not a mapping")
    display.update(mapping)


def merge_keywords(keywords: dict[str, Any], mapping: Any, callee: Any) -> None:
    if not hasattr(mapping, "keys"):
        refuse(_call_with_both, callee, keywords, mapping)
    more = dict(mapping)
    for name in more:
        if name in keywords:
            refuse(_call_with_both, callee, keywords, more)
    keywords.update(more)


def _call_with_both(callee: Any, first: Any, second: Any) -> None:
    callee(**first, **second)


def call_spread(callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call whose `*args` is not yet a tuple."""
    if not is_iterable(args):
        refuse(call_as_written, callee, args, kwargs)
    return callee(*tuple(args), **kwargs)


def call_as_written(callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return callee(*args, **kwargs)


def _leading(items: Any, count: int, expected: str) -> tuple[Any, list[Any]]:
    if not is_iterable(items):
        raise TypeError(f"cannot unpack non-iterable {type_name(items)} object")
    iterator, taken = iter(items), []
    for got in range(count):
        item = next(iterator, DONE)
        if item is DONE:
            raise ValueError(f"not enough values to unpack (expected {expected}, got {got})")
        taken.append(item)
    return iterator, taken


def unpack(items: Any, count: int) -> tuple[Any, ...]:
    iterator, taken = _leading(items, count, f"{count}")
    if next(iterator, DONE) is not DONE:
        raise ValueError(f"too many values to unpack (expected {count})")
    return tuple(taken)


def unpack_starred(items: Any, before: int, after: int) -> tuple[Any, ...]:
    expected = f"at least {before + after}"
    iterator, taken = _leading(items, before, expected)
    rest = list(iterator)
    split = len(rest) - after
    if split < 0:
        raise ValueError(f"not enough values to unpack (expected {expected}, got {before + len(rest)})")
    return (*taken, rest[:split], *rest[split:])


def super_attribute(make_super: Any, cls: type, instance: object, name: str, explicit: bool) -> Any:
    return getattr(make_super(cls, instance) if explicit or make_super is super else make_super(), name)


def make_function(
    code: CodeType, namespace: dict[str, Any], defaults: Any, kwdefaults: Any, annotations: Any, closure: Any
) -> FunctionType:
    function = FunctionType(code, namespace, None, defaults, closure)
    function.__kwdefaults__ = kwdefaults
    if annotations:
        function.__annotations__ = build_dict(*annotations)
    return function


def import_name(level: int, names: Any, namespace: dict[str, Any], module: str) -> Any:
    return __import__(module, namespace, None, names, level)


def import_from(module: Any, name: str) -> Any:
    """By a real statement, for the sake of its many errors."""
    scope = {"__builtins__": {"__import__": lambda *_: module}}
    exec(_import_statement(name), scope)
    return scope["found"]


@lru_cache(maxsize=256)
def _import_statement(name: str) -> CodeType:
    return compile(f"from module import {name} as found", "<sot import>", "exec")


def send(receiver: Any, value: object) -> tuple[bool, Any]:
    """One turn of `yield from`: whether the receiver has ended, and what it gave."""
    try:
        return False, next(receiver) if value is None else receiver.send(value)
    except StopIteration as stop:
        return True, stop.value


def leaving_generator(error: BaseException) -> BaseException:
    if not has_type(error, StopIteration):
        return error
    replacement = RuntimeError("generator raised StopIteration")
    replacement.__cause__ = replacement.__context__ = error
    return replacement


def _instantiate(error: Any, complaint: str) -> Any:
    if has_type(error, type) and issubclass(error, BaseException):
        instance = error()
        if not has_type(instance, BaseException):
            wanted = "should have returned an instance of BaseException"
            raise TypeError(f"calling {error!r} {wanted}, not {type(instance)!r}")
        return instance
    if not has_type(error, BaseException):
        raise TypeError(complaint)
    return error


def as_exception(error: Any) -> Any:
    return _instantiate(error, "exceptions must derive from BaseException")


def with_cause(error: Any, cause: Any) -> Any:
    error = as_exception(error)
    if cause is not None:
        cause = _instantiate(cause, "exception causes must derive from BaseException")
    _set_cause(error, cause)
    return error


def exception_matches(error: BaseException, wanted: Any) -> bool:
    matches = False
    for cls in wanted if has_type(wanted, tuple) else (wanted,):
        if not (has_type(cls, type) and issubclass(cls, BaseException)):
            raise TypeError("catching classes that do not inherit from BaseException is not allowed")
        matches = matches or has_type(error, cls)
    return matches


def enter(manager: object) -> tuple[Any, Any]:
    """What `__enter__` returned, and the bound `__exit__`."""
    begin = special(manager, "__enter__")
    end = MISSING if begin is MISSING else special(manager, "__exit__")
    if end is MISSING:
        detail = "" if begin is MISSING else " (missed __exit__ method)"
        raise TypeError(f"'{type_name(manager)}' object does not support the context manager protocol{detail}")
    return begin(), end


def exit_with_error(end: Callable[..., Any], error: BaseException) -> Any:
    return end(type(error), error, _traceback_of(error))
