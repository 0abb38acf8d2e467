"""CPython's object protocols, for the cases in which they run Python code and then go on."""

from __future__ import annotations

from collections.abc import Iterator
from operator import index
from typing import Any

from sot_executor.polyfills.primitives import defines, has_type, matches, refuse, special, type_name
from sot_guards import MISSING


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
    return special(obj, "__getattr__")(name)


def getattr_or(obj: object, name: str, default: object) -> Any:
    try:
        return getattr(obj, name)
    except AttributeError:
        return default


def has_attribute(obj: object, name: str) -> bool:
    return getattr(obj, name, MISSING) is not MISSING


def instantiate(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    obj = cls.__new__(cls, *args, **kwargs)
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
        result = call_descriptor(method, receiver, operand)
        if result is not NotImplemented:
            return result
    if symbol in ("==", "!="):
        return (left is right) == (symbol == "==")
    names = f"'{type_name(left)}' and '{type_name(right)}'"
    if symbol in ("<", "<=", ">", ">="):
        raise TypeError(f"'{symbol}' not supported between instances of {names}")
    raise TypeError(f"unsupported operand type(s) for {symbol}: {names}")


def not_equal(obj: object, other: object) -> Any:
    result = special(obj, "__eq__")(other)
    return result if result is NotImplemented else not result


def checked(obj: object, name: str, cls: type, complaint: str, *args: object) -> Any:
    """Call a special method whose result must be a `cls`."""
    result = special(obj, name)(*args)
    if not has_type(result, cls):
        raise TypeError(complaint.format(type_name(result)))
    return result


def length(obj: object) -> int:
    count = index(special(obj, "__len__")())
    if count < 0:
        raise ValueError("__len__() should return >= 0")
    return count


def has_items(obj: Any) -> bool:
    return len(obj) > 0


def negation(obj: object) -> bool:
    return False if obj else True  # noqa: SIM211 - `not` is what this implements


def search(container: Any, wanted: object) -> bool:
    if not (defines(container, "__iter__") or defines(container, "__getitem__")):
        refuse(_contains, container, wanted)
    for item in container:
        if matches(item, wanted):
            return True
    return False


def _contains(container: Any, item: object) -> bool:
    return item in container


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


def close_generator(generator: Any) -> None:
    try:
        generator.throw(GeneratorExit())
    except (GeneratorExit, StopIteration):
        return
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
