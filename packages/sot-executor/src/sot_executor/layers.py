"""A translated `Layer`: a second object with the very same attributes, whose calls and methods are translated."""

from __future__ import annotations

import abc
import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, SupportsIndex

from paddle import nn

from sot_executor.base.options import Options
from sot_executor.capture.polyfills.translated import call_layer, call_method, inherited_method
from sot_executor.capture.vm.registry import substitutes
from sot_executor.translation.automatic import is_given_tensors
from sot_executor.translation.translator import NOT_A_PLAIN_CALL, cache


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


class TranslatedMethod:
    """Stands for a method of the original's class. A call with no tensor, such as `save(path)`, runs as ever."""

    __call__ = call_method
    __wrapped__: FunctionType
    _sot_base = Translated

    def __init__(self, name: str, function: FunctionType, options: Options) -> None:
        functools.update_wrapper(self, function)
        self._sot_name = name
        self._sot_dispatcher = cache.dispatcher(function, cache.new_table(function.__qualname__), options)

    def __get__(self, layer: Any, owner: type | None = None) -> Any:
        inherited = inherited_method(self, layer, owner)  # the class may have been patched since
        is_unchanged = type(inherited) is MethodType and inherited.__func__ is self.__wrapped__
        return MethodType(self, layer) if is_unchanged else inherited

    def __getattr__(self, name: str) -> Any:
        """Libraries read `__code__` and `__defaults__` to learn what `forward` takes."""
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def _sot_callee(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
        return self._sot_dispatcher if is_given_tensors(args, kwargs) else self.__wrapped__


# A translation that is under way has no use for either.
substitutes.add([TranslatedMethod.__get__], inherited_method)
substitutes.add([call_method], call_layer)


def entry_points(original: type) -> dict[str, FunctionType]:
    """`forward`, and the public methods that a class adds to `Layer`."""
    added = (name for name in dir(original) if name[0] != "_" and not hasattr(nn.Layer, name))
    found = {name: inspect.getattr_static(original, name, None) for name in ("forward", *added)}
    return {
        name: function
        for name, function in found.items()
        if type(function) is FunctionType and not function.__code__.co_flags & NOT_A_PLAIN_CALL
    }


def derived_class(first: type, original: type, namespace: dict[str, Any]) -> Any:
    """A subclass of both that goes by the original's name. The original's metaclass is not told of it."""
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__, "__doc__": original.__doc__}
    metaclass: Any = type(original)
    create: Any = abc.ABCMeta.__new__ if issubclass(metaclass, abc.ABCMeta) else type.__new__
    return create(metaclass, original.__name__, (first, original), namespace | names)


def translate_layer(layer: Any, options: Options, translate: Callable[[Any], Any]) -> Any:
    original = type(layer)
    methods = {
        name: TranslatedMethod(name, function, options)
        for name, function in entry_points(original).items()
        if name == "forward" or not options.fullgraph  # that is asked of `forward` alone
    }
    namespace = {**methods, "__slots__": ("_sot_dispatcher",), "_sot_translate": staticmethod(translate)}
    wrapper = object.__new__(derived_class(Translated, original, namespace))
    object.__setattr__(wrapper, "__dict__", vars(layer))
    object.__setattr__(
        wrapper, "_sot_dispatcher", cache.dispatcher(layer, cache.new_table(original.__qualname__), options)
    )
    return wrapper
