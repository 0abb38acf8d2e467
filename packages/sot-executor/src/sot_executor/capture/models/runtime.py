"""Imports, warnings, frames and `psdb`: calls that concern the running program itself."""

from __future__ import annotations

import builtins
import functools
import inspect
import sys
import warnings
from importlib.util import resolve_name
from typing import Any

from sot_executor.base import cpython, reasons
from sot_executor.base.options import Options
from sot_executor.capture import probes
from sot_executor.capture.bytecode.frame import NULL
from sot_executor.capture.models.attributes import get_attribute
from sot_executor.capture.models.snapshots import snapshot
from sot_executor.capture.polyfills import functions, opcodes
from sot_executor.capture.resume.real_frames import CallSite
from sot_executor.capture.trace import fields, mappings
from sot_executor.capture.trace.folding import freeze
from sot_executor.capture.trace.sequences import new_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm import raising, variables
from sot_executor.capture.vm.calls import Keywords, apply, call, opaque
from sot_executor.capture.vm.registry import Model, Result, callers, models
from sot_guards import Dispatcher

_IMPORT = builtins.__import__


@models(opcodes.import_name)
def import_name(t: Trace, level: Value, names: Value, namespace: Value, module: Value) -> Value:
    """An import that loads nothing is only a look-up."""
    importer = mappings.get_named(t, variables.namespace(t, t.frames[-1], "__builtins__"), "__import__")
    name = module.obj
    if level.obj:
        package = mappings.get_named(t, namespace, "__package__")
        if not (package and freeze(t, package)):
            raise opaque(_IMPORT)
        name = t.run(resolve_name, (const("." * level.obj + name), package))
    found = _loaded(t, name)
    if importer is None or not t.is_(importer, _IMPORT):
        raise opaque(_IMPORT)
    attributes = fields.instance_dict(t, found)
    if attributes is None or not all(mappings.get_named(t, attributes, wanted) for wanted in names.obj or ()):
        raise opaque(_IMPORT)
    return found if names.obj else _loaded(t, name.partition(".")[0])


@models(opcodes.import_from)
def import_from(t: Trace, module: Value, name: Value) -> Value:
    absent = const(NULL)
    found = get_attribute(t, module, name, absent)
    if found is absent or not isinstance(found, Value):
        raise opaque(_IMPORT)
    return found


def _loaded(t: Trace, name: str) -> Value:
    module = mappings.get_named(t, t.fixed(sys.modules), name)
    if module is None or t.is_(module, None) or getattr(getattr(module.obj, "__spec__", None), "_initializing", False):
        raise opaque(_IMPORT)
    return module


models.add([globals], lambda t, /: variables.namespace(t, t.frames[-1]))
models.add([sys.exception], raising.handled)


@models(vars)
def attributes_of(t: Trace, obj: Value | None = None, /) -> Result:
    if obj is None:
        return snapshot(t)
    if not cpython.is_instance(obj.obj, type) and fields.instance_dict(t, obj) is None:
        raise opaque(vars)
    return apply(t, getattr, obj, const("__dict__"))


@models(sys.exc_info)
def exception_info(t: Trace, /) -> Value:
    error = raising.handled(t)
    if t.is_(error, None):
        return const((None, None, None))
    return new_tuple(t, (t.class_of(error), error, fields.get(t, error, "__traceback__")))


def _inspects_frame(function: Any) -> Model:
    def model(t: Trace, /, *args: Value, **kwargs: Value) -> Value:
        raise opaque(function) if function is dir and args else reasons.FRAME_INSPECTION(name=f"{function.__name__}()")

    return model


models.add_missing([eval, exec, dir, sys._getframe, inspect.currentframe], _inspects_frame)
models.add_missing([breakpoint, probes.breakpoint, sys.settrace, sys.setprofile], _inspects_frame)


@models(warnings.warn)
def warn(t: Trace, message: Value, category: Value | None = None, stacklevel: Value | None = None) -> Value:
    """A warning that cannot raise is an effect like any other, issued beneath the frame that it names."""
    frames = [frame for frame in t.frames if not frame.program.hidden]
    level = freeze(t, stacklevel) if stacklevel else 1
    category = category or const(None)
    freeze(t, category)
    if t.type_of(message) is not str or not 1 <= level <= len(frames) or t.pin(t.query(_warnings_may_raise)):
        raise opaque(warnings.warn)
    frame = frames[-level]
    site = CallSite(frame.function.obj, frame.program, frame.pc)
    t.warn(t.frames.index(frame), site.call, frame.function, const(warnings.warn), message, category)
    return const(None)


def _warnings_may_raise() -> bool:
    return any(action == "error" for action, *_ in warnings.filters)


@callers(Dispatcher)
def call_translated(t: Trace, callee: Value, args: list[Value], kwargs: Keywords) -> Result:
    """A translated function that is called during a translation is inlined, if its options allow that."""
    if not t.pin(t.query(_may_inline, callee, const(t.options))):
        raise reasons.OPAQUE_CALL(name="a function that is translated with other options")
    return call(t, t.query(_target_of, callee), args, kwargs)


def _may_inline(dispatcher: Dispatcher, outer: Options) -> bool:
    inner = dispatcher.options
    return isinstance(inner, Options) and (
        inner.backend in (None, outer.backend)
        and inner.dynamic in (None, outer.dynamic)
        and outer.fullgraph >= inner.fullgraph
    )


_target_of = vars(Dispatcher)["target"].__get__

models.add([probes.in_sot], lambda t, /: const(True))


@models(probes.breakgraph)
def request_break(t: Trace, /) -> Value:
    raise reasons.REQUESTED_BREAK()


@models(probes.fallback)
def request_fallback(t: Trace, /, recursive: Value | None = None) -> Value:
    raise reasons.REQUESTED_FALLBACK()


@models(probes.print)
def deferred_print(t: Trace, /, *args: Value, **kwargs: Value) -> Value:
    t.effect(functools.partial(print, **{name: freeze(t, value) for name, value in kwargs.items()}), *args)
    return const(None)


@models(probes.assert_true)
def assert_true(t: Trace, condition: Value) -> Result:
    return apply(t, functions.assert_true, condition)
