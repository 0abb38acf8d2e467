"""The opcodes of `match`."""

from __future__ import annotations

from typing import Any

from sot_executor.capture.polyfills.primitives import has_type, refuse, type_name
from sot_guards import MISSING

SEQUENCE = 1 << 5
MAPPING = 1 << 6
_MATCHES_SELF = 1 << 22
_flags_of = vars(type)["__flags__"].__get__  # whatever the metaclass overrides


def has_flag(subject: object, flag: int) -> bool:
    return bool(_flags_of(type(subject)) & flag)


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values, seen = [], set()
    for key in keys:
        if key in seen:
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        seen.add(key)
        value = subject.get(key, MISSING)
        if value is MISSING:
            return None
        values.append(value)
    return tuple(values)


def _match_any(cls: Any) -> None:
    match None:
        case cls():
            pass


def match_class(subject: object, cls: Any, keywords: tuple[str, ...], count: int) -> tuple[Any, ...] | None:
    if not has_type(cls, type):
        refuse(_match_any, cls)
    if not isinstance(subject, cls):
        return None
    values, names = [], getattr(cls, "__match_args__", MISSING) if count else ()
    if names is MISSING:
        names = ()
        if _flags_of(cls) & _MATCHES_SELF:
            values.append(subject)
    elif type(names) is not tuple:
        raise TypeError(f"{cls.__name__}.__match_args__ must be a tuple (got {type_name(names)})")
    allowed = len(values) + len(names)
    if count > allowed:
        plural = "" if allowed == 1 else "s"
        raise TypeError(f"{cls.__name__}() accepts {allowed} positional sub-pattern{plural} ({count} given)")
    seen = set()
    for name in names[:count] + keywords:
        if type(name) is not str:
            raise TypeError(f"__match_args__ elements must be strings (got {type_name(name)})")
        if name in seen:
            raise TypeError(f"{cls.__name__}() got multiple sub-patterns for attribute {name!r}")
        seen.add(name)
        value = getattr(subject, name, MISSING)
        if value is MISSING:
            return None
        values.append(value)
    return tuple(values)
