"""Paddle's optimizers are followed like any other Python. These models keep their bookkeeping out of the way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle.base import core
from paddle.optimizer import Optimizer, lr

from sot_executor.base import reasons
from sot_executor.capture.models.attributes import get_attribute
from sot_executor.capture.polyfills import tensors
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm import libraries
from sot_executor.capture.vm.calls import apply, enter
from sot_executor.capture.vm.registry import Model, Result, methods, models
from sot_guards import Source

_CLASSES = [cls for cls in vars(paddle.optimizer).values() if isinstance(cls, type) and issubclass(cls, Optimizer)]


def _with_gradients(optimizer: Any) -> list[Any]:
    groups = [entry["params"] if isinstance(entry, dict) else [entry] for entry in optimizer._param_groups]
    return [x for group in groups for x in group if not x.stop_gradient and x._grad_ivar() is not None]


def _has_sparse_gradient(optimizer: Any) -> bool:
    return not all(x._grad_ivar().is_dense() for x in _with_gradients(optimizer))


def _lacks_state(optimizer: Any) -> bool:
    names = {x.name for x in _with_gradients(optimizer)} if optimizer._accumulators else set()
    return not (optimizer._learning_rate_map and names <= optimizer._already_create_accumulator)


def _amount_of_state(optimizer: Any) -> tuple[int, int]:
    return len(optimizer._learning_rate_map), len(optimizer._already_create_accumulator)


def _unless(obstacles: Mapping[str, Callable[[Any], bool]]) -> Callable[[Any], Model]:
    """One break for the whole call is far cheaper than one for each parameter."""

    def model_of(method: Any) -> Model:
        def model(t: Trace, optimizer: Value, /, *args: Value, **kwargs: Value) -> Result:
            if not t.frames:
                return enter(t, t.fixed(tensors.in_a_frame), (t.fixed(method), optimizer, *args), kwargs)
            for obstacle, applies in obstacles.items():
                if optimizer.is_new or applies(optimizer.obj):
                    t.specialise_literal(t.query(_amount_of_state, optimizer))  # to try again when there is more
                    raise reasons.OPTIMIZER(obstacle=obstacle)
            return enter(t, t.fixed(method), (optimizer, *args), kwargs)

        return model

    return model_of


_SPARSE = {"has a sparse gradient": _has_sparse_gradient}
models.add_missing(methods("clear_grad", *_CLASSES), _unless(_SPARSE))
models.add_missing(methods("step", *_CLASSES), _unless({**_SPARSE, "has yet to create its state": _lacks_state}))


def _is_in_optimizer(t: Trace) -> bool:
    return any(libraries.module_of(frame.function.obj).startswith("paddle.optimizer.") for frame in t.frames)


@models(paddle.static.program_guard)
def program_guard(t: Trace, /, *args: Value, **kwargs: Value) -> Result:
    """An optimizer switches to the static programs that are in force already, and adds nothing to them."""
    if _is_in_optimizer(t):
        return apply(t, contextlib.nullcontext)
    return enter(t, t.fixed(paddle.static.program_guard), args, kwargs)


_number_of_block = vars(core.BlockDesc)["id"].fget
models.add([_number_of_block], lambda t, block, /: t.query(_number_of_block, block))


@models(core._set_warmup)
def set_warmup(t: Trace, flag: Value, /) -> Value:
    t.effect(core._set_warmup, flag)
    return const(None)


@models(vars(lr.LRScheduler)["__call__"])
def scheduled_rate(t: Trace, scheduler: Value, /) -> Result:
    """A scheduler's rate is bound to vary, so it is symbolic from the start."""
    rate = get_attribute(t, scheduler, const("last_lr"))
    if isinstance(rate, Value) and isinstance(rate.origin, Source):
        t.profile.mark_dynamic(rate.origin)
    return rate
