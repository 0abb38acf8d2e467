"""`to_static`, with the arguments and the habits of Paddle's."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import paddle
from paddle.jit.dy2static.program_translator import ASTStaticFunction, StaticFunction
from paddle.static import InputSpec
from paddle.utils.layers_utils import flatten, pack_sequence_as

from sot_executor.api import symbolic_translate
from sot_executor.base.options import Options
from sot_executor.capture.polyfills.translated import call_static_function
from sot_executor.translation.translator import cache, table_for

_PADDLES_BACKENDS = (None, "CINN", "PHI", "PCC")


class TranslatedFunction(ASTStaticFunction):  # type: ignore[type-arg]
    """Calls go to sot. The rest is Paddle's own class, which is what `paddle.jit.save` looks for."""

    __call__ = call_static_function

    def __init__(self, function: Any, input_spec: Any = None, **kwargs: Any) -> None:
        super().__init__(function, input_spec, **kwargs)  # type: ignore[no-untyped-call]
        plain = self._dygraph_function
        table = cache.new_table(plain.__qualname__) if inspect.ismethod(function) else table_for(plain)
        self._sot_dispatcher = cache.dispatcher(plain, table, kwargs["sot_options"])
        self._sot_first_call: list[Any] | None = None
        self.__signature__ = inspect.signature(plain)
        functools.update_wrapper(self, plain, updated=())
        self._sot_unlist()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        bound = super().__get__(instance, owner)  # type: ignore[no-untyped-call]
        bound._sot_unlist()
        return bound

    def _sot_unlist(self) -> None:
        """Paddle lists the plain function on the layer, where a decorated one would make the layer unpicklable."""
        listed = getattr(self.class_instance, "__dict__", {}).get("_original_funcs", {})
        listed.pop(self._dygraph_function.__name__, None)

    def rollback(self) -> Any:
        """Put the plain function back."""
        if self.class_instance is not None:
            setattr(self.class_instance, self._patched_name or self._dygraph_function.__name__, self.dygraph_function)
        return self.dygraph_function

    def _sot_remember(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """`paddle.jit.save` may be called with no `input_spec`, to mean the shapes that have been seen."""
        leaves = flatten(args)
        plain = not kwargs and all(isinstance(leaf, (paddle.Tensor, int, float, str, type(None))) for leaf in leaves)
        specs = [InputSpec(leaf.shape, leaf.dtype) if isinstance(leaf, paddle.Tensor) else leaf for leaf in leaves]
        self._sot_first_call = list(pack_sequence_as(args, specs)) if plain else []  # type: ignore[no-untyped-call]

    def concrete_program_specify_input_spec(self, input_spec: Any = None, *args: Any, **kwargs: Any) -> Any:
        if input_spec is None and self._input_spec is None:
            input_spec = self._sot_first_call or None
        return super().concrete_program_specify_input_spec(input_spec, *args, **kwargs)

    def __reduce__(self) -> Any:
        if self._class_instance is None:
            return self.__qualname__
        options = self._kwargs["sot_options"]
        name = self._dygraph_function.__name__
        return _bind, (self.class_instance, name, self._input_spec, options.backend, options.fullgraph)


def _bind(layer: Any, name: str, input_spec: Any, backend: Any, full_graph: bool = False) -> Any:
    """Pickles name this function. The layer has no attributes yet."""
    static = to_static(getattr(type(layer), name), input_spec, backend=backend, full_graph=full_graph)
    return static.__get__(layer, type(layer))


def to_static(
    function: Any = None,
    input_spec: Any = None,
    build_strategy: Any = None,
    backend: Any = None,
    *,
    full_graph: bool | None = None,
    property: bool = False,
) -> Any:
    """Translate a function, or in place, the `forward` of a layer.

    `input_spec`, `build_strategy` and `property` matter only to `paddle.jit.save`. `full_graph=True` makes a graph
    break raise `GraphBreakError`. `backend` may name one of Paddle's, which stands for the default, or one of sot's.
    """
    options = Options.of(bool(full_graph), None if backend in _PADDLES_BACKENDS else backend)

    def translate(target: Any) -> Any:
        if isinstance(target, paddle.nn.Layer):
            target.forward = translate(target.forward)  # type: ignore[method-assign]
            return target
        if isinstance(target, StaticFunction):
            target = target.dygraph_function
        if inspect.isfunction(target) or (inspect.ismethod(target) and isinstance(target.__self__, paddle.nn.Layer)):
            paddles: Any = paddle.jit.to_static(
                target, input_spec, build_strategy, None, full_graph=True, property=property
            )
            return TranslatedFunction(target, input_spec, sot_options=options, **paddles._kwargs)
        return symbolic_translate(target, fullgraph=options.fullgraph, backend=options.backend)

    return translate if function is None else translate(function)
