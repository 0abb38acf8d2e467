"""Parts of Paddle and NumPy that are written in C, or that would fix symbolic sizes."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any

from numpy import isfinite
from paddle import Tensor
from paddle._C_ops import arange, full
from paddle.base.core import CPUPlace, DataType, VarDesc, _has_grad, _set_has_grad
from paddle.base.framework import _current_expected_place, convert_np_dtype_to_dtype_

from sot_executor.ops.autograd import SETTINGS, attach_backward, new_context

_EXACT_INT = 1 << 53
_CPU, _DTYPES = CPUPlace(), (VarDesc.VarType, DataType)


def element_count(cls: type, shape: list[int]) -> Any:
    count: Any = int.__new__(cls, prod(shape))
    count.as_shape = shape
    return count


def converted(tensor: Any, dtype: Any) -> Any:
    """`Tensor.to`, for a tensor that stays on its device."""
    result = tensor if dtype == tensor.dtype else tensor.cast(dtype=dtype)
    result.stop_gradient = tensor.stop_gradient
    return result


def range_of_ints(start: int = 0, end: int | None = None, step: int = 1, dtype: Any = None) -> Any:
    """`paddle.arange`, in dynamic mode."""
    if end is None:
        start, end = 0, start
    if not isinstance(dtype, _DTYPES):
        dtype = convert_np_dtype_to_dtype_("int64" if dtype is None else dtype)
    bounds = _bound(start, dtype), _bound(end, dtype), full([1], step, dtype, _CPU)
    return arange(*bounds, dtype, _current_expected_place())  # type: ignore[no-untyped-call]


def _bound(number: int, dtype: Any) -> Any:
    if not -_EXACT_INT < number < _EXACT_INT:
        isfinite(number)  # it raises for an int that NumPy cannot hold
    return full([1], number, dtype, _CPU)


def in_a_frame(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A graph can break at a call only if there is a frame to go on in."""
    return function(*args, **kwargs)


def count_elements(counts: Any, elements: Any) -> None:
    for element in elements:
        counts[element] = counts.get(element, 0) + 1


def rows(array: Any) -> Iterator[Any]:
    """Not a generator, which could not be followed across a graph break."""
    return map(array.__getitem__, range(len(array)))


def index_expression(maker: Any, index: Any) -> Any:
    return (index,) if maker.maketuple and not isinstance(index, tuple) else index


def apply_py_layer(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    context, enabled = new_context(), _has_grad()
    inputs = _only_tensors([*args, *kwargs.values()])
    _set_has_grad(False)
    try:
        outputs = layer.forward(context, *args, **kwargs)
    finally:
        _set_has_grad(enabled)
    state = vars(context)
    state["_forward_layer"] = layer
    settings = [(name, state.pop(name)) for name in SETTINGS if name in state]
    return _with_objects(attach_backward(_only_tensors(outputs), inputs, context, settings), outputs)


def _only_tensors(tree: Any) -> Any:
    """None in the place of anything else, since a graph cannot hold it and Paddle passes it by."""
    if type(tree) is list:
        return [_only_tensors(item) for item in tree]
    if isinstance(tree, (list, tuple)):
        return tuple([_only_tensors(item) for item in tree])
    return tree if isinstance(tree, Tensor) else None


def _with_objects(tree: Any, original: Any) -> Any:
    """Undo `_only_tensors`."""
    if not isinstance(tree, (list, tuple)):
        return original if tree is None else tree
    members = [_with_objects(item, before) for item, before in zip(tree, original, strict=True)]
    if isinstance(original, type(tree)) and all(item is before for item, before in zip(members, original, strict=True)):
        return original
    return members if isinstance(tree, list) else tuple(members)
