"""The class of a frozen layer: the original's, without gradients and without the methods that change it."""

from __future__ import annotations

import copy
import functools
import inspect
from typing import Any, SupportsIndex

from paddle import nn

from sot_executor.capture.polyfills.frozen import itself, never, without_gradients
from sot_executor.freezing import pickles
from sot_executor.layers import derived_class, entry_points
from sot_executor.weights.loans import refusal


class Frozen(nn.Layer):
    """The first base of that class. The second is the original's."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """The original's class is not told of this subclass: it might register it in its own place."""

    def _set_training(self, mode: bool) -> None:
        """`train()` of a layer that holds this one comes here."""
        if mode:
            raise refusal("training is not allowed")

    training: Any = property(never, _set_training)
    eval = itself

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return load, pickles.dumps(self, _original_of(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """The copy shares the stored weights, which never change."""
        copied = memo[id(self)] = object.__new__(type(self))
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied


def make_frozen(layer: nn.Layer) -> nn.Layer:
    """In place, since the layer's own hooks and bound methods refer to it."""
    original = type(layer)
    functions = {"__call__": inspect.getattr_static(original, "__call__"), **entry_points(original)}
    methods = {name: functools.wraps(each)(without_gradients(each)) for name, each in functions.items()}
    object.__setattr__(layer, "__class__", derived_class(Frozen, original, {**methods, "__slots__": ()}))
    return layer


def load(number: int, *parts: Any) -> nn.Layer:
    """Pickles name this function."""
    return make_frozen(pickles.loads(number, *parts))


def _original_of(layer: Frozen) -> type:
    return type(layer).__bases__[1]
