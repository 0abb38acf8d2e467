"""When two constants are interchangeable, which `==` does not tell: 1 equals True, and NaN differs from itself."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

_BOUNDS = attrgetter("start", "stop", "step")

# Both tables are keyed by the id of an exact type, since hashing a class can run its metaclass's code.
_ATOMS: dict[int, Callable[[Any], Hashable]] = {
    id(int): int,
    id(bool): bool,
    id(str): str,
    id(bytes): bytes,
    id(float): float.hex,  # one spelling for every NaN, and two for the zeros
    id(complex): lambda number: (number.real.hex(), number.imag.hex()),
    id(range): _BOUNDS,
}
_PARTS: dict[int, Callable[[Any], tuple[object, ...]]] = {id(tuple): tuple, id(slice): _BOUNDS, id(frozenset): tuple}


def parts_of(value: object) -> tuple[object, ...] | None:
    """What a tuple, slice or frozenset is made of; None for anything else."""
    split = _PARTS.get(id(type(value)))
    return split(value) if split else None


def is_atom(value: object) -> bool:
    return value is None or value is Ellipsis or id(type(value)) in _ATOMS


def label_of(value: object) -> Hashable:
    """A key that is equal for interchangeable built-in constants, and otherwise only for one object.

    Making, hashing and comparing it runs no user code. It is valid for as long as `value` lives.
    """
    if type(value) is str:
        return value
    kind = id(type(value))
    if kind in _ATOMS:
        return kind, _ATOMS[kind](value)
    if (parts := parts_of(value)) is None:
        return id(value)
    labels = tuple(map(label_of, parts))
    return kind, (len(labels), frozenset(labels)) if type(value) is frozenset else labels


def same_value(value: Any, constant: Any) -> bool:
    """The reference for `same_value` in constants.c."""
    if value is constant:
        return True
    if type(value) is not type(constant):
        return False
    if canonical := _ATOMS.get(id(type(value))):
        return canonical(value) == canonical(constant)
    found, wanted = parts_of(value), parts_of(constant)
    if found is None or wanted is None:
        return bool(value == constant) and _bytes_of(value) == _bytes_of(constant)
    if len(found) != len(wanted):
        return False
    return _pair_off(found, list(wanted)) if type(value) is frozenset else all(map(same_value, found, wanted))


def _bytes_of(value: Any) -> bytes | None:
    """Only its bytes tell a NumPy scalar's -0.0 from 0.0."""
    try:
        return memoryview(value).tobytes()
    except TypeError:
        return None


def _pair_off(items: tuple[object, ...], partners: list[object]) -> bool:
    for item in items:
        index = next((i for i, partner in enumerate(partners) if same_value(item, partner)), None)
        if index is None:
            return False
        del partners[index]
    return True
