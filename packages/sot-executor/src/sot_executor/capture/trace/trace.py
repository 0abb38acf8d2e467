"""The state of one translation. Its methods guard what they read, and record what they do."""

from __future__ import annotations

import operator
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType, MappingProxyType
from typing import Any, NoReturn

from sot_env import Settings
from sot_executor.base import cpython, reasons
from sot_executor.base.locations import PADDLE_FOLDER
from sot_executor.base.options import Options
from sot_executor.capture.bytecode.frame import NULL, Frame
from sot_executor.capture.bytecode.program import Program
from sot_executor.capture.resume.interrupts import Site
from sot_executor.capture.trace.data_sizes import DataSizes
from sot_executor.capture.trace.literals import SINGLETONS, is_literal_type
from sot_executor.capture.trace.profile import Profile
from sot_executor.capture.trace.scratch import Scratch
from sot_executor.capture.trace.symbols import Symbols
from sot_executor.capture.trace.tape import Tape
from sot_executor.capture.trace.value import Origin, Statement, TensorRef, Thrown, Value, const
from sot_executor.graph import Poly
from sot_guards import Call, Constant, Distinct, Equals, Guard, Is, IsNot, Same, Source, TypeIs, Weak

NO_KEYWORDS: Mapping[str, Value] = MappingProxyType({})
# Of the guards on one source, a later one of a higher rank implies the earlier and takes its place.
RANKS: dict[type, int] = {IsNot: 0, TypeIs: 1, Equals: 2, Is: 2}
_object_of = operator.attrgetter("obj")


class Trace:
    def __init__(self, settings: Settings, options: Options, history: dict[Any, Any]) -> None:
        self.settings = settings
        self.options = options
        self.frames: list[Frame[Value]] = []
        self.failure_site: Site | None = None  # the op that raises what a hit cannot blame on any one op
        self.is_protected = False  # whether that op is within a `try` or a `with` of the user's
        self.effects: list[Statement] = []  # changes to what existed before the call
        self.warnings: dict[Statement, tuple[int, Sequence[Value]]] = {}  # among the effects
        self.tensors_in_statements: dict[TensorRef, weakref.ref[Any]] = {}
        self.last_sum: tuple[Any, ...] = ()  # see `increments`
        self.scratches: list[Scratch] = []
        self.dynamic = settings.allow_dynamic_shape and options.dynamic
        self.profile = Profile(history, self.dynamic)
        self.tape = Tape()
        data_sizes = DataSizes(self.tape.nodes, self.assume, history, self._may_bet_on_size)
        self.symbols = Symbols(self.assume, self.profile, self.dynamic, data_sizes)
        self.outcome: Any = NULL  # the result of this instruction's call, once made: it must not be repeated
        self.class_attributes: dict[tuple[int, str], Value | None] = {}
        self.followed: dict[tuple[Value, int], tuple[CodeType, Program]] = {}  # see `calls.enter`
        self.subclasses: dict[tuple[int, int], tuple[bool, type, type]] = {}  # it keeps the classes, for their ids
        self.class_writes: dict[str, dict[int, Value]] = {}
        self.new_classes: dict[int, dict[str, Value]] = {}
        self.generators: weakref.WeakSet[Any] = weakref.WeakSet()  # the states of those that this call made
        self.suspended_in_handlers: list[Any] = []  # the states of those that have clean-up to run if dropped
        self.before_first_edit: Callable[[Value], None] = lambda _: None  # is told of each object from outside
        self.journal: list[Guard | Source] = []  # every assumption, repeated or not, and each source's first read
        self.singled_out: list[Origin] = []  # objects that were asked something that the journal does not show
        self.changed_objects: set[int] = set()  # by id
        self.summaries: Any = None  # see `capture.summaries`
        self._guards: list[Guard] = []
        self._assumed: set[Guard] = set()
        self._ranked: dict[Source, list[int]] = {}
        self._ahead: dict[int, Guard] = {}  # by the position of the guard that each goes before
        self._last: dict[Callable[[Trace], Guard], None] = {}
        self._by_source: dict[Source, Value] = {}
        self._by_identity: dict[int, Value] = {}
        self._edited: dict[int, Value] = {}
        self._keys: dict[int, Value] = {}
        self.outer_handled = self.handled = self.track(Call(sys.exception), sys.exception())

    def close(self) -> None:
        """Let go of every object at once, without waiting for the collector."""
        for value in self._by_identity.values():
            value.parts = value.fields = None  # they form cycles, as a function and its globals do
        for state in self.generators:
            state.frame = None  # and so do a running generator and its frame
        vars(self.symbols).clear()
        vars(self).clear()

    # Assumptions

    def _may_bet_on_size(self) -> bool:
        """In the user's code, a test for an empty tensor suggests that there will be some."""
        code = next((frame.program.code for frame in reversed(self.frames) if not frame.program.hidden), None)
        return code is not None and code.co_filename.startswith(PADDLE_FOLDER) and not self.tape.wrote_input

    def assume(self, guard: Guard) -> None:
        self.journal.append(guard)
        if guard in self._assumed:
            return
        self._assumed.add(guard)
        if (rank := RANKS.get(type(guard))) is not None:
            earlier = self._ranked.setdefault(guard.source, [])  # type: ignore[attr-defined]
            if earlier and RANKS[type(self._guards[earlier[0]])] < rank:
                self._guards[earlier[0]] = guard
                return
            earlier.append(len(self._guards))
        self._guards.append(guard)

    def assume_ahead_of(self, source: Source, guard: Guard) -> None:
        """For a guard that must be tested before the first one on `source`."""
        self._ahead[self._ranked[source][0]] = guard

    def assume_last(self, make: Callable[[Trace], Guard]) -> None:
        """For one guard on many things, which are known only when the trace is over."""
        self._last[make] = None

    def guards(self) -> list[Guard]:
        """All that was assumed, and that no object that was changed is an alias of another that was read."""
        guards = [*self._guards, *self._no_new_aliases(), *(make(self) for make in self._last)]
        for position in sorted(self._ahead, reverse=True):
            guards.insert(position, self._ahead[position])
        return guards

    def track(self, source: Source, obj: Any) -> Value:
        """The value at `source`. All that this guards is that it aliases an earlier value, if it does."""
        value = self._by_source.get(source)
        if value is None:
            self.journal.append(source)
            cls = type(obj)
            if cls is tuple or is_literal_type(cls):
                value = Value(obj, source)
            elif (value := self._by_identity.get(id(obj))) is not None:
                self.assume(Is(source, obj) if value.known else Same(source, value.source))
            else:
                value = self._by_identity[id(obj)] = Value(obj, source)
            self._by_source[source] = value
        return value

    def tracked(self, source: Source) -> Value | None:
        return self._by_source.get(source)

    def knows(self, obj: object) -> bool:
        return id(obj) in self._by_identity

    def outside_values(self) -> Iterable[Value]:
        """Those with an identity that existed before the call."""
        return self._by_identity.values()

    def fixed(self, obj: Any) -> Value:
        """An object, such as a class, that guards or our own code have already determined."""
        if type(obj) is str:  # the name in each access to an attribute
            return Value(obj, None)
        value = self._by_identity.get(id(obj))
        if value is None:
            if is_literal_type(type(obj)) or type(obj) is tuple:
                return Value(obj, None)
            value = self._by_identity[id(obj)] = Value(obj, _reference(obj))
            value.typed = value.known = True
        elif not value.known:
            self.pin(value)
        return value

    def adopt_class(self, cls: Value, namespace: dict[str, Value]) -> None:
        """A class that this call made. It is as certain as one that guards have determined."""
        cls.known = True
        self._by_identity[id(cls.obj)] = cls
        self.new_classes[id(cls.obj)] = namespace

    def type_of(self, value: Value) -> Any:
        cls = type(value.obj)
        if not value.typed:
            if id(cls) in SINGLETONS.ids and cls is not bool:
                self.pin(value)
            else:
                self.assume(TypeIs(value.source, cls))
            value.typed = True
        return cls

    def class_of(self, value: Value) -> Value:
        return self.fixed(self.type_of(value))

    def pin(self, value: Value) -> Any:
        """Specialise on the object and return it. A literal is guarded by equality, and anything else by identity."""
        obj = value.obj
        if value.known:
            return obj
        if value.is_new:
            raise reasons.OPAQUE_OBJECT(what=f"this use of a new {cpython.name_of(type(obj))}")
        cls = type(obj)
        if is_literal_type(cls) and cls not in SINGLETONS:
            self.symbols.specialise(value)
        else:
            self.assume(Is(value.source, obj))
            value.origin = _reference(obj)
        value.typed = value.known = True
        return obj

    def specialise_literal(self, value: Value) -> Any:
        """As `pin`, for a literal or a tuple of literals, with a single guard."""
        self.assume(Is(value.source, value.obj) if type(value.obj) is bool else Equals(value.source, value.obj))
        return value.obj

    def pin_identity(self, value: Value) -> None:
        """For a code object: equal ones may come from different files, and comparing them is slow."""
        if not value.known:
            self.assume(Is(value.source, value.obj))
            value.typed = value.known = True

    def is_(self, value: Value, obj: object) -> bool:
        """Whether `value` is `obj`, a singleton such as None."""
        if value.obj is obj:
            self.pin(value)
        elif not value.known and (not value.typed or type(value.obj) is type(obj)) and not value.is_new:
            self.assume(IsNot(value.source, obj))
        return value.obj is obj

    def query(self, function: Callable[..., Any], *args: Value) -> Value:
        """Call a pure function of objects that this call has not changed. Guards call it again on every hit."""
        for arg in args:
            if arg.is_new:
                raise reasons.OPAQUE_OBJECT(what=f"this use of a new {cpython.name_of(type(arg.obj))}")
        obj = function(*map(_object_of, args))
        return self.track(Call(function, tuple(map(self.symbols.source_of, args))), obj)

    def rely_on_identity(self, value: Value) -> None:
        """Note that `value` was compared by identity, as a key of a dict can be, so it must stay distinct."""
        self.singled_out.append(value.origin)
        if not value.is_new:
            self._keys[id(value)] = value

    # Actions

    def run(
        self, function: Callable[..., Any], args: Sequence[Value], kwargs: Mapping[str, Value] = NO_KEYWORDS
    ) -> Any:
        """Call C code that runs no user code. If it raises, so does the translated program."""
        try:
            if not kwargs:
                return function(*map(_object_of, args))
            return function(*map(_object_of, args), **{name: arg.obj for name, arg in kwargs.items()})
        except (MemoryError, RecursionError) as error:  # guards cannot tell whether a later call will have room
            raise reasons.OPAQUE_OBJECT(what=f"a call that raises {type(error).__name__}") from None
        except Exception as error:
            caught = error
        for arg in args:
            if isinstance(arg.parts, Poly):  # what the error says about it is read as a constant
                self.pin(arg)
        thrown = Value(_as_new(caught), self.statement(_error_of, [const(function), *args], kwargs))
        raise Thrown(thrown)

    def fail(self, function: Callable[..., Any], *args: Value, **kwargs: Value) -> NoReturn:
        """Make a call that is known to fail, for the sake of CPython's own error."""
        self.run(function, args, kwargs)
        raise AssertionError(f"{function!r} was expected to fail")

    def statement(
        self, function: Callable[..., Any], args: Sequence[Value], kwargs: Mapping[str, Value] = NO_KEYWORDS
    ) -> Statement:
        origins = []
        for arg in args:
            origins.append(origin := arg.origin)
            if type(origin) is TensorRef:
                self.tensors_in_statements[origin] = weakref.ref(arg.obj)
        return Statement(function, tuple(origins), {name: arg.origin for name, arg in kwargs.items()} if kwargs else {})

    def make(self, function: Callable[..., Any], *args: Value, parts: Any = None) -> Value:
        """A new object, which a hit makes again only if it escapes."""
        return Value(self.run(function, args), self.statement(function, args), parts)

    def member(self, owner: Value, obj: Any, function: Callable[..., Any], *args: Value) -> Value:
        """A mutable part of a new object: a change to the part is a change to the whole."""
        statement = self.statement(function, (owner, *args))
        statement.edits = self._edits_of(owner)
        return Value(obj, statement)

    def edit(self, target: Value, function: Callable[..., Any], *args: Value) -> Any:
        """Make a call that changes `target`. A hit repeats it, unless `target` is new and does not escape."""
        if not (target.is_new or self.is_edited(target)):
            self.before_first_edit(target)
        self.outcome = result = self.run(function, args)
        self._edits_of(target).append(self.statement(function, args))
        return result

    def effect(self, function: Callable[..., Any], *args: Value) -> None:
        """Make a call now, and on every hit."""
        self.outcome = self.run(function, args)
        self.effects.append(self.statement(function, args))

    def warn(self, depth: int, function: Callable[..., Any], *args: Value) -> None:
        """An effect that changes nothing that the program can read. It names a line of the frame at `depth`."""
        self.effect(function, *args)
        self.warnings[self.effects[-1]] = depth, args

    def note_edit(self, target: Value) -> None:
        self._edited[id(target)] = target
        self.changed_objects.add(id(target.obj))

    def is_edited(self, target: Value) -> bool:
        return id(target) in self._edited

    def _edits_of(self, target: Value) -> list[Statement]:
        origin = target.origin
        if isinstance(origin, (Statement, TensorRef)):
            return origin.edits
        if not target.known or target.parts is not None:
            self._edited[id(target)] = target
        self.changed_objects.add(id(target.obj))
        return self.effects

    def _no_new_aliases(self) -> Iterator[Guard]:
        if len(self._keys) > 1 and not all(key.known for key in self._keys.values()):
            yield Distinct(tuple(key.source for key in self._keys.values()), ())
        edited: defaultdict[int, list[Source]] = defaultdict(list)
        for value in self._edited.values():
            edited[id(type(value.obj))].append(value.source)
        others: defaultdict[int, list[Source]] = defaultdict(list)
        for value in self._by_identity.values():
            was_read = value.parts is not None or value.fields is not None
            if was_read and not value.is_new and id(type(value.obj)) in edited and not self.is_edited(value):
                others[id(type(value.obj))].append(value.source)
        for kind, sources in edited.items():
            if len(sources) + len(others[kind]) > 1:
                yield Distinct(tuple(sources), tuple(others[kind]))


def _reference(obj: Any) -> Source:
    """A source for `obj` that does not keep it alive, where that is possible and could matter."""
    permanent = cpython.is_instance(obj, type) and not cpython.is_heap_type(obj)
    return Constant(obj) if permanent or not cpython.weak_offset_of(type(obj)) else Weak(obj)


def _error_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> BaseException:
    try:
        function(*args, **kwargs)
    except Exception as error:
        caught = [error]
    else:
        raise AssertionError(f"{function!r} was expected to fail")
    return _as_new(caught.pop())


def _as_new(error: BaseException) -> BaseException:
    """The error without the traceback and the context that it got from being raised inside the tracer."""
    cpython.rechain(error, sys.exception(), None)
    return error.with_traceback(None)
