"""The entries of dicts and the members of sets, learnt key by key."""

from __future__ import annotations

import enum
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, NoneType
from typing import Any

import paddle

from sot_executor.base import builtin_names, cpython, reasons
from sot_executor.capture.polyfills.opcodes import build_dict, build_tuple
from sot_executor.capture.trace import classes
from sot_executor.capture.trace.atoms import is_atom_type, is_literal
from sot_executor.capture.trace.fields import plain
from sot_executor.capture.trace.scratch import Scratch, holds_empty_container, is_unshared
from sot_executor.capture.trace.sequences import MAX_ITEMS, items
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_guards import MISSING, Call, Equals, Is, IsNot, Item, KeysAre, Lookup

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


_NEVER_AN_INT = cpython.Types(str, tuple, NoneType, Identity, WeakIdentity)  # tokens
_MOST_RIVALS = 16  # of a key that varies: each costs a guard


@dataclass(slots=True)
class Entries:
    """Values by token, with None for a key known to be absent. Order is the real container's."""

    values: dict[Hashable, Value | None] = field(default_factory=dict)
    keys: dict[Hashable, Value] = field(default_factory=dict)
    counters: dict[int, Value] = field(default_factory=dict)  # the keys that are ints which vary
    complete: bool = False
    original: tuple[Any, ...] | None = None  # the keys before the first change
    layout: tuple[int, ...] | None = None  # of a set from outside, likewise; empty once it does not matter


def storage_of(cls: type) -> Any:
    return next((base for base in _STORAGES if cpython.is_subtype(cls, base)), None)


def entries(container: Value) -> Entries:
    if container.parts is None:
        container.parts = Entries(complete=container.is_fresh)
    parts: Entries = container.parts
    return parts


def new_dict(t: Trace, pairs: Iterable[tuple[Value, Value]]) -> Value:
    twin, flat = Entries(complete=True), []
    for key, value in pairs:
        name = token(t, key)
        twin.keys.setdefault(name, key)
        twin.values[name] = value
        flat += [key, value]
    return t.make(build_dict, *flat, parts=twin)


def token(t: Trace, key: Value) -> Hashable:
    """A stand-in that is equal where the key is. Hashing the key itself then runs no user code."""
    if key.known and type(key.obj) is str:
        return key.obj
    cls = t.type_of(key)
    if is_atom_type(cls):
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


def _token_in(t: Trace, container: Value, key: Value) -> Hashable:
    """As `token`. An int that varies and is new to a dict, as a hook's id is, need only differ from the other keys."""
    twin = entries(container)
    if not _is_counter(t, container, key):
        name = token(t, key)
        for counter in twin.counters.values() if type(name) not in _NEVER_AN_INT else ():
            t.symbols.equal(counter.parts, name) if type(name) is int else t.pin(counter)
        return name
    for name in (*twin.values, *twin.counters):
        if type(name) is int:
            t.symbols.equal(key.parts, twin.counters[name].parts if name in twin.counters else name)
    twin.counters.setdefault(key.obj, key)
    return key.obj  # type: ignore[no-any-return]


def _is_counter(t: Trace, container: Value, key: Value) -> bool:
    if type(key.obj) is not int or not cpython.is_instance(container.obj, dict) or not t.symbols.varies(key):
        return False
    twin = entries(container)
    if len(twin.values) > _MOST_RIVALS or not all(type(name) in _NEVER_AN_INT | (int,) for name in twin.values):
        return False
    return key.obj in twin.counters or not (key.obj in twin.values or dict.__contains__(container.obj, key.obj))


def _referent(t: Trace, reference: Value) -> Value | None:
    """What a weak reference hashes and compares as, if that is an object from outside with no `__eq__`."""
    referent = reference.parts() if reference.is_fresh else t.query(weakref.ref.__call__, reference)
    plain = referent and not referent.is_fresh and classes.inherits(t, t.type_of(referent), "__eq__", object)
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
    if is_atom_type(cls := type(key)):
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
    twin, name = entries(container), _token_in(t, container, key)
    if name not in twin.values and not twin.complete:
        twin.values[name] = _read(t, container, key, name)
    return twin.values.get(name)


def get_named(t: Trace, container: Value, name: str) -> Value | None:
    twin = entries(container)
    return twin.values[name] if name in twin.values else get(t, container, const(name))


def put(t: Trace, container: Value, setter: Any, key: Value, *value: Value) -> None:
    """Add to a dict with `setter(container, key, value)`, or to a set with `setter(container, key)`."""
    name, twin = _token_in(t, container, key), _before_change(container)
    if (name in twin.counters or not is_literal(key.obj)) and get(t, container, key) is None:
        twin.keys[name] = key
    t.edit(container, setter, container, key, *value)
    if value and not container.is_fresh and is_literal(key.obj):
        t.profile.note_first(Item(container.source, key.obj), value[0].obj)
    twin.values[name] = value[0] if value else PRESENT


def remove(t: Trace, container: Value, remover: Any, key: Value) -> None:
    """`remover` must raise if the key is absent."""
    get(t, container, key)
    name, twin = _token_in(t, container, key), _before_change(container)
    t.edit(container, remover, container, key)
    twin.values[name] = None
    twin.keys.pop(name, None)


def reorder(t: Trace, container: Value, function: Any, *args: Value) -> None:
    _before_change(container)
    t.edit(container, function, container, *args)


def read_all(t: Trace, container: Value) -> Entries:
    """Guard which keys there are, and their order."""
    twin = entries(container)
    if twin.complete:
        return twin
    require_plain_keys(container)
    storage = storage_of(type(container.obj))
    original = _keys_of(container.obj) if twin.original is None else twin.original
    if len(original) > MAX_ITEMS:
        raise reasons.OPAQUE_OBJECT(what=f"a {storage.__name__} of {len(original)} items")
    if container.known and storage is frozenset:
        keys = [t.fixed(key) for key in original]
    elif issubclass(storage, dict) and all(map(is_literal, original)):
        t.assume(KeysAre(container.source, original))
        keys = [const(key) for key in original]
    else:
        listing = t.query(_keys_of, container)
        listing.obj = original
        keys = items(t, listing)
    for key in keys:
        name = token(t, key)
        if name not in twin.values:
            twin.values[name] = _read(t, container, key, name, listed=True)
        if twin.values[name] is not None:
            twin.keys.setdefault(name, key)
    twin.complete = True
    return twin


def note_layout(container: Value) -> None:
    twin = entries(container)
    if twin.layout is None:
        from_outside = cpython.is_instance(container.obj, (set, frozenset)) and not container.is_fresh
        constant = container.known and type(container.obj) is frozenset
        twin.layout = cpython.layout_of_set(container.obj) if from_outside and not constant else ()


def pin_layout(t: Trace, container: Value) -> None:
    """Equal sets in the same order can have different tables, and then what is made of them has different orders."""
    note_layout(container)
    if layout := entries(container).layout:
        t.assume(Equals(Call(cpython.layout_of_set, (container.source,)), layout))


def key_value(twin: Entries, key: Any) -> Value:
    """The value for a key of the real container, all of which has been read."""
    if type(key) is int and key in twin.counters:
        return twin.counters[key]
    return const(key) if is_literal(key) else twin.keys[_token_of_real(key)]


def pair_at(twin: Entries, key: Any) -> tuple[Value, Value]:
    value = twin.values[_token_of_real(key)]
    assert value is not None
    return key_value(twin, key), value


def pairs(t: Trace, container: Value) -> Iterator[tuple[Value, Value]]:
    twin = read_all(t, container)
    return iter([pair_at(twin, key) for key in _keys_of(container.obj)])


def _keys_of(container: Any) -> tuple[Any, ...]:
    return tuple(storage_of(type(container)).__iter__(container))


def _before_change(container: Value) -> Entries:
    if container.obj is builtin_names.NAMESPACE:
        raise reasons.OPAQUE_OBJECT(what="a change to the module `builtins`")
    twin = entries(container)
    note_layout(container)
    if not twin.complete and twin.original is None:
        if cpython.is_instance(container.obj, OrderedDict):  # which hashes its keys as it lists them
            require_plain_keys(container)
        twin.original = _keys_of(container.obj)
    return twin


def _read(t: Trace, container: Value, key: Value, name: Hashable, listed: bool = False) -> Value | None:
    if key.is_fresh and type(name) is Identity:
        return None
    if key.is_fresh and is_literal(name):
        key = const(name)
    elif key.is_fresh and type(name) is WeakIdentity:
        key = t.query(weakref.ref, key.parts())
    elif key.is_fresh:  # a tuple of objects
        members = items(t, key)
        if any(member.is_fresh and type(token(t, member)) is Identity for member in members):
            return None
        key = t.query(build_tuple, *members)
    storage = storage_of(type(container.obj))
    if not issubclass(storage, dict):
        if listed or (container.known and storage is frozenset):
            return PRESENT if storage.__contains__(container.obj, key.obj) else None
        return PRESENT if t.pin(t.query(storage.__contains__, container, key)) else None
    if type(name) is int and name in entries(container).counters:
        t.assume(Is(Lookup(container.source, t.symbols.source_of(key)), MISSING))
        return None
    if not listed and is_literal(key.obj) and holds_empty_container(container.obj, key.obj):
        t.scratches.append(Scratch(container.source, key.obj, is_unshared(container.obj, key.obj)))
    found = dict.get(container.obj, key.obj, MISSING)
    source = Item(container.source, key.obj) if is_literal(key.obj) else Lookup(container.source, key.source)
    if not listed:
        t.assume(Is(source, MISSING) if found is MISSING else IsNot(source, MISSING))
    return None if found is MISSING else t.track(source, found)
