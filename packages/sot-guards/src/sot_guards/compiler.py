"""From guards and sources to a program for the register machine in C."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from sot_guards._native import Program
from sot_guards.guards import Guard, IdentityGuard, TensorIs
from sot_guards.held import Held
from sot_guards.sources import Call, Dimension, Source, Weak
from sot_guards.terms import Term

_HOLDERS = (IdentityGuard, Weak)


class Assembly:
    """A program that tests `guards` in order and then reads `outputs`. A source is read at its first use."""

    def __init__(self, guards: Iterable[Guard], outputs: Sequence[Source]) -> None:
        self._listing: list[tuple[str, object, int, tuple[int, ...]]] = []
        self._registers: dict[Term, int] = {}
        self.weakly_held: list[Held] = []
        self._emit([*guards, *outputs])
        self.program = Program(tuple(self._listing), tuple(map(self._registers.__getitem__, outputs)))

    def _emit(self, terms: list[Term]) -> None:
        registers, pending = self._registers, terms[::-1]
        while pending:
            term = pending.pop()
            if term in registers:
                continue
            operands: tuple[Any, ...] = tuple(map(registers.get, term.operands))
            if None in operands:
                pending += (term, *term.operands[::-1])
                continue
            self._listing.append((*term.instruction(), operands))
            if isinstance(term, Source):
                registers[term] = len(registers)
            if isinstance(term, _HOLDERS) and term.held.weak:
                self.weakly_held.append(term.held)


def safety_guards(guards: Sequence[Guard], inputs: Sequence[Source]) -> list[Guard]:
    """The guards without which compiled code could touch memory out of bounds.

    Those are the guards on tensors, on their sizes, on the code's inputs, and on arithmetic over any of these.
    """
    roots = {*inputs, *(guard.source for guard in guards if isinstance(guard, TensorIs))}
    critical: dict[Source, bool] = {}
    for guard in guards:
        for source in guard.walk(critical):
            derived = isinstance(source, Call) and any(critical[operand] for operand in source.operands)
            critical[source] = derived or source in roots or isinstance(source, Dimension)
    return [guard for guard in guards if any(critical[source] for source in guard.operands)]


def precheck_guards(guards: Sequence[Guard], failed: Guard) -> list[Guard]:
    """The guards on what `failed` reads, and on the way there. None for a `Call`, which may rely on any guard."""
    path: set[Source] = set()
    for source in failed.walk(path):
        path.add(source)
    if any(isinstance(source, Call) for source in path):
        return []
    return [guard for guard in guards if path.issuperset(guard.operands)]
