"""What a call can reach without its arguments, and whether that has changed."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from sot_executor.base.cpython import Types
from sot_executor.capture.polyfills import opcodes
from sot_executor.capture.summaries.reads import SHALLOW
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Origin, Statement, TensorRef
from sot_guards import Argument, Callee, Constant, Item, Same, Source

Slot: TypeAlias = tuple[Source, Source]  # a dict, and a constant key
Made: TypeAlias = Statement | TensorRef

_PASSIVE = Types(opcodes.build_tuple, opcodes.build_list, opcodes.build_dict)  # every change to these is an edit
_MOST_ESCAPED = 256  # objects, since they are visited at each call of a layer


class State(NamedTuple):
    era: int  # counts the changes that are not stores
    stores: frozenset[tuple[Slot, Origin]]  # the slots that no longer hold what they did before the translation
    escaped: Mapping[Made, int]  # the new objects that outside ones hold, each with the number of its edits

    def agrees_with(self, other: State, sees: Callable[[Source], bool]) -> bool:
        """Whether both are the same to a call that looks only into the dicts that it `sees`."""
        differences = () if self.stores is other.stores else self.stores ^ other.stores
        is_seen = any(sees(owner) for (owner, _), _ in differences)
        return not is_seen and self.era == other.era and self.escaped == other.escaped


class Surroundings:
    """Follows the journal and the effects of a trace."""

    def __init__(self, t: Trace) -> None:
        self._t = t
        self._followed = 0, 0
        self._era = 0
        self._stores: dict[Slot, Origin] = {}
        self._frozen_stores: frozenset[tuple[Slot, Origin]] = frozenset()
        self._stored: list[Made] = []
        self._handed_out: set[Made] = set()  # the new ones among those that are published
        self._first_values: dict[Source, Origin] = {}  # of the entries that have been stored to
        self._asked: set[Source] = set()  # for their identity, their type or an item
        self._surveyed: set[Source] = set()  # in any other way
        self._published: set[Origin] = set()  # by effects that are not stores
        self._aliases: defaultdict[Origin, list[Source]] = defaultdict(list)  # by an object's first path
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

    def may_lead_to(self, state: State, given: Container[Source], source: Source) -> bool:
        """Whether a call could come to that object along reads that were made before, which leave no new guard.

        It can begin with the objects that it is `given`, with those that have been stored, and with constants.
        """
        stored = (arg for made in state.escaped for statement in _statements_of(made) for arg in statement.args)
        anywhere = {*self._published, *stored}
        pending, seen = [source], {source}
        while pending:
            path = pending.pop()
            is_constant = (value := self._t.tracked(path)) is not None and value.known
            if is_constant or path in anywhere or any(holder in given for holder in path.operands):
                return True
            if not path.operands and type(path) not in (Argument, Callee):
                return True
            pending += (ways := {*path.operands, *self._aliases.get(path, ())} - seen)
            seen |= ways
        return False

    def _follow(self) -> None:
        t, (terms, effects) = self._t, self._followed
        self._followed = len(t.journal), len(t.effects)
        for position, term in enumerate(t.journal[terms:], terms):
            (self._asked if (kind := type(term)) in SHALLOW or kind is Item else self._surveyed).update(term.operands)
            if kind is Same:
                self._aliases[term.operands[1]].append(term.operands[0])
            elif isinstance(term, Source):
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
                item, self._stores[owner, key] = Item(owner, key.value), value
                self._aliases[value].append(item)
                # What replaces an entry that nothing has read might as well have been there from the start.
                is_first = isinstance(value, Constant) and item not in self._asked and owner not in self._surveyed
                if value == self._first_values.setdefault(item, value if is_first else item):
                    del self._stores[owner, key]
            case _ if effect not in self._t.warnings:
                self._era += 1
                self._published.update(arguments := [*effect.args, *effect.kwargs.values()])
                self._handed_out.update(_made_among(arguments))


def _made_among(origins: Iterable[Origin]) -> list[Made]:
    return [origin for origin in origins if isinstance(origin, (Statement, TensorRef))]


def _reachable(pending: list[Made]) -> dict[Made, int] | None:
    """None if there are many, or if one could change with no edit to show for it, as a generator does."""
    found: dict[Made, int] = {}
    while pending:
        if (made := pending.pop()) in found:
            continue
        is_active = isinstance(made, Statement) and made.function not in _PASSIVE
        if is_active or len(found) + len(made.edits) >= _MOST_ESCAPED:
            return None
        found[made] = len(made.edits)
        pending += _made_among(arg for statement in _statements_of(made) for arg in statement.args)
    return found


def _statements_of(made: Made) -> list[Statement]:
    return [made, *made.edits] if isinstance(made, Statement) else made.edits
