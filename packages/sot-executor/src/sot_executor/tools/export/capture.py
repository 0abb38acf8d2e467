"""Tracing one call into a graph that holds for every size that is to vary."""

from __future__ import annotations

import math
import operator
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import paddle

import sot_env
from sot_executor.base import reasons
from sot_executor.base.errors import ExportError, TranslationWarning
from sot_executor.base.locations import Location
from sot_executor.base.options import Options
from sot_executor.capture.polyfills.translated import call_for_export
from sot_executor.capture.recording.operands import is_tensor, tensor_ref
from sot_executor.capture.recording.recorder import record
from sot_executor.capture.resume.resumer import Resumer
from sot_executor.capture.trace.data_sizes import LOSSES, MOST_LOSSES
from sot_executor.capture.trace.sequences import items
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value
from sot_executor.capture.vm import markers
from sot_executor.capture.vm.handlers import Invoke
from sot_executor.capture.vm.locations import is_users, user_location
from sot_executor.capture.vm.machine import Machine, Raised, Returned
from sot_executor.graph import FunctionGraph, Poly, Var
from sot_executor.tools.export.arithmetic import mentions_size
from sot_executor.translation.entries import EntryBuilder
from sot_executor.translation.translator import cache
from sot_guards import Argument, Call, Callee, Constant, Equals, Guard, Is, Source, TailCall

_OPTIONS = Options.of(fullgraph=True, backend="replay")


@dataclass(frozen=True)
class ModelInput:
    example: paddle.Tensor
    axes: frozenset[int]  # those whose sizes may vary
    name: str


@dataclass(frozen=True)
class Model:
    inputs: Mapping[int, ModelInput]  # by the position of the argument
    graph: FunctionGraph
    sources: Sequence[Source]  # of the graph's inputs
    examples: Sequence[Any]  # likewise
    results: Sequence[paddle.Tensor]  # of the example


class _Trace(Trace):
    """Notes what the user's own lines assume of sizes. Paddle's functions ask about them only to check arguments."""

    def __init__(self, *args: Any) -> None:
        self.conditions: dict[Location | None, Guard] = {}  # the first of each line
        super().__init__(*args)

    def assume(self, guard: Guard) -> None:
        is_about_size = isinstance(guard, (Is, Equals)) and mentions_size(guard.source)
        if is_about_size and self.frames and is_users(self.frames[-1].program.code) and not _is_nonempty(guard):
            self.conditions.setdefault(user_location(self.frames), guard)
        super().assume(guard)


def _is_nonempty(guard: Any) -> bool:
    """Every op assumes this of the sizes that it is given."""
    match guard.source:
        case Call(operator.lt, (Constant(0), _)):
            return bool(guard.holds(True))
        case Call(operator.lt, (_, Constant(1))) | Call(operator.eq, (_, Constant(0))):
            return bool(guard.holds(False))
    return False


def capture(target: Callable[..., Any], arguments: Sequence[Any], inputs: Mapping[int, ModelInput]) -> Model:
    sources = [Argument(at, inputs[at].name if at in inputs else "") for at in range(len(arguments))]
    with sot_env.override(
        allow_dynamic_shape=True, enable_0_size_fallback=False, specialized_dim_numbers="0"
    ) as settings:
        t = _Trace(settings, _OPTIONS, {LOSSES: MOST_LOSSES})  # a program could not check a bet
    token = markers.HONOURED.set(False)
    try:
        for at, model_input in inputs.items():
            t.profile.mark_axes(sources[at], model_input.axes)
        values = list(map(t.track, sources, arguments))
        shapes = {at: tensor_ref(t, values[at]).var.shape for at in inputs}
        completion = Machine(t, math.inf).run(Invoke(t.fixed(call_for_export), [t.track(Callee(), target), *values]))
        if not isinstance(completion, Returned):
            _raise_for(t, completion)
        results = list(items(t, completion.value))
        outputs = [_output(t, result) for result in results]
        if not outputs:
            raise ExportError("cannot export: the call returns no tensor")
        _check_axes(t, inputs, shapes)
        graph, graph_sources, examples = t.tape.graph(outputs, t.symbols, "exported")
        return Model(inputs, graph, graph_sources, examples, [result.obj for result in results])
    finally:
        markers.HONOURED.reset(token)
        t.close()


def _raise_for(t: Trace, completion: Any) -> NoReturn:
    """Let the frames unwind as they would in a translated call, which ends in the user's error or in ours."""
    if isinstance(completion, Raised):
        raise completion.error.obj
    finish = EntryBuilder(t, Resumer(cache, cache.new_table("export"), _OPTIONS), {}).of(completion).finish
    result = finish() if finish else None
    is_a_stop = isinstance(result, TailCall) or completion.stop.reason is reasons.INTERNAL_ERROR
    raise ExportError(f"cannot export: {completion.stop if is_a_stop else 'an op failed'}")


def _output(t: Trace, result: Value) -> Var:
    if not is_tensor(result.obj):
        raise ExportError(
            f"cannot export: the call returns a {type(result.obj).__name__}, and a model can only return tensors"
        )
    return tensor_ref(t, record(t, "assign", paddle._C_ops.assign, [result])).var  # it may be an input, or a weight


def _check_axes(t: _Trace, inputs: Mapping[int, ModelInput], shapes: Mapping[int, Sequence[Any]]) -> None:
    for at, model_input in inputs.items():
        for axis in sorted(model_input.axes):
            if not isinstance(size := t.symbols.simplify(shapes[at][axis]), Poly):
                raise ExportError(
                    f"cannot export: axis {axis} of argument {at} is to vary, but the code holds only for size {size}. "
                    "It may loop over that axis, use an op that needs its size, or broadcast an example size of 1."
                )
    if conditions := [f"{textwrap.shorten(str(guard), 80)} (at {where})" for where, guard in t.conditions.items()]:
        warnings.warn(
            f"The exported model is right only where {' and '.join(conditions)}.", TranslationWarning, stacklevel=4
        )
