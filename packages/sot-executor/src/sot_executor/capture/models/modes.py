"""Paddle's global state: modes, flags, and facts about the build, the devices and the other processes."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.base import core
from paddle.distributed.communication import group
from paddle.profiler.utils import in_profiler_mode

from sot_executor.capture.models.scalars import pure
from sot_executor.capture.recording import modes
from sot_executor.capture.trace.folding import fold, freeze
from sot_executor.capture.trace.mappings import new_dict
from sot_executor.capture.trace.sequences import items, new_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import enter, opaque
from sot_executor.capture.vm.registry import Model, Result, models
from sot_executor.ops.modes import AMP_ATTRIBUTES, AMP_LISTS, GRAD, Mode

_TRACER = vars(core.Tracer)
_FLAGS = core.globals()
_FLAG_METHODS = vars(type(_FLAGS))
_read_flag = _FLAGS.__getitem__


def _getter(mode: Mode) -> Model:
    return lambda t, /, *tracer: const(modes.read(t, mode))


def _setter(mode: Mode) -> Model:
    return lambda t, /, *args: modes.write(t, mode, freeze(t, args[-1]))


models.add([core._has_grad, _TRACER["_has_grad"].fget], _getter(GRAD))
models.add([core._set_has_grad, _TRACER["_has_grad"].fset], _setter(GRAD))
for _name, _mode in AMP_ATTRIBUTES.items():
    models.add([_TRACER[_name].fget], _getter(_mode))
    models.add([_TRACER[_name].fset], _setter(_mode))


@models(_TRACER["_get_amp_op_list"].__func__)
def get_amp_lists(t: Trace, tracer: Value, /) -> Value:
    return new_tuple(t, [fold(t, set, (const(names),)) for names in modes.read(t, AMP_LISTS)])


@models(_TRACER["_set_amp_op_list"].__func__)
def set_amp_lists(t: Trace, tracer: Value, allowed: Value, blocked: Value, /) -> Value:
    return modes.write(t, AMP_LISTS, tuple(tuple(sorted(freeze(t, names))) for names in (allowed, blocked)))


def _query(function: Any) -> Model:
    return lambda t, /, *args: t.query(function, *args)


models.add_missing([_TRACER["_expected_place"].fget, vars(core.pir.Program)["random_seed"].fget], _query)
models.add_missing(
    [member for name, member in vars(core).items() if name.startswith("is_compiled_with_")]
    + [core.get_all_custom_device_type],
    pure,
)
_DEVICE_QUERIES = """
    get_all_device_type get_available_device get_available_custom_device get_cuda_device_count get_xpu_device_count
    get_custom_device_count is_float16_supported is_bfloat16_supported supports_bfloat16 cudnn_version
    """
models.add_missing([vars(core)[name] for name in _DEVICE_QUERIES.split() if name in vars(core)], pure)
models.add_missing([group.is_initialized, group._get_global_group], _query)
# An event for each layer would cut the graph there, and change what is being profiled. Regions record their own.
models.add([in_profiler_mode], lambda t, /: const(False))


@models(_FLAG_METHODS["__getitem__"].__func__)
def read_flag(t: Trace, registry: Value, name: Value, /) -> Value:
    if freeze(t, name) not in _FLAGS:
        raise opaque(paddle.get_flags)
    return t.query(_read_flag, name)


@models(paddle.get_flags)
def get_flags(t: Trace, flags: Value) -> Result:
    """Many ops' wrappers ask for a flag, so that case is not interpreted."""
    names = items(t, flags) if t.type_of(flags) is list else [flags]
    if all(t.type_of(name) is str and t.pin(name) in _FLAGS and _FLAGS.is_public(name.obj) for name in names):
        return new_dict(t, [(name, t.query(_read_flag, name)) for name in names])
    return enter(t, t.fixed(paddle.get_flags), (flags,), {})


def _fact_about_flag(method: Any) -> Model:
    return lambda t, registry, name, /: const(t.run(method, (const(_FLAGS), const(freeze(t, name)))))


models.add_missing([_FLAG_METHODS[name].__func__ for name in ("is_public", "__contains__")], _fact_about_flag)
