"""A deep copy of a layer that has no way back to the original."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Container, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from paddle import nn
from paddle.jit.dy2static.program_translator import StaticFunction
from paddle.nn.layer.rnn import RNNBase

from sot_executor.base.errors import FrozenError


def duplicate(layer: nn.Layer, replacements: dict[int, Any]) -> nn.Layer:
    """`replacements` has what to use in the place of some objects, by their ids."""
    layers = layer.sublayers(include_self=True)
    parts = {id(part) for each in layers for part in (each, *_tensors_of(each))}
    closures = {id(f): f for each in layers for f in _functions_in(vars(each)) if _captures(f, parts)}
    twins = {key: _with_empty_cells(function) for key, function in closures.items()}
    memo = {id(old): new for each in layers for old, new in _not_copied(each)} | twins | replacements
    problem = f"a {type(layer).__name__} cannot be frozen, since"
    try:
        copied = copy.deepcopy(layer, memo)
    except (TypeError, ValueError, RuntimeError) as error:
        raise FrozenError(f"{problem} it cannot be copied: {error}") from error
    if not parts.isdisjoint(map(id, copied.sublayers(include_self=True))):
        raise FrozenError(f"{problem} a deep copy of it shares its layers")
    for key, function in closures.items():
        _fill(twins[key], function, lambda held: memo.get(id(held), held))
    for each in layers:
        for name, held in vars(each).items():
            if isinstance(held, StaticFunction) and held.class_instance is each:
                vars(memo[id(each)])[name] = MethodType(held._dygraph_function, memo[id(each)])
    return copied


def _not_copied(layer: Any) -> Iterator[tuple[object, object]]:
    """Some of a layer's attributes, each with what the copy has instead."""
    attributes = vars(layer)
    if isinstance(layer, RNNBase) and "_flat_weight" in attributes:
        yield layer._flat_weight, []  # only cuDNN reads this second copy of the weights
    if (
        "_program_holder_dict" in attributes
    ):  # from `paddle.jit.load`: its programs hold no weights, but their runners do
        yield layer._program_holder_dict, dict(layer._program_holder_dict)
        yield attributes.get("_partial_program_layers", {}), {}
    for held in attributes.values():
        if isinstance(held, StaticFunction) and held.class_instance is layer:
            yield held, None  # the copy is translated as a whole, so it gets the plain method


def _tensors_of(layer: nn.Layer) -> list[Any]:
    holders = (vars(layer)[kind] for kind in ("_parameters", "_buffers"))
    return [x for holder in holders if isinstance(holder, dict) for x in holder.values() if x is not None]


def _functions_in(held: Any, depth: int = 3) -> Iterator[FunctionType]:
    """Hooks, and attributes such as `lambda x: self.norm(x)`. `deepcopy` would leave them bound to the original."""
    if isinstance(held, FunctionType):
        yield held
    elif isinstance(held, (MethodType, functools.partial)):
        yield from _functions_in(held.__func__ if isinstance(held, MethodType) else held.func)
    elif depth and isinstance(held, (dict, list, tuple)):
        for item in held.values() if isinstance(held, dict) else held:
            yield from _functions_in(item, depth - 1)


def _captures(function: FunctionType, parts: Container[int]) -> bool:
    captured = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            captured.append(cell.cell_contents)
    return any(id(held.__self__ if isinstance(held, MethodType) else held) in parts for held in captured)


def _with_empty_cells(function: FunctionType) -> FunctionType:
    cells = tuple(CellType() for _ in function.__closure__ or ())
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    vars(twin).update({name: held for name, held in vars(function).items() if name != "__wrapped__"})
    return twin


def _fill(twin: FunctionType, function: FunctionType, counterpart: Any) -> None:
    def moved(held: Any) -> Any:
        is_bound = isinstance(held, MethodType)
        return MethodType(held.__func__, counterpart(held.__self__)) if is_bound else counterpart(held)

    twin.__defaults__ = function.__defaults__ and tuple(map(moved, function.__defaults__))
    twin.__kwdefaults__ = {name: moved(held) for name, held in (function.__kwdefaults__ or {}).items()} or None
    for new, old in zip(twin.__closure__ or (), function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            new.cell_contents = moved(old.cell_contents)
