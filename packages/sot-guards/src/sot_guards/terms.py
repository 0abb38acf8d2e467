"""What sources and guards share: both are immutable expression trees.

Trees may be deeper than the recursion limit allows, so nothing here recurses.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar, dataclass_transform

if TYPE_CHECKING:
    from sot_guards.sources import Source

T = TypeVar("T")


class Instruction(NamedTuple):
    """A step of the register machine, less its operands. The C operation of that name gives the rest meaning."""

    name: str
    payload: object = None
    number: int = 0


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def term(cls: type[T]) -> type[T]:
    """Give a subclass of `Term` its fields."""
    return dataclass(frozen=True, slots=True, eq=False, repr=False)(cls)


class Term:
    """A node whose identity is its class, its operands and a label."""

    __slots__ = ("_hash", "_label", "operands")

    operands: tuple[Source, ...]
    _label: Hashable
    _hash: int

    def _seal(self, operands: tuple[Source, ...], label: Hashable = None) -> None:
        """Finish construction. The label must hash and compare without running user code."""
        object.__setattr__(self, "operands", operands)
        object.__setattr__(self, "_label", label)
        object.__setattr__(self, "_hash", hash((type(self), label, operands)))

    def instruction(self) -> Instruction:
        raise NotImplementedError

    def spell(self, *operands: str) -> str:
        """This node as Python, given the text of its operands."""
        raise NotImplementedError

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

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Term):
            return NotImplemented
        pending: list[tuple[Term, Term]] = [(self, other)]
        compared: set[tuple[int, int]] = set()  # shared operands would otherwise cost exponential time
        while pending:
            a, b = pending.pop()
            if a is b or (id(a), id(b)) in compared:
                continue
            if a._hash != b._hash or type(a) is not type(b):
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
