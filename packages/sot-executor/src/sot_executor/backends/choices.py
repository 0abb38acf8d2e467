"""The built-in backends, by name."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from sot_executor.backends import pir
from sot_executor.base.options import Backend, Compiled
from sot_executor.graph import FunctionGraph, Node


class BuiltIn(NamedTuple):
    compile: Backend
    replayed: Callable[[FunctionGraph], dict[Node, str]]  # the nodes that it leaves to replay, each with the reason


@functools.cache
def native_backend() -> ModuleType | None:
    """Loading LLVM takes time and memory, so it waits until a graph needs it. None without `sot-kernels`."""
    try:
        from sot_executor.backends import native
    except ModuleNotFoundError as error:
        if error.name not in ("sot_kernels", "llvmlite"):
            raise
        return None
    return native


def _compile_native(graph: FunctionGraph, example_inputs: Sequence[Any]) -> Compiled:
    native = native_backend()
    return native.compile_native(graph, example_inputs) if native else graph.replay


def _not_native(graph: FunctionGraph) -> dict[Node, str]:
    native = native_backend()
    return native.replayed_nodes(graph) if native else dict.fromkeys(graph.nodes, "sot-kernels is not installed")


BUILT_IN = {
    "replay": BuiltIn(lambda graph, _: graph.replay, lambda graph: dict.fromkeys(graph.nodes, "the backend is replay")),
    "native": BuiltIn(_compile_native, _not_native),
    "pir": BuiltIn(pir.compile_pir, pir.replayed_nodes),
}

_wrappers: list[Callable[[FunctionGraph, Compiled], Compiled]] = []


@contextlib.contextmanager
def wrapping(wrapper: Callable[[FunctionGraph, Compiled], Compiled]) -> Iterator[None]:
    """Meanwhile, in every thread, pass what a backend compiles through `wrapper`."""
    _wrappers.append(wrapper)
    try:
        yield
    finally:
        _wrappers.remove(wrapper)


def resolve(choice: str | Backend) -> Backend:
    backend = BUILT_IN[choice].compile if isinstance(choice, str) else choice

    def compile_and_wrap(graph: FunctionGraph, example_inputs: Sequence[Any]) -> Compiled:
        compiled = backend(graph, example_inputs)
        for wrapper in _wrappers if callable(compiled) else ():
            compiled = wrapper(graph, compiled)
        return compiled

    return compile_and_wrap
