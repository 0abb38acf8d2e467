"""NumPy. An array is an input of the graph: one that the code makes is made again by the guards."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from sot_executor import reasons
from sot_executor.models.scalars import pure
from sot_executor.trace import fields
from sot_executor.trace.atoms import is_atom_type
from sot_executor.trace.folding import fold, freeze, source_for
from sot_executor.trace.sequences import items
from sot_executor.trace.trace import Trace
from sot_executor.trace.value import Value, const
from sot_executor.vm.calls import opaque
from sot_executor.vm.registry import Model, models, readers
from sot_guards import Call, Source

for _name in ("dtype", "shape", "ndim", "size"):
    readers.add([vars(np.ndarray)[_name]], functools.partial(fields.get, name=_name))


@models(np.ndarray.__len__)
def length(t: Trace, array: Value, /) -> Value:
    sizes = items(t, fields.get(t, array, "shape"))
    return sizes[0] if sizes else t.fail(len, array)  # type: ignore[no-any-return]


def _source(t: Trace, value: Value) -> Source:
    if t.type_of(value) is not np.ndarray:
        return source_for(t, value)
    if t.tape.wrote_input or t.pin(fields.get(t, value, "dtype")).hasobject:
        raise reasons.OPAQUE_OBJECT(what="an array that may share memory with a tensor, or that holds objects")
    return value.source


def _new_array(function: Callable[..., Any]) -> Model:
    def model(t: Trace, /, *args: Value, **kwargs: Value) -> Value:
        # A partial is equal only to itself, so two equal calls stay two arrays.
        maker = functools.partial(function, **{name: freeze(t, value) for name, value in kwargs.items()})
        source = Call(maker, tuple(_source(t, arg) for arg in args))
        if "copy" in kwargs or "out" in kwargs:
            raise opaque(function)
        try:
            array = maker(*(arg.obj for arg in args))
        except Exception:
            raise opaque(function) from None
        t.type_of(value := t.track(source, array))
        return value

    return model


models.add_missing([np.array, np.ndarray.astype, np.ndarray.copy, np.zeros, np.ones, np.full, np.arange], _new_array)


@models(np.asarray)
def as_array(t: Trace, data: Value, /, *args: Value, **kwargs: Value) -> Value:
    if t.type_of(data) is not np.ndarray:
        return _new_array(np.asarray)(t, data, *args, **kwargs)  # type: ignore[return-value]
    if args or kwargs:
        raise opaque(np.asarray)
    return data


@models(np.isscalar)
def is_scalar(t: Trace, value: Value, /) -> Value:
    cls = t.type_of(value)
    if not (is_atom_type(cls) or cls in (list, tuple, np.ndarray) or hasattr(cls, "__dlpack__")):
        raise opaque(np.isscalar)
    return const(np.isscalar(value.obj))


@models(np.iscomplexobj)
def is_complex(t: Trace, value: Value, /) -> Value:
    if t.type_of(value) is not np.ndarray:
        return fold(t, np.iscomplexobj, (value,))
    return const(t.pin(fields.get(t, value, "dtype")).kind == "c")


def _on_scalars(function: Callable[..., Any]) -> Model:
    """NumPy is often used as a calculator, as in `np.sqrt(width)`."""

    def model(t: Trace, /, *args: Value) -> Value:
        if not all(is_atom_type(t.type_of(arg)) for arg in args):
            raise opaque(function)
        return fold(t, function, args)

    return model


models.add_missing([member for member in vars(np).values() if isinstance(member, np.ufunc)], _on_scalars)
models.add_missing([np.prod], pure)
