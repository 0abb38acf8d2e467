"""`recompute`, which calls a function now and again from the backward pass.

It saves several generators' states, so it is one step. The function that it is given is translated for both calls.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from paddle import nn
from paddle.distributed.fleet.recompute.recompute import recompute

from sot_executor.backends.recomputation import Recomputed
from sot_executor.base import reasons
from sot_executor.capture.polyfills.translated import call_recomputed
from sot_executor.capture.resume.resumer import Resumer
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.handlers import Invoke
from sot_executor.capture.vm.locations import user_location
from sot_executor.capture.vm.registry import models

RECOMPUTED = "recomputed"  # in the history of a table whose calls are those of `recompute`


@models(recompute)
def break_for_recompute(t: Trace, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    raise reasons.RECOMPUTE()


def with_function_translated(t: Trace, step: Invoke, resumer: Resumer) -> Invoke:
    """Each line that calls `recompute` has a cache of its own."""
    function, *args = step.args
    where = user_location(t.frames)
    table = resumer.table.child(f"recompute at line {where and where.lineno}")
    table.history[RECOMPUTED] = True
    dispatcher = const(resumer.cache.dispatcher(call_recomputed, table, resumer.options))
    return Invoke(step.callee, [t.make(_through, dispatcher, function), *args], step.kwargs)


def _through(dispatcher: Callable[..., Any], function: Any) -> Any:
    if not callable(function):
        return function
    bound = Recomputed(functools.partial(dispatcher, function))
    # `recompute` binds keywords by this signature.
    vars(bound)["__wrapped__"] = function.forward if isinstance(function, nn.Layer) else function
    return bound
