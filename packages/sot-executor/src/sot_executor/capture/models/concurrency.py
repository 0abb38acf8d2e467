"""Context variables and locks."""

from __future__ import annotations

import _thread
from contextvars import Context, ContextVar
from typing import Any

from sot_executor.base import reasons
from sot_executor.capture.trace import fields
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import opaque
from sot_executor.capture.vm.registry import Model, methods, models
from sot_executor.capture.vm.sharing import has_other_threads
from sot_guards import MISSING

_CONTENTS = "<contents>"
_LOCKS = (_thread.LockType, _thread.RLock)


def _contents(t: Trace, variable: Value) -> Value:
    """Its value in this context, or MISSING."""
    known = fields.fields_of(variable)
    known[_CONTENTS] = contents = known.get(_CONTENTS) or t.query(ContextVar.get, variable, const(MISSING))
    return contents


@models(ContextVar.get)
def get(t: Trace, variable: Value, default: Value | None = None, /) -> Value:
    if not t.is_(contents := _contents(t, variable), MISSING):
        return contents
    if default is not None:
        return default
    if t.is_(own := t.query(_own_default, variable), MISSING):
        raise opaque(ContextVar.get)
    return own


def _own_default(variable: ContextVar[Any]) -> Any:
    try:
        return Context().run(variable.get)
    except LookupError:
        return MISSING


@models(ContextVar.set)
def set_(t: Trace, variable: Value, value: Value, /) -> Value:
    old = _contents(t, variable)
    t.note_edit(variable)
    token = t.edit(variable, ContextVar.set, variable, value)
    fields.fields_of(variable)[_CONTENTS] = value
    return Value(token, t.effects[-1], (variable, old))


@models(ContextVar.reset)
def reset(t: Trace, variable: Value, token: Value, /) -> Value:
    match token.parts:
        case (owner, old) if type(token.parts) is tuple and owner is variable:
            t.edit(variable, ContextVar.reset, variable, token)
            fields.fields_of(variable)[_CONTENTS], token.parts = old, None
            return const(None)
    raise opaque(ContextVar.reset)


def _acquire(method: Any) -> Model:
    """A hit takes and frees the lock after its graph, which only another thread could notice."""

    def model(t: Trace, lock: Value, /) -> Value:
        if has_other_threads(t):
            raise reasons.OPAQUE_OBJECT(what="a lock while other threads are running")
        if lock.parts is None and t.pin(t.query(_is_free, lock)):
            lock.parts = 0  # how often this call holds it
        if lock.parts is None or (lock.parts and method.__objclass__ is _thread.LockType):
            raise opaque(method)
        t.edit(lock, method, lock)
        lock.parts += 1
        return const(True)

    return model


def _release(method: Any) -> Model:
    def model(t: Trace, lock: Value, /, *exception: Value) -> Value:
        if not lock.parts or (exception and method.__name__ != "__exit__"):
            raise opaque(method)
        t.edit(lock, method.__objclass__.release, lock)
        lock.parts -= 1
        return const(None)

    return model


def _is_free(lock: Any) -> bool:
    """Or, if it is reentrant, this thread's."""
    cls: Any = _thread.RLock if isinstance(lock, _thread.RLock) else _thread.LockType
    if is_free := bool(cls.acquire(lock, False)):
        cls.release(lock)
    return is_free


models.add_missing(methods("acquire __enter__", *_LOCKS), _acquire)
models.add_missing(methods("release __exit__", *_LOCKS), _release)
