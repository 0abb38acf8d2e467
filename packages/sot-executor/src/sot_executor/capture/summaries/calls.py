"""Calling a layer: by a summary if one fits, and otherwise by interpreting it, with notes for a later summary."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paddle import nn

from sot_executor.base import reasons
from sot_executor.capture.bytecode.frame import Frame
from sot_executor.capture.summaries.effects import Effects
from sot_executor.capture.summaries.likeness import Likeness
from sot_executor.capture.summaries.ops import Ops
from sot_executor.capture.summaries.reads import Reads
from sot_executor.capture.summaries.signatures import Signature, UnsuitedError, align_cache
from sot_executor.capture.summaries.surroundings import State, Surroundings
from sot_executor.capture.trace.key_value import SEQUENCES
from sot_executor.capture.trace.literals import is_literal
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import TensorRef, Value
from sot_executor.capture.vm.calls import enter
from sot_executor.capture.vm.locations import user_location
from sot_executor.capture.vm.registry import Result
from sot_executor.graph import Node, Var
from sot_guards import Constant, Source

_CALL = nn.Layer.__call__
_MOST_TRIED = 4  # summaries for one call, the latest first


def call_layer(t: Trace, /, *args: Value, **kwargs: Value) -> Result:
    t.summaries = t.summaries or _Summaries(t)
    return t.summaries.call(args, kwargs) if args and not args[0].is_new else enter(t, t.fixed(_CALL), args, kwargs)


class _Mark(NamedTuple):
    """A moment of the translation: its state, and the lengths of its records."""

    state: State
    terms: int
    singled_out: int
    scratches: int
    effects: int
    nodes: int
    frames: int
    symbols: int
    serial: int
    last_node: Node | None


class _Notes(NamedTuple):
    """Of a call that was interpreted. They keep no new tensor alive."""

    start: _Mark
    end: _Mark
    modes: dict[str, Any]
    names: list[Hashable]  # of its variables
    sources: list[Source | None]  # of those from outside
    roots: list[Source | None]  # of the parameters that nothing had looked into
    given: set[Source]  # of the arguments from outside, and of what their sequences hold
    escaped: list[int]  # the new ones that something outside held
    ops: Ops


class _Summary(NamedTuple):
    notes: _Notes
    reads: Reads
    effects: Effects
    sees: Callable[[Source], bool]  # the shared objects that the call may have looked into
    fixed: list[int]  # the variables that must be the same ones again


@dataclass
class _Calls:
    """Those with one signature, of layers that look alike."""

    noted: list[_Notes] = field(default_factory=list)  # summarising takes time, so it waits for a further call
    summaries: list[_Summary] = field(default_factory=list)
    by_outline: dict[Hashable, _Summary] = field(default_factory=dict)


class _Summaries:
    def __init__(self, t: Trace) -> None:
        self._t = t
        self._surroundings = Surroundings(t)
        self._likeness = Likeness()
        self._calls: defaultdict[Hashable, _Calls] = defaultdict(_Calls)
        self._caches: dict[int, list[Var]] = {}  # the last key-value cache of each class

    def call(self, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Result:
        t, (layer, *rest) = self._t, args
        with suppress(UnsuitedError, reasons.Stop):
            for value in (*rest, *kwargs.values()):
                if cache := align_cache(t, value, self._caches.get(id(type(layer.obj)), ())):
                    self._caches[id(type(layer.obj))] = cache
        try:
            signature, start = Signature(t, layer, rest, kwargs), self._mark()
        except UnsuitedError:
            return enter(t, t.fixed(_CALL), args, kwargs)
        if calls := self._calls.get((signature.key, self._likeness.of(layer.obj))):
            if result := self._by_summary(calls, signature, start.state):
                return result
            start = self._mark()  # the attempt may have left guards
        roots = [value.source if self._is_unread(value) else None for value in signature.parameters]
        frame = enter(t, t.fixed(_CALL), args, kwargs)
        assert isinstance(frame, Frame)
        frame.on_return = functools.partial(self._note, signature, start, roots)
        return frame

    def _mark(self) -> _Mark:
        t, nodes = self._t, self._t.tape.nodes
        if (state := self._surroundings.now()) is None:
            raise UnsuitedError
        records: list[Sized] = [t.journal, t.singled_out, t.scratches, t.effects, nodes, t.frames, t.symbols.sources]
        return _Mark._make([state, *map(len, records), t.tape.serial, nodes[-1] if nodes else None])

    def _is_unread(self, value: Value) -> bool:
        """The trace remembers what it has read, and would not tell the journal again."""
        if value.is_new or value.known or value.fields is not None:
            return False
        return type(value.parts) in (type(None), TensorRef) and value.source not in self._surroundings.looked_into

    def _note(self, signature: Signature, start: _Mark, roots: list[Source | None], result: Value) -> None:
        t, nodes, variables = self._t, self._t.tape.nodes, signature.variables
        if start.last_node and nodes[start.nodes - 1 : start.nodes] != [start.last_node]:
            return  # the call has taken a change of mode off the tape
        if len(t.scratches) > start.scratches or t.tape.serial > start.serial:
            return
        with suppress(UnsuitedError):
            key = signature.settled_key(), self._likeness.of(variables[0].obj)
            template = _template(result, {*(value.origin for value in signature.sequences), *start.state.escaped})
            notes = _Notes(
                start,
                self._mark(),
                dict(t.tape.modes),
                [*map(_name_of, variables)],
                [None if value.is_new else value.source for value in variables],
                roots,
                {value.source for value in (*signature.parameters, *signature.others) if not value.is_new},
                [at for at, value in enumerate(variables) if value.origin in start.state.escaped],
                Ops(nodes[start.nodes :], template, user_location(t.frames)),
            )
            self._calls[key].noted.append(notes)

    def _by_summary(self, calls: _Calls, signature: Signature, state: State) -> Value | None:
        t, names = self._t, [*map(_name_of, signature.variables)]
        while calls.noted:
            with suppress(UnsuitedError):
                calls.summaries.append(self._summarise(calls.noted.pop(0), calls.by_outline))
        if any(value.origin in state.escaped for value in signature.variables if value.is_new):
            return None
        for notes, reads, effects, sees, fixed in calls.summaries[: -_MOST_TRIED - 1 : -1]:
            if any(names[at] is not notes.names[at] for at in fixed):
                continue
            is_alike = notes.modes.items() <= t.tape.modes.items() and notes.start.state.agrees_with(state, sees)
            answers = reads.repeat(t, signature.parameters, effects.written) if is_alike else None
            if answers and (result := notes.ops.repeat(t, answers)):
                effects.repeat(t, answers.values)
                return result
        return None

    def _summarise(self, notes: _Notes, by_outline: dict[Hashable, _Summary]) -> _Summary:
        t, start, end, first_read = self._t, notes.start, notes.end, self._surroundings.first_read
        reads = Reads(notes.roots, t.journal[start.terms : end.terms])

        def sees(source: Source) -> bool:
            return first_read.get(source, 0) < end.terms and reads.is_shared(source)

        varying = itertools.islice(t.symbols.sources.values(), start.symbols, end.symbols)
        if not all(map(reads.is_shared, [*t.singled_out[start.singled_out : end.singled_out], *varying])):
            raise UnsuitedError
        sequences = filter(None, notes.sources[len(notes.roots) :])
        if any(map(reads.mentions, sequences)) or not start.state.agrees_with(end.state, sees):
            raise UnsuitedError
        effects = Effects(t, t.effects[start.effects : end.effects], reads, start.frames)
        ops = notes.ops.resolve(t, [name if isinstance(name, Var) else None for name in notes.names], reads)
        read_before = [at for at, root in enumerate(notes.roots) if notes.sources[at] and not root]
        # One call cannot show whether it used an argument, or came to the same object in another way.
        is_exposed = functools.partial(self._surroundings.may_lead_to, start.state, notes.given)
        exposed = notes.escaped + [at for at, source in enumerate(notes.sources) if source and is_exposed(source)]
        summary = _Summary(notes, reads, effects, sees, [*read_before, *exposed])
        if exposed:
            outline = ops, reads.outline(), effects.outline(), tuple(notes.names[at] for at in read_before)
            witness, by_outline[outline] = by_outline.get(outline), summary
            # A shared path leads to the same object each time, so it cannot pass for a parameter that has changed.
            if witness and witness.notes.start.state.agrees_with(start.state, witness.sees):
                fixed = [at for at in summary.fixed if notes.names[at] is witness.notes.names[at]]
                return summary._replace(fixed=fixed)
        return summary


def _name_of(value: Value) -> Hashable:
    """What tells it from others, and keeps no new tensor alive."""
    return value.parts.var if type(value.parts) is TensorRef else value.origin


def _template(result: Value, older: set[Any]) -> Any:
    """As `Ops` takes a result. Each sequence must be new, since it will be made again."""
    origin, parts = result.origin, result.parts
    if result.known and is_literal(result.obj):
        return Constant(result.obj)
    if type(parts) is TensorRef and not parts.edits:
        return parts.var
    if type(result.obj) not in SEQUENCES or not result.is_new or type(parts) is not list or origin in older:
        raise UnsuitedError
    older.add(origin)
    return type(result.obj)([_template(part, older) for part in parts])
