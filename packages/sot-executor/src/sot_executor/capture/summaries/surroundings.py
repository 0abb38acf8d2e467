"""What a call can reach without its arguments, and whether that has changed."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from sot_executor.base.cpython import Types
from sot_executor.capture.polyfills import opcodes
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Origin, Statement, TensorRef
from sot_guards import Constant, Item, Source

Slot: TypeAlias = tuple[Source, Source]  # a dict, and a constant key
Made: TypeAlias = Statement | TensorRef

_PASSIVE = Types(opcodes.build_tuple, opcodes.build_list, opcodes.build_dict)  # every change to these is an edit
_MOST_ESCAPED = 256  # objects, since they are visited at each call of a layer


class State(NamedTuple):
    era: int  # counts the changes that are not stores
    stores: frozenset[tuple[Slot, Origin]]  # the slots that no longer hold what they did before the translation
    escaped: Mapping[Made, int]  # the new objects that outside ones hold, each with the number of its edits


class Surroundings:
    """Follows the journal and the effects of a trace."""

    def __init__(self, t: Trace) -> None:
        self._t = t
        self._followed = 0, 0
        self._era = 0
        self._stores: dict[Slot, Origin] = {}
        self._frozen_stores: frozenset[tuple[Slot, Origin]] = frozenset()
        self._stored: list[Made] = []
        self._handed_out: set[Made] = set()  # by effects that are not stores
        self.first_read: dict[Source, int] = {}  # as a position in the journal
        self.looked_into: set[Source] = set()

    def now(self) -> State | None:
        """None if the trace is in a state that summaries do not describe."""
        t, tape = self._t, self._t.tape
        self._follow()
        if tape.reshaped or tape.slots or tape.read_gradient or t.symbols.data.count:
            return None
        escaped = _reachable([*self._stored, *itertools.islice(self._handed_out, _MOST_ESCAPED + 1)])
        return None if escaped is None else State(self._era + tape.mutations, self._frozen_stores, escaped)

    def agree(self, one: State, other: State, horizon: int) -> bool:
        """Whether both are the same to a call that reads only the sources from before `horizon`, and its own."""
        differences = () if one.stores is other.stores else one.stores ^ other.stores
        is_unseen = all(self.first_read.get(owner, 0) >= horizon for (owner, _), _ in differences)
        return is_unseen and one.era == other.era and one.escaped == other.escaped

    def _follow(self) -> None:
        t, (terms, effects) = self._t, self._followed
        self._followed = len(t.journal), len(t.effects)
        for position, term in enumerate(t.journal[terms:], terms):
            if isinstance(term, Source):
                self.first_read[term] = position
                self.looked_into.update(term.operands)
        for effect in t.effects[effects:]:
            self._note(effect)
        if len(t.effects) > effects:
            self._frozen_stores = frozenset(self._stores.items())
            self._stored = _made_among(self._stores.values())

    def _note(self, effect: Statement) -> None:
        match effect.args:
            case (Source() as owner, Constant() as key, value) if effect.function is dict.__setitem__:
                self._stores[owner, key] = value
                if isinstance(value, Item) and value == Item(owner, key.value):
                    del self._stores[owner, key]
            case _ if effect not in self._t.warnings:
                self._era += 1
                self._handed_out.update(_made_among([*effect.args, *effect.kwargs.values()]))


def _made_among(origins: Iterable[Origin]) -> list[Made]:
    return [origin for origin in origins if isinstance(origin, (Statement, TensorRef))]


def _reachable(pending: list[Made]) -> dict[Made, int] | None:
    """None if there are many, or if one could change with no edit to show for it, as a generator does."""
    found: dict[Made, int] = {}
    while pending:
        if (made := pending.pop()) in found:
            continue
        makers = [made] if isinstance(made, Statement) else []
        if len(found) + len(made.edits) >= _MOST_ESCAPED or any(maker.function not in _PASSIVE for maker in makers):
            return None
        found[made] = len(made.edits)
        pending += _made_among(arg for statement in (*makers, *made.edits) for arg in statement.args)
    return found
