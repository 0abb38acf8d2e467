"""Iterators and generators. The `parts` of a built-in iterator are a cursor, which maps each real item to its value."""

from __future__ import annotations

import abc
import functools
import gc
import inspect
import itertools
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any, TypeAlias

import paddle

from sot_executor.base import cpython, reasons
from sot_executor.capture.bytecode.frame import NULL
from sot_executor.capture.models.dicts import ITEMS, KEYS, VALUES, View, view_of
from sot_executor.capture.polyfills import combinators, filters, functions, groups, iterators, opcodes, protocols
from sot_executor.capture.polyfills.opcodes import DONE
from sot_executor.capture.trace import classes, fields, mappings
from sot_executor.capture.trace.literals import is_literal
from sot_executor.capture.trace.sequences import items, new_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Thrown, Value, const
from sot_executor.capture.vm import generators, raising
from sot_executor.capture.vm.calls import apply, call, call_method, opaque
from sot_executor.capture.vm.registry import Model, Result, consumers, methods, models, substitutes
from sot_guards import MISSING, Call, Constant, Is, IsNot, Item

Cursor: TypeAlias = Callable[[Any], Value]

_VIEWS = (KEYS, VALUES, ITEMS, *(type(getattr(OrderedDict(), kind)()) for kind in ("keys", "values", "items")))
_SAMPLES: list[Any] = [
    [],
    (),
    "",
    "é",
    b"",
    range(0),
    range(1 << 70),
    {},
    {}.values(),
    {}.items(),
    OrderedDict(),
    deque(),
]
_ITERATORS = cpython.Types(type(iter(set())), *(type(begin(each)) for each in _SAMPLES for begin in (iter, reversed)))
_LOOKAHEAD = 16


@models(iter)
def get_iterator(t: Trace, iterable: Value, sentinel: Value | None = None, /) -> Result:
    if sentinel is not None:
        return apply(t, iterators.UntilSentinel, iterable, sentinel)
    cls = t.type_of(iterable)
    method = classes.lookup(t, cls, "__iter__")
    if method is None and classes.lookup(t, cls, "__getitem__"):
        if not cpython.is_subtype(cls, paddle.Tensor):
            return apply(t, iterators.ByIndex, iterable)
        if not iterable.obj.shape:
            raise opaque(iter)
        return apply(t, iterators.ByIndex, iterable, t.fixed(len))
    if method is None or t.is_(method, None):
        t.fail(iter, iterable)
    if method.obj is iterators.EmulatedIterator.__iter__:
        return iterable
    return (
        call(t, method, [iterable])
        if cpython.is_immutable(cls) or models.get(method.obj)
        else apply(t, protocols.checked_iter, iterable)
    )


@models(reversed)
def get_reversed(t: Trace, sequence: Value, /) -> Result:
    cls = t.type_of(sequence)
    if method := classes.lookup(t, cls, "__reversed__"):
        return t.fail(reversed, sequence) if t.is_(method, None) else call_method(t, method, sequence, ())
    if not (classes.lookup(t, cls, "__getitem__") and classes.lookup(t, cls, "__len__")):
        t.fail(reversed, sequence)
    if cls is tuple:
        return t.make(reversed, sequence, parts=_in_lockstep(reversed(items(t, sequence))))
    return apply(t, iterators.Backwards, sequence)


def _in_lockstep(tracked: Iterator[Value]) -> Cursor:
    return lambda _: next(tracked)


def _over_sequence(method: Any) -> Model:
    begin = iter if method.__name__ == "__iter__" else reversed
    return lambda t, sequence, /: t.make(method, sequence, parts=_in_lockstep(begin(items(t, sequence))))


def _over_literal(method: Any) -> Model:
    return lambda t, literal, /: t.make(method, const(t.pin(fields.plain(t, literal))), parts=const)


def _over_set(method: Any) -> Model:
    def model(t: Trace, members: Value, /) -> Value:
        mappings.read_all(t, members)
        if not all(map(is_literal, method(members.obj))):
            raise reasons.OPAQUE_OBJECT(what="the order of this set")
        if t.is_edited(members):
            mappings.pin_layout(t, members)
        return t.make(method, members, parts=const)

    return model


def _over_mapping(method: Any) -> Model:
    def model(t: Trace, iterable: Value, /) -> Value:
        mapping, kind = view_of(iterable) if method.__objclass__ in _VIEWS else View(iterable, "keys")
        mappings.read_all(t, mapping)
        storage = OrderedDict if "odict" in method.__objclass__.__name__ or method.__objclass__ is OrderedDict else dict
        keys = getattr(storage, method.__name__)(mapping.obj)

        def cursor(_: object) -> Value:
            key, value = mappings.pair_at(mappings.entries(mapping), next(keys))
            return new_tuple(t, (key, value)) if kind == "items" else key if kind == "keys" else value

        return t.make(method, iterable, parts=cursor)

    return model


models.add_missing(methods("__iter__ __reversed__", list, tuple, deque), _over_sequence)
models.add_missing(methods("__iter__ __reversed__", str, bytes, range), _over_literal)
models.add_missing(methods("__iter__", set, frozenset), _over_set)
models.add_missing(methods("__iter__ __reversed__", dict, OrderedDict, *_VIEWS), _over_mapping)
models.add(methods("__iter__", *_ITERATORS, GeneratorType), lambda t, iterator, /: iterator)


class _Lookahead:
    """The cursor of an iterator from outside, whose items guards read without advancing it."""

    def __init__(self, t: Trace, iterator: Value) -> None:
        self._t, self._source, self._taken = t, iterator.source, 0
        self.container = t.query(_container_of, iterator)
        if self.container.obj is not None and type(iterator.obj) is reversed and t.type_of(self.container) is not tuple:
            raise reasons.OPAQUE_OBJECT(what="an iterator that was made before the call")
        mappings.require_plain_keys(self.container)
        if self.container.fields is None:
            self.container.fields = {}  # it counts as read, so a change through another name is noticed

    def __call__(self, item: Any) -> Value:
        chunk, position = divmod(self._taken, _LOOKAHEAD)
        source = Item(Call(_upcoming, (self._source, Constant(chunk * _LOOKAHEAD))), position)
        self._t.assume(Is(source, MISSING) if item is DONE else IsNot(source, MISSING))
        self._taken += item is not DONE
        return const(DONE) if item is DONE else self._t.track(source, item)


def _container_of(iterator: Any) -> Any:
    return next((part for part in gc.get_referents(iterator) if not cpython.is_instance(part, type)), None)


def _upcoming(iterator: Any, skip: int) -> tuple[Any, ...]:
    begin, args, *state = iterator.__reduce__()
    copy = begin(*args)
    if state and state[0] is not None:
        copy.__setstate__(state[0])
    return tuple(itertools.islice(copy, skip, skip + _LOOKAHEAD))


def _advance(t: Trace, iterator: Value, default: Value | None = None, /) -> Value:
    if iterator.parts is None:
        if iterator.is_new:
            raise opaque(next)
        iterator.parts = _Lookahead(t, iterator)
    cursor = iterator.parts
    if isinstance(cursor, _Lookahead) and (t.is_edited(cursor.container) or not _is_valid(iterator.obj)):
        raise reasons.OPAQUE_OBJECT(what="an iterator over a container that has changed")
    item = t.edit(iterator, next, iterator, const(DONE))
    if item is not DONE:
        return cursor(item)  # type: ignore[no-any-return]
    t.outcome = NULL  # asking an iterator that has ended once more does no harm
    if isinstance(cursor, _Lookahead):
        cursor(DONE)
    if default is None:
        raise Thrown(raising.new_error(t, StopIteration))
    return default


def _is_valid(iterator: Any) -> bool:
    try:
        iterator.__reduce__()
    except RuntimeError:
        return False
    return True


models.add(methods("__next__", *_ITERATORS), lambda t, iterator, /: _advance(t, iterator))


@models(next)
def get_next(t: Trace, iterator: Value, default: Value | None = None, /) -> Result:
    cls = t.type_of(iterator)
    if cls is GeneratorType:
        return _resume(t, iterator, const(None), default)
    if cls in _ITERATORS:
        return _advance(t, iterator, default)
    method = classes.lookup(t, cls, "__next__") or t.fail(next, iterator)
    if cpython.is_immutable(cls):
        raise opaque(method.obj)
    if not cpython.is_subtype(cls, iterators.EmulatedIterator):
        return (
            call_method(t, method, iterator, ()) if default is None else apply(t, protocols.next_or, iterator, default)
        )
    if fields.read(t, iterator, "successor"):
        raise opaque(next)
    if default is None:
        return apply(t, iterators.advance_or_stop, iterator)
    return apply(t, cls.advance, iterator) if default.obj is DONE else apply(t, iterators.advance_or, iterator, default)


def _state_of(generator: Value) -> generators.GeneratorState:
    state: generators.GeneratorState | None = generator.parts
    if state is None:
        raise reasons.OPAQUE_OBJECT(what="a generator that was made before this graph")
    return state


def _require_idle(t: Trace, state: generators.GeneratorState) -> None:
    if state.frame and state.frame.running:
        raise raising.throw(t, ValueError, "generator already executing")


def _resume(t: Trace, generator: Value, sent: Value, default: Value | None = None) -> Result:
    state = _state_of(generator)
    _require_idle(t, state)
    if state.frame is None:
        if default is None:
            raise Thrown(raising.new_error(t, StopIteration))
        return default
    if state.frame.pc:
        state.frame.stack.append(sent)
    elif not t.is_(sent, None):
        raise raising.throw(t, TypeError, "can't send non-None value to a just-started generator")
    return generators.wake(t, generator, default or NULL)


models.add([GeneratorType.__next__], lambda t, generator, /: _resume(t, generator, const(None)))
models.add([GeneratorType.send], lambda t, generator, sent, /: _resume(t, generator, sent))


@models(GeneratorType.throw)
def throw(
    t: Trace, generator: Value, error: Value, instance: Value | None = None, traceback: Value | None = None, /
) -> Result:
    state = _state_of(generator)
    _require_idle(t, state)
    if instance is not None and t.type_of(instance) is t.pin(error):
        error = instance  # the form that `contextlib` uses on 3.11; the traceback is the instance's own
    elif instance is not None:
        raise opaque(GeneratorType.throw)
    if not issubclass(t.type_of(error), BaseException) or state.is_delegating:
        raise opaque(GeneratorType.throw)
    if state.frame is None:
        raise Thrown(error, context=const(None))
    if not state.frame.pc:
        raise opaque(GeneratorType.throw)
    t.frames.append(generators.wake(t, generator))
    raise Thrown(error, context=state.handled)


@models(GeneratorType.close)
def close(t: Trace, generator: Value, /) -> Result:
    state = _state_of(generator)
    _require_idle(t, state)
    if state.is_delegating:
        raise opaque(GeneratorType.close)
    if state.frame is None or not state.frame.pc:
        generators.finish(t, generator)
        return const(None)
    return apply(t, protocols.close_generator, generator)


def _polyfilled(builtin: Any, cls: Any) -> Model:
    signature = inspect.signature(cls.__init__)

    def model(t: Trace, /, *args: Value, **kwargs: Value) -> Result:
        try:
            bound = signature.bind(None, *args, **kwargs).arguments
        except TypeError:
            raise opaque(builtin) from None
        for name, allowed in _NUMBERS.get(builtin, {}).items():
            given = bound.get(name, ())
            if not all(t.type_of(value) in allowed for value in (given if type(given) is tuple else [given])):
                raise opaque(builtin)
        return call(t, t.fixed(cls), args, kwargs)

    return model


_INT, _REAL, _BOUND = cpython.Types(int), cpython.Types(int, float), cpython.Types(int, type(None))
# The parameters that the real constructors convert or check, and the types that need neither.
_NUMBERS: dict[Any, dict[str, cpython.Types]] = {
    itertools.count: {"start": _REAL, "step": _REAL},
    itertools.repeat: {"times": _INT},
    itertools.islice: {"first": _BOUND, "rest": _BOUND},
    itertools.product: {"repeat": _INT},
    itertools.combinations: {"r": _INT},
    itertools.combinations_with_replacement: {"r": _INT},
    itertools.permutations: {"r": _BOUND},
}
if sys.version_info >= (3, 12):
    _NUMBERS[itertools.batched] = {"n": _INT}
_POLYFILL_CLASSES = {
    enumerate: iterators.Enumerate,
    zip: iterators.Zip,
    map: iterators.Map,
    filter: iterators.Filter,
    itertools.groupby: groups.GroupBy,
    **combinators.STANDS_FOR,
    **filters.STANDS_FOR,
}
for _builtin, _cls in _POLYFILL_CLASSES.items():
    models.add([_builtin], _polyfilled(_builtin, _cls))


@models(vars(itertools.chain)["from_iterable"])
def chain_from_iterable(t: Trace, cls: Value, iterables: Value, /) -> Result:
    if not t.is_(cls, itertools.chain):
        raise opaque(cls.obj)
    return apply(t, combinators.chain_from_iterable, iterables)


for _builtin, _polyfill in {
    all: functions.all_,
    any: functions.any_,
    sorted: functions.sorted_,
    functools.reduce: functions.reduce,
}.items():
    substitutes.add([_builtin], _polyfill)

consumers.add(
    [
        *(iter, next, isinstance, operator.is_, operator.is_not, operator.truth, operator.contains, operator.iadd),
        *(list, tuple, set, frozenset, deque, tuple.__new__, list.extend, str.join, set.update, opcodes.unpack),
        *methods("__call__ __instancecheck__", type, abc.ABCMeta),
        *methods("union intersection difference symmetric_difference issubset issuperset isdisjoint", set, frozenset),
        *(protocols.call_descriptor, vars(itertools.chain)["from_iterable"], *_POLYFILL_CLASSES),
    ],
    True,
)
