"""CPython's object protocols, for the cases in which they run Python code and then go on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from operator import index, length_hint
from sys import maxsize, version_info
from types import MethodType
from typing import Any

from sot_executor.capture.polyfills.primitives import convert_result, defines, has_type, matches, special, type_name
from sot_guards import MISSING

_CLOSE_RETURNS = version_info >= (3, 13)


def call_descriptor(descriptor: Any, receiver: object, /, *args: Any, **kwargs: Any) -> Any:
    if defines(descriptor, "__get__"):
        descriptor = special(descriptor, "__get__")(receiver, type(receiver))
    return descriptor(*args, **kwargs)


def discard(function: Any, /, *args: Any) -> None:
    function(*args)


def getattr_with_hook(obj: object, name: str) -> Any:
    try:
        return special(obj, "__getattribute__")(name)
    except AttributeError:
        pass
    return call_hook(special(obj, "__getattr__"), obj, name, name)


def call_hook(hook: Any, obj: object, name: str, /, *args: object) -> Any:
    """Call a `__getattr__`. Its error is told what was asked for, from which tracebacks make suggestions."""
    try:
        return hook(*args)
    except AttributeError as error:
        if error.name is None and error.obj is None:
            error.name, error.obj = name, obj
        raise


def getattr_or(obj: object, name: str, default: object) -> Any:
    try:
        return getattr(obj, name)
    except AttributeError:
        return default


def has_attribute(obj: object, name: str) -> bool:
    return getattr(obj, name, MISSING) is not MISSING


def instantiate(cls: Any, allocate: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`allocate` is a `__new__` that is written in C. Only one in Python is fetched as an attribute."""
    obj = (cls.__new__ if allocate is None else allocate)(cls, *args, **kwargs)
    if has_type(obj, cls):
        result = special(obj, "__init__")(*args, **kwargs)
        if result is not None:
            raise TypeError(f"__init__() should return None, not '{type_name(result)}'")
    return obj


def is_instance_by_class_attribute(obj: object, cls: type) -> bool:
    claimed = getattr(obj, "__class__", None)
    return has_type(claimed, type) and type.__subclasscheck__(cls, claimed)  # type: ignore[arg-type]


def is_abstract_instance(obj: object, cls: type) -> bool:
    return issubclass(obj.__class__, cls) or issubclass(type(obj), cls)


def check_each(check: Any, subject: object, classes: tuple[Any, ...]) -> bool:
    for cls in classes:
        if check(subject, cls):
            return True
    return False


def ask(obj: object, name: str, subject: object) -> bool:
    return bool(special(obj, name)(subject))


def first_implemented(attempts: tuple[Any, ...], left: object, right: object, symbol: str) -> Any:
    for method, receiver, operand in attempts:
        if method is MISSING:  # a sequence, which only an int can repeat
            raise TypeError(f"can't multiply sequence by non-int of type '{type_name(operand)}'")
        result = call_descriptor(method, receiver, operand)
        if result is not NotImplemented:
            return result
    if symbol in ("==", "!="):
        return (left is right) == (symbol == "==")
    names = f"'{type_name(left)}' and '{type_name(right)}'"
    if symbol in ("<", "<=", ">", ">="):
        raise TypeError(f"'{symbol}' not supported between instances of {names}")
    if left is print and symbol == ">>":
        names += '. Did you mean "print(<message>, file=<output_stream>)"?'
    raise TypeError(f"unsupported operand type(s) for {symbol}: {names}")


def not_equal(obj: object, other: object) -> Any:
    result = special(obj, "__eq__")(other)
    return result if result is NotImplemented else not result


def checked(convert: Any, obj: object, name: str, cls: type, *args: object) -> Any:
    """`convert(obj, *args)`, by a special method that should give a `cls`."""
    result = special(obj, name)(*args)
    return result if type(result) is cls else convert_result(convert, obj, name, result)


def length(obj: object) -> int:
    count = index(special(obj, "__len__")())
    return count if 0 <= count <= maxsize else convert_result(len, obj, "__len__", count)


def guess_length(obj: Any) -> None:
    try:
        if defines(obj, "__len__"):
            len(obj)
            return
    except TypeError:
        pass
    try:
        hint = special(obj, "__length_hint__")() if defines(obj, "__length_hint__") else 0
    except TypeError:
        return
    if type(hint) is not int or not 0 <= hint <= maxsize:
        convert_result(length_hint, obj, "__length_hint__", hint)


def has_items(obj: Any) -> bool:
    return len(obj) > 0


def negation(obj: object) -> bool:
    return False if obj else True  # noqa: SIM211 - `not` is what this implements


def search(container: Any, wanted: object) -> bool:
    try:
        items = iter(container)
    except TypeError:
        items = None
    if items is None:
        raise TypeError(f"argument of type '{type_name(container)}' is not iterable")
    while (item := next(items, MISSING)) is not MISSING:
        if matches(item, wanted):
            return True
    return False


def checked_iter(obj: object) -> Iterator[Any]:
    iterator = special(obj, "__iter__")()
    if not defines(iterator, "__next__"):
        raise TypeError(f"iter() returned non-iterator of type '{type_name(iterator)}'")
    return iterator  # type: ignore[no-any-return]


def next_or(iterator: Iterator[Any], default: object) -> Any:
    try:
        return next(iterator)
    except StopIteration:
        return default


def close_generator(generator: Any) -> Any:
    try:
        raise GeneratorExit  # which gives it the caller's context
    except GeneratorExit as raised:
        request = raised
    try:
        generator.throw(request)
    except GeneratorExit:
        return None
    except StopIteration as stop:
        return stop.value if _CLOSE_RETURNS else None
    raise RuntimeError("generator ignored GeneratorExit")


def call_partial(partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    return partial.func(*partial.args, *args, **{**partial.keywords, **kwargs})


def call_wrapped(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper.__func__(*args, **kwargs)


def get_items(keys: tuple[Any, ...], obj: Any) -> Any:
    return obj[keys[0]] if len(keys) == 1 else tuple([obj[key] for key in keys])


def get_attributes(paths: tuple[str, ...], obj: object) -> Any:
    found = []
    for path in paths:
        part = obj
        for name in path.split("."):
            part = getattr(part, name)
        found.append(part)
    return found[0] if len(found) == 1 else tuple(found)


def reduce_plain_object(obj: Any, new: Any) -> tuple[Any, ...]:
    """`object.__reduce_ex__` for an object that is nothing but its class and its `__dict__`."""
    return new, (type(obj),), dict(obj.__dict__) or None, None, None


def call_by_name(obj: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(obj, name)(*args, **kwargs)


def bind_as_function(function: Any, instance: object, owner: type | None = None, /) -> Any:
    return function if instance is None else MethodType(function, instance)


def get_or_compute(descriptor: Any, instance: object, name: str) -> Any:
    namespace = instance.__dict__
    value = namespace.get(name, MISSING)
    if value is MISSING:
        value = namespace[name] = descriptor.func(instance)
    return value


def precedes(compare: Callable[[Any, Any], Any], left: object, right: object) -> Any:
    return compare(left, right) < 0
