"""Writing a model that Paddle runs without sot."""

from __future__ import annotations

import math
import operator
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import paddle
from paddle.static import InputSpec
from paddle.utils.layers_utils import flatten

import sot_env
from sot_executor.api import untranslated
from sot_executor.backends.pir.static_program import NotStaticError, build, check_writes
from sot_executor.base import reasons
from sot_executor.base.errors import ExportError, TranslationWarning
from sot_executor.base.options import Options
from sot_executor.capture.polyfills.translated import call_for_export
from sot_executor.capture.recording.operands import is_tensor, tensor_ref
from sot_executor.capture.resume.resumer import Resumer
from sot_executor.capture.trace.sequences import items
from sot_executor.capture.trace.symbols import VARIES
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value
from sot_executor.capture.vm.handlers import Invoke
from sot_executor.capture.vm.machine import Machine, Returned
from sot_executor.graph import FunctionGraph, Input, Symbol, Var
from sot_executor.graph.comparison import difference
from sot_executor.graph.sizes import Poly
from sot_executor.translation.entries import EntryBuilder
from sot_executor.translation.translator import cache
from sot_guards import Argument, Call, Callee, Constant, Dimension, Equals, Guard, Is, Source, TailCall

_OPTIONS = Options.of(fullgraph=True, backend="replay")
_MADE_UP_SIZES = (3, 32)  # for the first axis of an InputSpec, and for the others
_ON_VALUES: dict[Any, Callable[..., Any]] = {
    function: function for function in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
}


def export(
    target: Callable[..., Any],
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    dynamic_axes: Mapping[int, Sequence[int]] | None = None,
) -> None:
    """Write `target` as one graph, for `paddle.jit.load` and Paddle Inference.

    The target is called once, with gradients off. A layer is exported in evaluation mode.

    Args:
        example_inputs: The call's arguments. Each tensor or `InputSpec` among them becomes an input of the model,
            and anything else is fixed. An `InputSpec` stands for zeros, and its sizes of `None` may vary.
        path: The start of the files' names, as for `paddle.jit.save`. Earlier files stay until the new are checked.
        dynamic_axes: For the position of an argument, the axes whose sizes may vary.

    Raises:
        GraphBreakError: The call is not one graph.
        ExportError: The graph cannot be written as a program that computes the same.
    """
    if not callable(target):
        raise TypeError(f"export needs a function or a Layer, not {type(target).__name__}")
    if str(path).endswith(("/", os.sep)) or not Path(path).name or Path(path).is_dir():
        raise ValueError(
            f"the path must end in a name for the files, as in 'models/net', but {str(path)!r} is a folder"
        )
    arguments = list(example_inputs) if isinstance(example_inputs, (list, tuple)) else [example_inputs]
    inputs = _model_inputs(arguments, dynamic_axes or {})
    arguments = [inputs[at].example if at in inputs else argument for at, argument in enumerate(arguments)]
    target = untranslated(target)
    layer = getattr(target, "__self__", target)
    training = (
        [sub for sub in layer.sublayers(include_self=True) if sub.training]
        if isinstance(layer, paddle.nn.Layer)
        else []
    )
    try:
        for sublayer in training:
            sublayer.training = False
        with paddle.no_grad():
            _save(_capture(target, arguments, inputs), Path(path))
    except NotStaticError as error:
        raise ExportError(f"cannot export: {error}") from error.__cause__
    finally:
        for sublayer in training:
            sublayer.training = True


@dataclass(frozen=True)
class _ModelInput:
    example: paddle.Tensor
    axes: frozenset[int]
    name: str

    def spec(self) -> InputSpec:
        shape = [None if axis in self.axes else size for axis, size in enumerate(self.example.shape)]
        return InputSpec(shape, self.example.dtype, self.name, stop_gradient=True)


def _model_inputs(arguments: Sequence[Any], dynamic_axes: Mapping[int, Sequence[int]]) -> dict[int, _ModelInput]:
    inputs = {}
    for at, argument in enumerate(arguments):
        if isinstance(argument, InputSpec):
            axes = [axis for axis, size in enumerate(argument.shape) if size == -1]
            shape = [_MADE_UP_SIZES[axis > 0] if axis in axes else size for axis, size in enumerate(argument.shape)]
            inputs[at] = _ModelInput(paddle.zeros(shape, argument.dtype), frozenset(axes), argument.name or f"x{at}")
        elif isinstance(argument, paddle.Tensor):
            if wrong := [axis for axis in dynamic_axes.get(at, ()) if not -argument.ndim <= axis < argument.ndim]:
                raise ValueError(
                    f"dynamic_axes names axis {wrong[0]} of argument {at}, whose shape is {list(argument.shape)}"
                )
            axes = [axis % argument.ndim for axis in dynamic_axes.get(at, ())]
            inputs[at] = _ModelInput(argument.detach().clone(), frozenset(axes), f"x{at}")
        elif any(isinstance(leaf, (paddle.Tensor, InputSpec, np.ndarray)) for leaf in flatten(argument)):
            raise TypeError(
                f"argument {at} is a {type(argument).__name__}, whose data would be fixed in the model: "
                "pass each input as a tensor of its own, through a small function if need be"
            )
    if stray := [at for at in dynamic_axes if at not in inputs]:
        raise ValueError(f"dynamic_axes names argument {stray[0]!r}, which is not a tensor")
    return inputs


class _Model(paddle.nn.Layer):
    """What `paddle.jit.save` is given: the graph, with all that is not an argument as its state."""

    def __init__(
        self, graph: FunctionGraph, sources: Sequence[Source], examples: Sequence[Any], inputs: dict[int, _ModelInput]
    ) -> None:
        super().__init__()
        self.graph, self.sources, self.inputs = graph, list(sources), inputs
        self.expected: list[paddle.Tensor] = []
        self.refusal: NotStaticError | None = None
        for name, source, example in zip(graph.inputs, sources, examples, strict=True):
            if not isinstance(source, Argument) and isinstance(example, (paddle.Tensor, np.ndarray)):
                data = example.detach() if isinstance(example, paddle.Tensor) else paddle.to_tensor(example)
                self.register_buffer(name.name, data.clone(), persistable=True)

    @paddle.jit.not_to_static
    def forward(self, tensors: list[Any]) -> Any:
        arguments = dict(zip(self.inputs, tensors, strict=True))
        values = [
            self._input(name, source, arguments) for name, source in zip(self.graph.inputs, self.sources, strict=True)
        ]
        try:
            outputs = [paddle.assign(value) for value in build(self.graph, values, self.graph.outputs)]
        except NotStaticError as refusal:
            self.refusal = refusal  # Paddle wraps what passes through it
            raise
        return outputs[0] if len(outputs) == 1 else outputs

    def _input(self, name: Input, source: Source, arguments: Mapping[int, Any]) -> Any:
        if isinstance(name, Symbol):
            return _evaluate(source, arguments)
        return arguments[source.index] if isinstance(source, Argument) else getattr(self, name.name, None)


def _evaluate(source: Source, arguments: Mapping[int, Any]) -> Any:
    if isinstance(source, Dimension) and isinstance(source.base, Argument):
        return paddle.shape(arguments[source.base.index]).astype("int64")[source.axis]
    if isinstance(source, Call):
        return _ON_VALUES[source.function](*(_evaluate(arg, arguments) for arg in source.args))
    assert isinstance(source, Constant)
    return source.value


def _is_computable(source: Source) -> bool:
    if isinstance(source, Call):
        return source.function in _ON_VALUES and all(map(_is_computable, source.args))
    return isinstance(source, Dimension) or (isinstance(source, Constant) and type(source.value) is int)


def _capture(target: Callable[..., Any], arguments: Sequence[Any], inputs: dict[int, _ModelInput]) -> _Model:
    sources = [Argument(at, inputs[at].name if at in inputs else "") for at in range(len(arguments))]
    history: dict[Any, Any] = {
        (sources[at], x.example.ndim, axis): VARIES for at, x in inputs.items() for axis in x.axes
    }
    with sot_env.override(
        allow_dynamic_shape=True, enable_0_size_fallback=False, specialized_dim_numbers="0"
    ) as settings:
        t = Trace(settings, _OPTIONS, history)
    try:
        values = list(map(t.track, sources, arguments))
        shapes = {at: tensor_ref(t, values[at]).var.shape for at in inputs}
        ending = Machine(t, math.inf).run(Invoke(t.fixed(call_for_export), [t.track(Callee(), target), *values]))
        if not isinstance(ending, Returned):
            _raise_for(t, ending)
        results = list(items(t, ending.value))
        outputs = [_output(t, result) for result in results]
        if not outputs:
            raise ExportError("cannot export: the call returns no tensor")
        _check_axes(t, inputs, shapes)
        graph, graph_sources, examples = t.tape.graph(outputs, t.symbols, "exported")
        for name, source in zip(graph.inputs, graph_sources, strict=True):
            if isinstance(name, Symbol) and not _is_computable(source):
                raise ExportError(f"cannot export: a program cannot compute {source} from the sizes that vary")
        check_writes(graph)
        model = _Model(graph, graph_sources, examples, inputs)
        model.expected += [] if any(node.random for node in graph.nodes) else [result.obj for result in results]
        return model
    finally:
        t.close()


def _raise_for(t: Trace, ending: Any) -> NoReturn:
    """Let the frames unwind as they would in a translated call, which ends in the user's error or in ours."""
    finish = EntryBuilder(t, Resumer(cache, cache.new_table("export"), _OPTIONS), {}).of(ending).finish
    result = finish() if finish else None
    why = (
        ending.stop if isinstance(result, TailCall) or ending.stop.reason is reasons.INTERNAL_ERROR else "an op failed"
    )
    raise ExportError(f"cannot export: {why}")


def _output(t: Trace, result: Value) -> Var:
    if not is_tensor(result.obj):
        raise ExportError(
            f"cannot export: the call returns a {type(result.obj).__name__}, and a model can only return tensors"
        )
    return tensor_ref(t, result).var


def _check_axes(t: Trace, inputs: Mapping[int, _ModelInput], shapes: Mapping[int, Sequence[Any]]) -> None:
    for at, model_input in inputs.items():
        for axis in sorted(model_input.axes):
            if not isinstance(size := t.symbols.simplify(shapes[at][axis]), Poly):
                raise ExportError(
                    f"cannot export: axis {axis} of argument {at} is to vary, but the code holds only for size {size}. "
                    "It may loop over that axis, use an op that needs its size, or broadcast an example size of 1."
                )
    if conditions := [str(guard) for guard in t.guards() if _limits_sizes(guard)]:
        warnings.warn(
            f"The exported model is right only where {' and '.join(conditions)}.", TranslationWarning, stacklevel=4
        )


def _limits_sizes(guard: Guard) -> bool:
    """Whether a guard rules out a range of sizes. Paddle's wrappers often rule out one, only to skip a needless op."""
    if not isinstance(guard, (Is, Equals)) or not isinstance(test := guard.source, Call) or not _mentions_size(test):
        return False
    if isinstance(guard, Is) and guard.holds(False):
        is_about_emptiness = (
            test.function is operator.lt and isinstance(test.args[0], Dimension) and test.args[1] == Constant(1)
        )
        return not (test.function is operator.eq or is_about_emptiness)
    return True


def _mentions_size(source: Source) -> bool:
    return isinstance(source, Dimension) or (isinstance(source, Call) and any(map(_mentions_size, source.args)))


def _save(model: _Model, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".sot-export-", dir=path.parent) as scratch:
        draft = str(Path(scratch, path.name))
        model.eval()
        with warnings.catch_warnings(action="ignore"):
            try:
                paddle.jit.save(model, draft, input_spec=[[x.spec() for x in model.inputs.values()]])
                found = flatten(paddle.jit.load(draft)(*(x.example for x in model.inputs.values())))
            except Exception as error:
                raise model.refusal or ExportError(f"cannot export: Paddle refused the program: {error}") from None
        for position, problem in enumerate(map(difference, model.expected, found)):
            if problem:
                raise ExportError(f"cannot export: result {position} of the program {problem}")
        written = {file.name: file for file in Path(scratch).iterdir()}
        for name, file in written.items():
            file.replace(path.parent / name)
        if (weights := f"{path.name}.pdiparams") not in written:
            (path.parent / weights).unlink(missing_ok=True)  # an earlier model's, which would be loaded with this one
