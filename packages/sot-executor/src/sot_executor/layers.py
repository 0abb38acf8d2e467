"""A translated `Layer`: a second object with the very same attributes, and another `__call__`."""

from __future__ import annotations

import abc
import functools
from typing import Any, SupportsIndex

from sot_executor.base.options import Options
from sot_executor.capture.polyfills.translated import call_layer
from sot_executor.translation.translator import cache


class Translated:
    """The first base of every translated layer's class. The second is the original's class."""

    __slots__ = ()
    _sot_dispatcher: Any  # in a slot, so that it is not among the shared attributes

    __call__ = call_layer

    def __init_subclass__(cls) -> None:
        """The original's class is not told of this subclass: it might register it in its own place."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        from sot_executor.api import symbolic_translate

        return functools.partial(symbolic_translate, **vars(self._sot_dispatcher.options)), (
            self._sot_dispatcher.target,
        )

    __deepcopy__ = __copy__ = None  # so that copies go through `__reduce_ex__`, whatever the original defines


def translate_layer(layer: Any, options: Options) -> Any:
    original = type(layer)
    namespace = {
        "__slots__": ("_sot_dispatcher",),
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
    }
    metaclass: Any = type(original)
    create: Any = abc.ABCMeta.__new__ if issubclass(metaclass, abc.ABCMeta) else type.__new__
    twin = object.__new__(create(metaclass, original.__name__, (Translated, original), namespace))
    object.__setattr__(twin, "__dict__", vars(layer))
    object.__setattr__(
        twin, "_sot_dispatcher", cache.dispatcher(layer, cache.new_table(original.__qualname__), options)
    )
    return twin
