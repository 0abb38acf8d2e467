"""What decompiled programs call, where a static op has no eager twin."""

from __future__ import annotations

from typing import Any

from paddle import CPUPlace, int64, uint8
from paddle._C_ops import concat, full, stack
from paddle.base.core import _has_grad, _set_has_grad

_CPU = CPUPlace()


def run_program(function: Any, original: Any, layer: Any, inputs: Any, *rest: Any) -> Any:
    """In evaluation mode Paddle records no gradients. An error must be its own, so the original then runs."""
    enabled = _has_grad()
    _set_has_grad(False)
    try:
        return function(layer, *inputs)
    except Exception as error:
        failure = repr(error)
    finally:
        _set_has_grad(enabled)
    return original(failure, layer, inputs, *rest)


def as_list(sizes: Any) -> list[int]:
    numbers = sizes.tolist()
    return numbers if type(numbers) is list else [numbers]


def from_sizes(sizes: Any, dtype: Any, place: Any) -> Any:
    if type(sizes) is int:
        return full([], sizes, dtype, place)
    return stack([full([], size, dtype, place) for size in sizes], 0)


def dropout_state() -> Any:
    return full([1], 0, uint8, _CPU)


def check(condition: Any) -> None:
    if not condition:
        raise ValueError


def select(position: Any, *choices: Any) -> Any:
    return choices[position.item()]


def item(array: list[Any], position: Any) -> Any:
    return array[position.item()]


def with_item(array: list[Any], tensor: Any, position: Any) -> list[Any]:
    at = position.item()
    if not 0 <= at <= len(array):
        raise IndexError
    return [*array[:at], tensor, *array[at + 1 :]]


def length(array: list[Any]) -> Any:
    return full([1], len(array), int64, _CPU)


def joined(array: list[Any], axis: int, use_stack: bool) -> tuple[Any, Any]:
    lengths = [tensor.shape[axis] if tensor.shape else 1 for tensor in array]
    return (stack if use_stack else concat)(array, axis), from_sizes(lengths, int64, _CPU).cast("int32")
