"""The class of a frozen layer: the original's, without gradients and without the methods that change it."""

from __future__ import annotations

import copy
import functools
import inspect
from typing import Any, NoReturn, SupportsIndex

from paddle import nn

from sot_executor.capture.polyfills.frozen import itself, never, without_gradients
from sot_executor.freezing import pickles
from sot_executor.layers import derived_class, entry_points
from sot_executor.weights.loans import refusal

_CHANGING = "train set_state_dict set_dict load_dict load_state_dict to astype _to_impl _apply"


class Frozen(nn.Layer):
    """The first base of that class. The second is the original's."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """The original's class is not told of this subclass: it might register it in its own place."""

    def _set_training(self, mode: bool) -> None:
        """`train()` of a layer that holds this one comes here."""
        if mode:
            _refuse("training")

    training: Any = property(never, _set_training)
    eval = itself

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return load, pickles.dumps(self, _original_of(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """The copy shares the stored weights, which never change."""
        copied = memo[id(self)] = object.__new__(type(self))
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied

    def __copy__(self) -> Any:
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied


def make_frozen(layer: nn.Layer) -> nn.Layer:
    """In place, since the layer's own hooks and bound methods refer to it."""
    original = type(layer)
    functions = {"__call__": inspect.getattr_static(original, "__call__"), **entry_points(original)}
    methods = {name: functools.wraps(each)(without_gradients(each)) for name, each in functions.items()}
    object.__setattr__(layer, "__class__", derived_class(Frozen, original, {**methods, "__slots__": ()}))
    return layer


def lock(layer: nn.Layer) -> None:
    """Put one layer of the copy in evaluation mode for good. Its class stays, since models test their layers' types."""
    vars(layer).update(_REFUSALS, training=False)


def load(number: int, *parts: Any) -> nn.Layer:
    """Pickles name this function."""
    layer = make_frozen(pickles.loads(number, *parts))
    for each in layer.sublayers(include_self=True):
        lock(each)
    return layer


def _original_of(layer: Frozen) -> type:
    return type(layer).__bases__[1]


def _refuse(what: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise refusal(f"{what} is not allowed")


_REFUSALS = {name: functools.partial(_refuse, f"{name}()") for name in _CHANGING.split()}
