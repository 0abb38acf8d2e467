"""The effects that a summary repeats: warnings, and constants that a call stores in its own objects."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from sot_executor.capture.summaries.reads import Reads
from sot_executor.capture.summaries.signatures import UnsuitedError
from sot_executor.capture.trace import mappings
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Statement, Value, const
from sot_guards import Constant, Source


class Effects:
    """Any others either cancel out, or change the surroundings so that the summary is never used."""

    def __init__(self, t: Trace, effects: Sequence[Statement], reads: Reads, depth: int) -> None:
        self._stores: list[tuple[int, Constant, Constant]] = []
        self._warnings: list[tuple[Statement, int, Sequence[Value]]] = []
        for effect in effects:
            if effect in t.warnings:
                its_depth, args = t.warnings[effect]
                if its_depth < depth:  # it names a line of the caller's
                    raise UnsuitedError
                if not all(not arg.is_new and (arg.known or reads.is_shared(arg.origin)) for arg in args):
                    raise UnsuitedError
                self._warnings.append((effect, its_depth - depth, args))
            elif effect.function is dict.__setitem__:
                owner, key, value = effect.args
                if isinstance(owner, Source) and (number := reads.number_of(owner)) is not None:
                    if not (isinstance(key, Constant) and isinstance(value, Constant)):
                        raise UnsuitedError
                    self._stores.append((number, key, value))

    @property
    def written(self) -> set[int]:
        return {number for number, _, _ in self._stores}

    def outline(self) -> Hashable:
        return tuple(self._stores), tuple(effect.args for effect, _, _ in self._warnings)

    def repeat(self, t: Trace, values: Mapping[int, Value]) -> None:
        for number, key, value in self._stores:
            mappings.put(t, values[number], dict.__setitem__, const(key.value), t.fixed(value.value))
        for effect, depth, args in self._warnings:
            t.warn(len(t.frames) + depth, effect.function, *args)
