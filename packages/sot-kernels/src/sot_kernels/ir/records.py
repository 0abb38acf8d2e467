"""Programs as flat data, for another process to rebuild or a cache to recognise."""

from __future__ import annotations

import dataclasses
import io
import pickle
from collections.abc import Callable, Hashable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

from sot_kernels.ir.program import Program
from sot_kernels.ir.values import Value


class _Position(NamedTuple):
    at: int


def to_record(program: Program) -> bytes | None:
    """Equal for programs that differ only in the identity and the origins of their values.

    None if an attribute holds a function, whose name would not say what it does.
    """
    values = (*program.params, *program.body)
    positions = {value: position for position, value in enumerate(values)}
    kinds: dict[Hashable, int] = {}
    rows = [
        (kinds.setdefault((x.op, x.attrs, x.type), len(kinds)), *map(positions.__getitem__, x.operands)) for x in values
    ]
    fields = [getattr(program, field.name) for field in dataclasses.fields(program)]
    file = io.BytesIO()
    pickler = _DataPickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # so that nothing depends on which equal objects are identical
    try:
        pickler.dump(([*kinds], rows, _replaced(fields, Value, lambda value: _Position(positions[value]))))
    except pickle.PicklingError:
        return None
    return file.getvalue()


def from_record(record: bytes) -> Program:
    kinds, rows, fields = pickle.loads(record)
    values: list[Value] = []
    for kind, *operands in rows:
        op, attrs, value_type = kinds[kind]
        values.append(Value(op, tuple(map(values.__getitem__, operands)), attrs, value_type))
    return Program(*_replaced(fields, _Position, lambda position: values[position.at]))


class _DataPickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, FunctionType):
            raise pickle.PicklingError
        return NotImplemented


def _replaced(tree: Any, kind: type, change: Callable[[Any], object]) -> Any:
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, Mapping):
        return dict(_replaced([*tree.items()], kind, change))
    if type(tree) in (list, tuple, set, frozenset):
        return type(tree)(_replaced(item, kind, change) for item in tree)
    return tree
