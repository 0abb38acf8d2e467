"""A translated `Layer`: a second object with the very same attributes, and another `__call__`."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, SupportsIndex

from sot_executor.base.options import Options
from sot_executor.capture.polyfills.translated import call_layer
from sot_executor.translation.translator import cache


class Translated:
    """The first base of every translated layer's class. The second is the original's class."""

    __slots__ = ()
    _sot_dispatcher: Any  # in a slot, so that it is not among the shared attributes
    _sot_translate: Callable[[Any], Any]  # makes another from a copy of the original

    __call__ = call_layer

    def __init_subclass__(cls) -> None:
        """The original's class is not told of this subclass: it might register it in its own place."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return self._sot_translate, (self._sot_dispatcher.target,)

    __deepcopy__ = __copy__ = None  # so that copies go through `__reduce_ex__`, whatever the original defines


def translate_layer(layer: Any, options: Options, translate: Callable[[Any], Any]) -> Any:
    original = type(layer)
    namespace = {
        "__slots__": ("_sot_dispatcher",),
        "_sot_translate": staticmethod(translate),
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
    }
    metaclass: Any = type(original)
    create: Any = abc.ABCMeta.__new__ if issubclass(metaclass, abc.ABCMeta) else type.__new__
    wrapper = object.__new__(create(metaclass, original.__name__, (Translated, original), namespace))
    object.__setattr__(wrapper, "__dict__", vars(layer))
    object.__setattr__(
        wrapper, "_sot_dispatcher", cache.dispatcher(layer, cache.new_table(original.__qualname__), options)
    )
    return wrapper
