"""Traced values: each is a real object, with its origin, which says how a cache hit gets its counterpart."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from sot_executor.graph import Poly, Var
from sot_guards import Constant, Source

_serials = itertools.count()


class Statement:
    """A Python call that a hit repeats after its graph, if the result or the change is needed."""

    __slots__ = ("args", "edits", "function", "kwargs", "serial")

    def __init__(self, function: Callable[..., Any], args: tuple[Origin, ...], kwargs: Mapping[str, Origin]) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.edits: list[Statement] = []  # later changes to the result
        self.serial = next(_serials)


@dataclass(eq=False, slots=True)
class TensorRef:
    """A tensor in the graph. Its `var` moves on when an in-place op changes its metadata."""

    var: Var
    borrowed: bool  # its storage may be an input's
    edits: list[Statement] = field(default_factory=list)


Origin: TypeAlias = Source | Statement | TensorRef | Poly


class Value:
    """An object that the traced program holds. Origins never hold values, so it dies when it would in eager code.

    The tracer may branch on `obj` only as far as `typed` and `known` allow. `Trace` sets them as it adds guards.
    """

    __slots__ = ("__weakref__", "_origin", "fields", "is_new", "known", "obj", "parts", "typed")

    def __init__(self, obj: Any, origin: Origin | None, parts: Any = None) -> None:
        self.obj = obj
        self._origin = origin
        self.known = origin is None  # every call has an equal constant, or this very object
        kind = type(origin)
        self.is_new = kind is Statement or kind is TensorRef  # the call made it, so nothing outside is the same object
        self.typed = origin is None or self.is_new or kind is Poly  # every call has an object of this type
        self.parts = parts  # what it contains, as values; the form depends on the type
        self.fields: dict[str, Value | None] | None = None  # C-level attributes; None if absent

    @property
    def origin(self) -> Origin:
        if self._origin is None:
            self._origin = Constant(self.obj)
        return self._origin

    @origin.setter
    def origin(self, origin: Origin) -> None:
        self._origin, self.is_new = origin, isinstance(origin, (Statement, TensorRef))

    @property
    def source(self) -> Source:
        origin = self._origin or self.origin
        assert isinstance(origin, Source), "only what existed before the call has a source"
        return origin

    def __repr__(self) -> str:
        return f"<{type(self.obj).__name__} from {self.origin}>"


def const(obj: Any) -> Value:
    """An immutable object that is the same on every call that passes the guards."""
    return Value(obj, None)


def of_bool(flag: bool) -> Value:
    """As `const`, but it allocates nothing."""
    return _TRUE if flag else _FALSE


_TRUE, _FALSE = const(True), const(False)


class Thrown(Exception):
    """The translated program raised `error`. Its context is the exception being handled, unless another is given."""

    def __init__(self, error: Value, context: Value | None = None) -> None:
        self.error, self.context = error, context
