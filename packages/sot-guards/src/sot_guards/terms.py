"""What sources and guards share: both are immutable expression trees.

Trees may be deeper than the recursion limit allows, so nothing here recurses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar, dataclass_transform

from sot_guards._native import TermBase

if TYPE_CHECKING:
    from sot_guards.sources import Source

T = TypeVar("T")

Instruction: TypeAlias = tuple[str, object, int]
"""A step of the register machine, less its operands: the name of an operation in C, a payload and a number."""


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def term(cls: type[T]) -> type[T]:
    """Give a subclass of `Term` its fields."""
    return dataclass(frozen=True, slots=True, eq=False, repr=False)(cls)


class Term(TermBase):
    """A node whose identity is its class, its operands and a label. A constructor ends by giving those to `_seal`."""

    __slots__ = ()

    def instruction(self) -> Instruction:
        raise NotImplementedError

    def spell(self, *operands: str) -> str:
        """This node as Python, given the text of its operands."""
        raise NotImplementedError

    def with_operands(self, operands: tuple[Source, ...]) -> Self:
        """The same question, asked of other sources."""
        cls: Any = type(self)
        copy: Self = cls.__new__(cls)
        taken = 0
        for read, write, kind in _fields_of(cls):
            value = read(self)
            if kind == "Source":
                value, taken = operands[taken], taken + 1
            elif kind == "tuple[Source, ...]":
                value, taken = operands[taken : taken + len(value)], taken + len(value)
            write(copy, value)
        copy._seal(operands, self._label)
        return copy

    def walk(self, known: Container[Source]) -> Iterator[Source]:
        """The sources beneath this node that are not `known`, each after its operands.

        The caller adds each one to `known` before asking for the next.
        """
        pending = [(operand, False) for operand in reversed(self.operands)]
        while pending:
            source, ready = pending.pop()
            if ready:
                yield source
            elif source not in known:
                pending.append((source, True))
                pending.extend([(operand, False) for operand in reversed(source.operands)])

    def _equals_throughout(self, other: Term) -> bool:
        """Called from C, for terms that are too large for it to compare by recursion."""
        pending: list[tuple[Term, Term]] = [(self, other)]
        compared: set[tuple[int, int]] = set()  # shared operands would otherwise cost exponential time
        while pending:
            a, b = pending.pop()
            if a is b or (id(a), id(b)) in compared:
                continue
            if hash(a) != hash(b) or type(a) is not type(b):
                return False
            if a._label != b._label or len(a.operands) != len(b.operands):
                return False
            compared.add((id(a), id(b)))
            pending.extend(zip(a.operands, b.operands, strict=True))
        return True

    def __repr__(self) -> str:
        texts: dict[Source, str] = {}
        for source in self.walk(texts):
            texts[source] = source.spell(*[texts[operand] for operand in source.operands])
        return self.spell(*[texts[operand] for operand in self.operands])

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


@functools.cache
def _fields_of(cls: Any) -> list[tuple[Callable[[Term], Any], Callable[[Term, Any], None], object]]:
    """The accessors of each field's slot, and its annotation."""
    return [(getattr(cls, each.name).__get__, getattr(cls, each.name).__set__, each.type) for each in fields(cls)]
