"""What a call read from its own objects: those that it reached through a parameter."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from sot_executor.capture.summaries import weights
from sot_executor.capture.trace import fields
from sot_executor.capture.trace.trace import RANKS, Trace
from sot_executor.capture.trace.value import Origin, Value
from sot_executor.weights.loans import Weight
from sot_executor.weights.table import WeightTable
from sot_guards import Distinct, Equals, Guard, Is, IsNot, Same, Source, TypeIs

SHALLOW = frozenset({Is, IsNot, TypeIs, Same, Distinct})  # these do not look into their operands
_NO_CALL: Any = None  # sources that need the call's arguments have been read already


# A term and its operands. Each is a shared source, or an own one by its number.
_Step: TypeAlias = tuple[Source | Guard, tuple[int | Source, ...]]


class Answers(NamedTuple):
    values: Mapping[int, Value]  # by the numbers of the parameters and the steps
    weights: Mapping[Weight, Weight]  # for each frozen one that the first call could read


class Reads:
    """The parameters and then the steps are numbered, so that the reads of two calls can be compared."""

    def __init__(self, roots: Sequence[Source | None], journal: Sequence[Source | Guard]) -> None:
        """`roots` has the source of each parameter whose every read is in `journal`."""
        self._parameters = len(roots)
        self._steps: list[_Step] = []
        self._shared_tables: list[WeightTable] = []
        self._first_guards: dict[int, int] = {}  # by their operand
        self._names: dict[Any, Any] = {root: at for at, root in enumerate(roots) if root}  # as an operand
        for term in journal:
            if term not in self._names:
                self._add(term)
        self._tracked = frozenset(self.number_of(term) for term in journal if isinstance(term, Source)) - {None}

    def _add(self, term: Source | Guard) -> None:
        names = self._names
        operands: tuple[Any, ...] = tuple(map(names.get, term.operands))
        if None in operands:
            for source in term.walk(names):
                self._add(source)
            operands = tuple(map(names.get, term.operands))
        names[term] = term
        if int not in map(type, operands):
            self._shared_tables += _table_in(term)
        elif not self._replaces_weaker(term, operands):
            names[term] = self._parameters + len(self._steps)
            self._steps.append((term, operands))

    def _replaces_weaker(self, term: Source | Guard, operands: tuple[Any, ...]) -> bool:
        """As in `Trace.assume`."""
        if type(term) not in RANKS:
            return False
        first = self._first_guards.setdefault(operands[0], len(self._steps))
        if is_stronger := first < len(self._steps) and RANKS[type(self._steps[first][0])] < RANKS[type(term)]:
            self._steps[first] = term, operands
        return is_stronger

    def number_of(self, source: Source) -> int | None:
        return name if type(name := self._names.get(source)) is int else None

    def mentions(self, source: Source) -> bool:
        return source in self._names

    def is_shared(self, origin: Origin) -> bool:
        if not isinstance(origin, Source):
            return False
        path = {origin}
        for source in () if origin in self._names else origin.walk(path):
            path.add(source)
        return all(self.number_of(source) is None for source in path)

    def outline(self) -> tuple[Any, ...]:
        return tuple([(type(term), term._label, operands) for term, operands in self._steps]), self._tracked

    def repeat(self, t: Trace, parameters: Sequence[Value], written: Iterable[int]) -> Answers | None:
        """Ask the same of other parameters. If the answers are the same, guard them.

        The objects that will be `written` must have no aliases, through which the call could have read what it wrote.
        """
        try:
            objects = self._evaluate(t, [value.obj for value in parameters])
        except Exception:  # as for any guard
            return None
        if objects is None or any(
            t.knows(objects[x]) or [*map(id, objects)].count(id(objects[x])) > 1 for x in written
        ):
            return None
        terms: list[Any] = [None if value.is_new else value.source for value in parameters]
        values, tables = dict(enumerate(parameters)), [(table, table) for table in self._shared_tables]
        for number, (model, operands) in enumerate(self._steps, self._parameters):
            term = model.with_operands(tuple([terms[x] if isinstance(x, int) else x for x in operands]))
            if type(term) is Equals and _varies(t, term):
                return None
            for table in _table_in(model):
                tables.append((table, own := objects[operands[0]]))  # type: ignore[index]
                term = Is(term.operands[0], own)
            if isinstance(term, Guard):
                if type(term) is not Same or term.a != term.b:
                    t.assume(term)
            elif number in self._tracked:
                values[number] = value = t.track(term, objects[number])
                fields.fields_of(value)  # which marks it as read
                term = value.source  # an object that the layers share keeps its first path
            terms.append(term)
        return None if (replaced := weights.replacements(tables)) is None else Answers(values, replaced)

    def _evaluate(self, t: Trace, objects: list[Any]) -> list[Any] | None:
        """Guards see an object as it was before the translation, so one that has been changed since cannot be asked."""
        changed = t.changed_objects
        for term, operands in self._steps:
            given = [objects[x] if isinstance(x, int) else _shared_object(t, x) for x in operands]
            if changed and type(term) not in SHALLOW and not changed.isdisjoint(map(id, given)):
                return None
            if isinstance(term, Source):
                objects.append(term.read(_NO_CALL, *given))
            elif term.holds(*given) or any(weights.are_alike(table, *given) for table in _table_in(term)):
                objects.append(None)
            else:
                return None
        return objects


def _table_in(term: Source | Guard) -> tuple[WeightTable, ...]:
    """The table of frozen weights that it guards, if any."""
    return (held,) if type(term) is Is and term.held.alive and type(held := term.held.get()) is WeightTable else ()


def _shared_object(t: Trace, source: Source) -> object:
    value = t.tracked(source)
    return value.obj if value else source.read(_NO_CALL, *(_shared_object(t, each) for each in source.operands))


def _varies(t: Trace, guard: Equals) -> bool:
    return type(guard.constant) in (int, float, str) and t.profile.has_varied(guard.source, guard.constant)
