"""Computing once what depends only on data, and making the results parameters of the program."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import cast

from sot_kernels.arrays import lasting_copy
from sot_kernels.ir.constants import ancestry, constants_in, contents
from sot_kernels.ir.primitives import Array
from sot_kernels.ir.program import Program, rebuild, with_operands
from sot_kernels.ir.values import Value, param

_FREE_VIEWS = ("broadcast", "reshape")
_MOST_GROWTH = 32  # of a result over its data. Unpacking and Winograd's transform each grow filters four times.
_ALWAYS_KEPT = 1 << 20  # bytes

# Programs that need the same result share it, and it goes with the last of them.
_results: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


def hoist(program: Program) -> tuple[Program, list[Array]]:
    """A program without data, and the arrays to give it after its own arguments."""
    kept = _worth_keeping(program)
    needed = set(program.results)
    for value in reversed(program.body):
        if value in needed and value not in kept:
            needed.update(value.operands)
    hoisted: dict[Hashable, tuple[Value, Array]] = {}

    def rewrite(value: Value, operands: Sequence[Value]) -> Value:
        if value not in needed:
            return value
        if value not in kept:
            return with_operands(value, operands)
        if (key := _spelling(value)) not in hoisted:
            hoisted[key] = param(value.dtype, value.shape), _result(key, value)
        return hoisted[key][0]

    rebuilt = rebuild(program, rewrite)
    params = [*program.params, *(value for value, _ in hoisted.values())]
    return replace(rebuilt, params=params), [array for _, array in hoisted.values()]


def _worth_keeping(program: Program) -> set[Value]:
    constants, kept = constants_in(program), set()
    data_bytes: dict[Value, int] = {}
    for value in filter(constants.__contains__, program.body):
        size = cast(int, value.nbytes)
        data_bytes[value] = size if value.op == "data" else sum(data_bytes[x] for x in set(value.operands))
        is_small = size <= _MOST_GROWTH * data_bytes[value] + _ALWAYS_KEPT
        if data_bytes[value] and is_small and value.op not in _FREE_VIEWS:
            kept.add(value)
    return kept


def _spelling(constant: Value) -> Hashable:
    places = {value: place for place, value in enumerate(ancestry([constant]))}
    return tuple((value.op, value.attrs, *map(places.__getitem__, value.operands)) for value in places)


def _result(key: Hashable, constant: Value) -> Array:
    is_view = all(value.op in ("data", "reshape", "slice") for value in ancestry([constant]))
    if is_view and (array := contents(constant)).flags.c_contiguous and array.flags.aligned:
        return array
    found = _results.get(key)
    return _results.setdefault(key, lasting_copy(contents(constant))) if found is None else found
