"""The entries of dicts and the members of sets, guarded key by key as they are read."""

from __future__ import annotations

import enum
import operator
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, NoneType
from typing import Any

import paddle

from sot_executor.base import builtin_names, cpython, reasons
from sot_executor.capture.polyfills.opcodes import build_dict, build_tuple
from sot_executor.capture.trace import classes, increments
from sot_executor.capture.trace.fields import plain
from sot_executor.capture.trace.literals import is_literal, is_literal_type
from sot_executor.capture.trace.scratch import Scratch, holds_empty_container, is_unshared
from sot_executor.capture.trace.sequences import MAX_ITEMS, items
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_guards import MISSING, Call, Equals, Is, IsNot, Item, KeysAre, Length, Lookup

PRESENT = const(True)
_STORAGES = (OrderedDict, dict, set, frozenset)
# Their `__hash__` may be written in Python, but it is pure, and equal keys are one object.
_HASHED_BY_IDENTITY = (object, enum.Enum, paddle.Tensor)


@dataclass(frozen=True, slots=True)
class Identity:
    address: int


@dataclass(frozen=True, slots=True)
class WeakIdentity:
    address: int  # of the referent


_SYMBOLIC_KEYS = cpython.Types(int, str)
_PLAIN_TOKENS = _SYMBOLIC_KEYS | (tuple, NoneType, Identity, WeakIdentity)  # none equals a token of another type
_MAX_COMPARED = 16  # known keys of a container that takes a symbolic one: each costs a guard


@dataclass(slots=True)
class Entries:
    """What is known of a dict or a set: values by `token`, and None for an absent key. The real one has the order."""

    values: dict[Hashable, Value | None] = field(default_factory=dict)
    keys: dict[Hashable, Value] = field(default_factory=dict)
    symbolic: dict[Hashable, Value] = field(default_factory=dict)  # the keys that vary, by this call's value
    complete: bool = False
    growth: int | None = 0  # how many keys this call has added, less those removed; None if no guard says
    original: tuple[Any, ...] | None = None  # the keys before the first change
    layout: tuple[int, ...] | None = None  # the hash table of a set before the first change; empty if it is irrelevant


def storage_of(cls: type) -> Any:
    for base in _STORAGES:
        if issubclass(cls, base):
            return base
    return None


def entries(container: Value) -> Entries:
    if container.parts is None:
        container.parts = Entries(complete=container.is_new)
    parts: Entries = container.parts
    return parts


def new_dict(t: Trace, pairs: Iterable[tuple[Value, Value]]) -> Value:
    tracked, flat = Entries(complete=True), []
    for key, value in pairs:
        name = _token_among(t, tracked, key)
        tracked.keys.setdefault(name, key)
        tracked.values[name] = value
        flat += [key, value]
    return t.make(build_dict, *flat, parts=tracked)


def token(t: Trace, key: Value) -> Hashable:
    """A stand-in for `key` that is equal where it is, and whose hash runs no user code. This guards the key."""
    if key.known and type(key.obj) is str:
        return key.obj
    cls = t.type_of(key)
    if is_literal_type(cls):
        if key.obj != key.obj:
            raise reasons.OPAQUE_OBJECT(what="NaN as a key")
        return t.pin(key)  # type: ignore[no-any-return]
    if classes.inherits(t, cls, "__hash__", tuple) and classes.inherits(t, cls, "__eq__", tuple):
        return tuple([token(t, item) for item in items(t, key)])
    if cls is weakref.ref and (referent := _referent(t, key)) and type(name := token(t, referent)) is Identity:
        return WeakIdentity(name.address)
    for base in (int, str):
        compares_as_base = cpython.is_subtype(cls, base) and classes.inherits(t, cls, "__eq__", base)
        if compares_as_base and classes.inherits(t, cls, "__hash__", base, enum.Enum):
            return token(t, plain(t, key))
    hashed_by_identity = classes.inherits(t, cls, "__hash__", *_HASHED_BY_IDENTITY)
    if hashed_by_identity and (
        cpython.is_instance(key.obj, paddle.Tensor) or classes.inherits(t, cls, "__eq__", object)
    ):
        t.rely_on_identity(key)
        return Identity(id(key.obj))
    if (hasher := classes.lookup(t, cls, "__hash__")) and t.is_(hasher, None):
        t.fail(hash, key)
    raise reasons.OPAQUE_OBJECT(what=f"a {cpython.name_of(cls)} as a key")


def _token_among(t: Trace, tracked: Entries, key: Value) -> Hashable:
    """As `token`, but a key that varies, as a hook's id does, is only compared with the other keys in use."""
    if key.known and type(key.obj) is str and not tracked.symbolic:
        return key.obj
    if not _stays_symbolic(t, tracked, key):
        name = token(t, key)
        for other in tracked.symbolic.values():
            _compare(t, other, const(name))
        return name
    for name in {**tracked.values, **tracked.symbolic}:
        _compare(t, key, tracked.symbolic.get(name) or const(name))
    tracked.symbolic.setdefault(key.obj, key)
    return key.obj  # type: ignore[no-any-return]


def _stays_symbolic(t: Trace, tracked: Entries, key: Value) -> bool:
    if type(key.obj) not in _SYMBOLIC_KEYS or not t.symbols.varies(key):
        return False
    if len(tracked.values) > _MAX_COMPARED or not all(type(name) in _PLAIN_TOKENS for name in tracked.values):
        return False
    return key.obj in tracked.symbolic or key.obj not in tracked.values


def _compare(t: Trace, symbolic: Value, other: Value) -> None:
    """Guard whether a symbolic key equals another key or a token."""
    if type(other.obj) not in _PLAIN_TOKENS:
        t.pin(symbolic)
    elif type(other.obj) is type(symbolic.obj) is int:
        t.symbols.equal(t.symbols.size_of(symbolic), t.symbols.size_of(other))
    elif type(other.obj) is type(symbolic.obj) and other is not symbolic:
        t.pin(t.query(operator.eq, symbolic, other))


def _referent(t: Trace, reference: Value) -> Value | None:
    """What a weak reference hashes and compares as, if that is an object from outside with no `__eq__`."""
    referent = reference.parts() if reference.is_new else t.query(weakref.ref.__call__, reference)
    plain = referent and not referent.is_new and classes.inherits(t, t.type_of(referent), "__eq__", object)
    return referent if plain else None


def require_plain_keys(container: Value) -> None:
    """Break the graph if going through a dict or a set could run a `__hash__` of the user's."""
    storage = storage_of(type(container.obj))
    if storage and any(map(_is_hashed_by_user, (dict if storage is OrderedDict else storage).__iter__(container.obj))):
        raise reasons.OPAQUE_OBJECT(what="a key whose hash is written in Python")


def _is_hashed_by_user(key: Any) -> bool:
    if type(key) is str:
        return False
    hasher = cpython.class_attribute(type(key), "__hash__")
    if hasher is tuple.__hash__:
        return any(map(_is_hashed_by_user, tuple.__iter__(key)))
    return type(hasher) is FunctionType and not any(hasher is cls.__hash__ for cls in _HASHED_BY_IDENTITY)


def _token_of_real(key: Any) -> Hashable:
    """The token of a key that `token` has accepted."""
    if is_literal_type(cls := type(key)):
        return key  # type: ignore[no-any-return]
    if cls is weakref.ref:
        return WeakIdentity(id(key()))
    if cpython.is_subtype(cls, tuple):
        return tuple(map(_token_of_real, tuple.__iter__(key)))
    if cpython.is_subtype(cls, int):
        return int.__int__(key)
    return str.__str__(key) if cpython.is_subtype(cls, str) else Identity(id(key))


def get(t: Trace, container: Value, key: Value) -> Value | None:
    """The value under `key`, or for a member of a set, PRESENT."""
    tracked = container.parts or entries(container)
    name = _token_among(t, tracked, key)
    if name not in tracked.values and not tracked.complete:
        tracked.values[name] = _read(t, container, key, name)
    return tracked.values.get(name)


def get_named(t: Trace, container: Value, name: str) -> Value | None:
    tracked = container.parts or entries(container)
    return tracked.values[name] if name in tracked.values and not tracked.symbolic else get(t, container, const(name))


def expect_count(t: Trace, counts: Value, key: Value) -> None:
    """Before `counts[key] += 1` on a `defaultdict(int)`: make the count symbolic, and 0 if the key is absent."""
    tracked, name = entries(counts), _token_among(t, entries(counts), key)
    if name not in tracked.values and not tracked.complete:
        tracked.values[name] = count = t.query(dict.get, counts, key, const(0))
        tracked.growth = None
        t.profile.mark_dynamic(count.source)


def put(t: Trace, container: Value, setter: Any, key: Value, *value: Value) -> None:
    """Add to a dict with `setter(container, key, value)`, or to a set with `setter(container, key)`."""
    name = _token_among(t, entries(container), key)
    if value and entries(container).values.get(name) is value[0]:
        return
    tracked = _before_change(container)
    is_constant = is_literal(key.obj) and name not in tracked.symbolic
    if not is_constant and get(t, container, key) is None:
        tracked.keys[name] = key
    is_plain = value and is_constant and type(container.obj) is dict
    if not (
        is_plain and increments.try_store(t, container, increments.add_to_item, key, tracked.values.get(name), *value)
    ):
        t.edit(container, setter, container, key, *value)
    if value and is_constant and not container.is_new:
        t.profile.note_first(Item(container.source, key.obj), value[0].obj)
    if tracked.growth is not None:
        tracked.growth = tracked.growth + (tracked.values[name] is None) if name in tracked.values else None
    tracked.values[name] = value[0] if value else PRESENT


def remove(t: Trace, container: Value, remover: Any, key: Value) -> None:
    """`remover` must raise if the key is absent."""
    get(t, container, key)
    name, tracked = _token_among(t, entries(container), key), _before_change(container)
    t.edit(container, remover, container, key)
    tracked.values[name] = None
    tracked.keys.pop(name, None)
    if tracked.growth is not None:
        tracked.growth -= 1


def length(t: Trace, container: Value) -> Value:
    tracked, count = entries(container), storage_of(type(container.obj)).__len__(container.obj)
    if tracked.complete or tracked.growth is None:
        read_all(t, container)
        return const(count)
    return t.symbols.plus(t.track(Length(container.source), count - tracked.growth), tracked.growth)


def reorder(t: Trace, container: Value, function: Any, *args: Value) -> None:
    _before_change(container)
    t.edit(container, function, container, *args)


def read_all(t: Trace, container: Value) -> Entries:
    """Guard which keys there are, and their order."""
    tracked, storage = entries(container), storage_of(type(container.obj))
    if not issubclass(storage, dict):  # the order of a set depends on the value of all that was ever in it
        for key in tracked.symbolic.values():
            t.pin(key)
    if tracked.complete:
        return tracked
    require_plain_keys(container)
    original = _keys_of(container.obj) if tracked.original is None else tracked.original
    if len(original) > MAX_ITEMS:
        raise reasons.OPAQUE_OBJECT(what=f"a {storage.__name__} of {len(original)} items")
    for key in _listed_keys(t, container, original):
        if key.parts is not None and issubclass(storage, dict):
            name = _token_among(t, tracked, key)
        elif (name := token(t, key)) in tracked.symbolic:
            t.pin(tracked.symbolic[name])
        if name not in tracked.values:
            tracked.values[name] = _read(t, container, key, name, listed=True)
        if tracked.values[name] is not None:
            tracked.keys.setdefault(name, key)
    tracked.complete = True
    return tracked


def _listed_keys(t: Trace, container: Value, original: tuple[Any, ...]) -> list[Value]:
    """The keys that the container had before the call. Those of a dict that vary are made symbolic."""
    storage = storage_of(type(container.obj))
    if container.known and storage is frozenset:
        return [t.fixed(key) for key in original]
    varying = []
    if issubclass(storage, dict) and all(map(is_literal, original)):
        varying = [at for at, key in enumerate(original) if _key_varies(t, container, key, at, len(original))]
        if not varying:
            t.assume(KeysAre(container.source, original))
            return [const(key) for key in original]
    listing = t.query(_keys_of, container)
    listing.obj = original
    keys: list[Value] = items(t, listing)
    for at in varying:
        t.type_of(keys[at])
        t.symbols.let_vary(keys[at])
    return keys


def _key_varies(t: Trace, container: Value, key: Any, position: int, count: int) -> bool:
    """Other names usually mean other work, but other ints are usually ids."""
    if type(key) not in _SYMBOLIC_KEYS or count > _MAX_COMPARED:
        return False
    seen_to_vary = type(key) is int and t.profile.has_varied((container.source, "key", position), key)
    return seen_to_vary or key in entries(container).symbolic


def note_layout(container: Value) -> None:
    tracked = entries(container)
    if tracked.layout is None:
        from_outside = cpython.is_instance(container.obj, (set, frozenset)) and not container.is_new
        constant = container.known and type(container.obj) is frozenset
        tracked.layout = cpython.layout_of_set(container.obj) if from_outside and not constant else ()


def pin_layout(t: Trace, container: Value) -> None:
    """Guard a set's hash table, which decides the order of the sets that are made from it."""
    note_layout(container)
    if layout := entries(container).layout:
        t.assume(Equals(Call(cpython.layout_of_set, (container.source,)), layout))


def key_value(tracked: Entries, key: Any) -> Value:
    """The value that stands for a key of the real container, after `read_all`."""
    if type(key) in _SYMBOLIC_KEYS and key in tracked.symbolic:
        return tracked.symbolic[key]
    return const(key) if is_literal(key) else tracked.keys[_token_of_real(key)]


def pair_at(tracked: Entries, key: Any) -> tuple[Value, Value]:
    value = tracked.values[_token_of_real(key)]
    assert value is not None
    return key_value(tracked, key), value


def pairs(t: Trace, container: Value) -> Iterator[tuple[Value, Value]]:
    tracked = read_all(t, container)
    if not tracked.values:
        return iter(())
    return iter([pair_at(tracked, key) for key in _keys_of(container.obj)])


def undetermined_parts(t: Trace, container: Value) -> list[Value]:
    """The keys and the values, less those that `read_all` has fixed. A set of names has none."""
    tracked = read_all(t, container)
    keys = [key_value(tracked, key) for key in _keys_of(container.obj) if type(key) is not str or tracked.symbolic]
    return keys + [value for value in tracked.values.values() if value is not None and value is not PRESENT]


def _keys_of(container: Any) -> tuple[Any, ...]:
    return tuple(storage_of(type(container)).__iter__(container))


def _before_change(container: Value) -> Entries:
    if container.obj is builtin_names.NAMESPACE:
        raise reasons.OPAQUE_OBJECT(what="a change to the module `builtins`")
    tracked = entries(container)
    note_layout(container)
    if not tracked.complete and tracked.original is None:
        if cpython.is_instance(container.obj, OrderedDict):  # which hashes its keys as it lists them
            require_plain_keys(container)
        tracked.original = _keys_of(container.obj)
    return tracked


def _read(t: Trace, container: Value, key: Value, name: Hashable, listed: bool = False) -> Value | None:
    if key.is_new and type(name) is Identity:
        return None
    if key.is_new and is_literal(name):
        key = const(name)
    elif key.is_new and type(name) is WeakIdentity:
        key = t.query(weakref.ref, key.parts())
    elif key.is_new:  # a tuple of objects
        members = items(t, key)
        if any(member.is_new and type(token(t, member)) is Identity for member in members):
            return None
        key = t.query(build_tuple, *members)
    storage, is_symbolic = storage_of(type(container.obj)), name in entries(container).symbolic
    if not issubclass(storage, dict):
        if listed or (container.known and storage is frozenset and not is_symbolic):
            return PRESENT if storage.__contains__(container.obj, key.obj) else None
        return PRESENT if t.pin(t.query(storage.__contains__, container, key)) else None
    is_constant = is_literal(key.obj) and not is_symbolic
    if is_constant and not listed and holds_empty_container(container.obj, key.obj):
        t.scratches.append(Scratch(container.source, key.obj, is_unshared(container.obj, key.obj)))
    found = dict.get(container.obj, key.obj, MISSING)
    source = Item(container.source, key.obj) if is_constant else Lookup(container.source, t.symbols.source_of(key))
    if not listed:
        t.assume(Is(source, MISSING) if found is MISSING else IsNot(source, MISSING))
    return None if found is MISSING else t.track(source, found)
