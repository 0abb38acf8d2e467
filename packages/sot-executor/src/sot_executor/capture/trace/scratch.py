"""Dead stores into a container that starts empty and is replaced before the call ends, as a memo for one step is.

If nothing else holds such a container, nobody can see what went into it. A hit then skips the filling, and the
tensors that were put there need not leave the graph.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sot_executor.base import cpython
from sot_executor.capture.polyfills import opcodes
from sot_executor.capture.trace.value import Origin, Statement
from sot_guards import Call, Constant, Guard, Is, Item, Source

# These types take no weak references, which a reference count would miss.
_KINDS = cpython.Types(dict, list)
_REPLACING = (dict.__setitem__, dict.__delitem__)
_FILLING = (*_REPLACING, list.append, list.extend)
# These store their arguments, and do not look inside.
_STORING = (
    *_FILLING,
    opcodes.build_tuple,
    opcodes.build_list,
    opcodes.build_dict,
    object.__new__,
    object.__getattribute__,
)


def holds_empty_container(holder: dict[Any, Any], key: Hashable) -> bool:
    """Only an empty container will do: skipping changes to another would change when its items die."""
    found = dict.get(holder, key)
    return type(found) in _KINDS and not found


def is_unshared(holder: dict[Any, Any], key: Hashable) -> bool:
    """Whether only `holder` refers to the container. The second reference is the argument of `getrefcount`."""
    return holds_empty_container(holder, key) and sys.getrefcount(dict.get(holder, key)) == 2


@dataclass(frozen=True, slots=True)
class Scratch:
    """An entry of a dict that held an empty container when it was first read."""

    holder: Source
    key: Hashable
    was_unshared: bool

    @property
    def source(self) -> Source:
        return Item(self.holder, self.key)

    @property
    def guard(self) -> Guard:
        """This guard counts references, so it must come before any guard that reads the container."""
        return Is(Call(is_unshared, (self.holder, Constant(self.key))), self.was_unshared)

    def filling(self, effects: Iterable[Statement]) -> list[Statement]:
        source = self.source
        return [effect for effect in effects if _is_among(effect, _FILLING) and effect.args[0] == source]

    def is_dropped_unseen(self, statements: Sequence[Statement], results: Iterable[Origin]) -> bool:
        """Whether the container is replaced before anything can see it. `statements` leave out its filling."""
        before = list(itertools.takewhile(lambda statement: not self._is_replaced_by(statement), statements))
        used = [*results, *(arg for each in statements for arg in (*each.args, *each.kwargs.values()))]
        return (
            len(before) < len(statements)
            and all(_is_among(statement, _STORING) for statement in before)
            and self.source not in _with_operands(used)
        )

    def _is_replaced_by(self, statement: Statement) -> bool:
        return _is_among(statement, _REPLACING) and statement.args[:2] == (self.holder, Constant(self.key))


def _is_among(statement: Statement, functions: Iterable[object]) -> bool:
    return any(statement.function is function for function in functions)


def _with_operands(origins: Iterable[Origin]) -> set[Source]:
    found: set[Source] = set()
    for source in (origin for origin in origins if isinstance(origin, Source)):
        found.update(source.walk(found))
        found.add(source)
    return found
