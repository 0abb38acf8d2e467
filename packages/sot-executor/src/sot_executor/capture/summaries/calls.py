"""Calling a layer: by a summary if one fits, and otherwise by interpreting it, with notes for a later summary."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paddle import nn

from sot_executor.base import reasons
from sot_executor.capture.bytecode.frame import Frame
from sot_executor.capture.summaries.effects import Effects
from sot_executor.capture.summaries.ops import Ops
from sot_executor.capture.summaries.reads import Reads
from sot_executor.capture.summaries.signatures import Signature, UnsuitedError, align_cache
from sot_executor.capture.summaries.surroundings import State, Surroundings
from sot_executor.capture.trace.literals import is_literal
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Statement, TensorRef, Value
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
    last_node: Node | None


class _Notes(NamedTuple):
    """Of a call that was interpreted. They keep no new tensor alive."""

    start: _Mark
    end: _Mark
    names: list[Value | Var]  # of the parameters
    roots: list[Source | None]  # of those from outside that nothing had looked into
    ops: Ops


class _Summary(NamedTuple):
    notes: _Notes
    reads: Reads
    effects: Effects
    fixed: list[int]  # the parameters that must be the same ones again
    horizon: int


@dataclass
class _Calls:
    """Those with one signature."""

    by_sketch: dict[Hashable, list[_Notes]] = field(default_factory=dict)
    promising: list[_Notes] = field(default_factory=list)  # an outline takes time, so it waits for a further call
    by_outline: dict[Hashable, _Notes] = field(default_factory=dict)
    summaries: list[_Summary] = field(default_factory=list)

    def add(self, notes: _Notes) -> None:
        alike = self.by_sketch.setdefault(notes.ops.sketch(), [])
        alike.append(notes)
        if len(alike) > 1:
            self.promising += alike if len(alike) == 2 else [notes]


class _Summaries:
    def __init__(self, t: Trace) -> None:
        self._t = t
        self._surroundings = Surroundings(t)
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
        calls = self._calls[signature.key]
        if result := self._by_summary(calls, signature.parameters, start.state):
            return result
        start = self._mark()  # an attempt may have left guards
        roots = [value.source if self._is_unread(value) else None for value in signature.parameters]
        frame = enter(t, t.fixed(_CALL), args, kwargs)
        assert isinstance(frame, Frame)
        frame.on_return = functools.partial(self._note, signature, start, roots)
        return frame

    def _mark(self) -> _Mark:
        t = self._t
        if (state := self._surroundings.now()) is None:
            raise UnsuitedError
        records: tuple[Sized, ...] = t.journal, t.singled_out, t.scratches, t.effects, t.tape.nodes, t.frames
        return _Mark._make([state, *map(len, records), t.tape.nodes[-1] if t.tape.nodes else None])

    def _is_unread(self, value: Value) -> bool:
        """The trace remembers what it has read, and would not tell the journal again."""
        if value.is_new or value.known or value.fields is not None:
            return False
        return type(value.parts) in (type(None), TensorRef) and value.source not in self._surroundings.looked_into

    def _note(self, signature: Signature, start: _Mark, roots: list[Source | None], result: Value) -> None:
        t, nodes = self._t, self._t.tape.nodes
        if start.last_node and nodes[start.nodes - 1 : start.nodes] != [start.last_node]:
            return  # the call has taken a change of mode off the tape
        if len(t.scratches) == start.scratches and not any(x.parts.edits for x in signature.parameters[1:]):
            with suppress(UnsuitedError):
                older = {*(value.origin for value in signature.tuples), *start.state.escaped}
                ops = Ops(nodes[start.nodes :], _template(result, older), user_location(t.frames))
                notes = _Notes(start, self._mark(), _names(signature.parameters), roots, ops)
                self._calls[signature.key].add(notes)

    def _by_summary(self, calls: _Calls, parameters: list[Value], state: State) -> Value | None:
        t = self._t
        while calls.promising:
            with suppress(UnsuitedError):
                self._summarise(calls, calls.promising.pop(0))
        if not calls.summaries or any(value.origin in state.escaped for value in parameters if value.is_new):
            return None
        names, agree = _names(parameters), self._surroundings.agree
        for summary in calls.summaries[: -_MOST_TRIED - 1 : -1]:
            notes, reads, effects, fixed, horizon = summary
            if any(names[at] is not notes.names[at] for at in fixed):
                continue
            values = agree(notes.start.state, state, horizon) and reads.repeat(t, parameters, effects.written)
            if values and (result := notes.ops.repeat(t, values)):
                effects.repeat(t, values)
                return result
        return None

    def _summarise(self, calls: _Calls, notes: _Notes) -> None:
        """It takes two calls with one outline.

        One call cannot show whether it used a parameter, or reached the same object through something that is shared.
        A shared path leads to the same object each time, so it does not pass for a parameter that has changed.
        """
        t, start, end = self._t, notes.start, notes.end
        reads = Reads(notes.roots, t.journal[start.terms : end.terms])
        if not all(map(reads.is_shared, t.singled_out[start.singled_out : end.singled_out])):
            raise UnsuitedError
        effects = Effects(t, t.effects[start.effects : end.effects], reads, start.frames)
        tensors = [name if isinstance(name, Var) else None for name in notes.names]
        pairs = zip(notes.names, notes.roots, strict=True)
        read_before = tuple(name for name, root in pairs if not root and (name in t.tape.inputs or name not in tensors))
        outline = notes.ops.resolve(t, tensors, reads), reads.outline(), effects.outline(), read_before
        witness, calls.by_outline[outline] = calls.by_outline.get(outline), notes
        if witness is None:
            return
        horizon = witness.start.terms
        if all(self._surroundings.agree(witness.start.state, mark.state, horizon) for mark in (start, end)):
            fixed = [at for at, name in enumerate(notes.names) if name is witness.names[at]]
            calls.summaries.append(_Summary(notes, reads, effects, fixed, horizon))


def _names(parameters: Sequence[Value]) -> list[Value | Var]:
    layer, *tensors = parameters
    return [layer, *(tensor.parts.var for tensor in tensors)]


def _template(result: Value, older: set[Any]) -> Any:
    """As `Ops` takes a result. Each tuple must be new, since it will be made again."""
    origin, parts = result.origin, result.parts
    if result.known and is_literal(result.obj):
        return Constant(result.obj)
    if type(parts) is TensorRef and not parts.edits:
        return parts.var
    if type(result.obj) is not tuple or not isinstance(origin, Statement) or type(parts) is not list or origin in older:
        raise UnsuitedError
    older.add(origin)
    return tuple([_template(part, older) for part in parts])
