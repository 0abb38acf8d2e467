"""Writing a model that Paddle runs without sot."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.static import InputSpec
from paddle.utils.layers_utils import flatten

from sot_executor.api import untranslated
from sot_executor.backends.pir.static_program import NotStaticError
from sot_executor.base.errors import ExportError
from sot_executor.ops.frozen import weights_of
from sot_executor.tools.export.capture import ModelInput, capture
from sot_executor.tools.export.saving import save

_MADE_UP_SIZES = (3, 32)  # for the first axis of an InputSpec, and for the others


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
            model = capture(target, arguments, inputs)
            if frozen := next(weights_of(model.graph), None):
                raise ExportError(f"cannot export: {frozen.name} is a frozen weight. Export the original layer.")
            save(model, Path(path))
    except NotStaticError as error:
        raise ExportError(f"cannot export: {error}") from error.__cause__
    finally:
        for sublayer in training:
            sublayer.training = True


def _model_inputs(arguments: Sequence[Any], dynamic_axes: Mapping[int, Sequence[int]]) -> dict[int, ModelInput]:
    inputs = {}
    for at, argument in enumerate(arguments):
        if isinstance(argument, InputSpec):
            axes = [axis for axis, size in enumerate(argument.shape) if size == -1]
            shape = [_MADE_UP_SIZES[axis > 0] if axis in axes else size for axis, size in enumerate(argument.shape)]
            inputs[at] = ModelInput(paddle.zeros(shape, argument.dtype), frozenset(axes), argument.name or f"x{at}")
        elif isinstance(argument, paddle.Tensor):
            if wrong := [axis for axis in dynamic_axes.get(at, ()) if not -argument.ndim <= axis < argument.ndim]:
                raise ValueError(
                    f"dynamic_axes names axis {wrong[0]} of argument {at}, whose shape is {list(argument.shape)}"
                )
            axes = [axis % argument.ndim for axis in dynamic_axes.get(at, ())]
            inputs[at] = ModelInput(argument.detach().clone(), frozenset(axes), f"x{at}")
        elif any(isinstance(leaf, (paddle.Tensor, InputSpec, np.ndarray)) for leaf in flatten(argument)):
            raise TypeError(
                f"argument {at} is a {type(argument).__name__}, whose data would be fixed in the model: "
                "pass each input as a tensor of its own, through a small function if need be"
            )
    if stray := [at for at in dynamic_axes if at not in inputs]:
        raise ValueError(f"dynamic_axes names argument {stray[0]!r}, which is not a tensor")
    return inputs
