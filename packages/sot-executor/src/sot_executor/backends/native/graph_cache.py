"""Whole graphs in the disk cache. A hit skips lowering too, and never imports the compiler.

An entry is the graph's script. Its constants are pickled, with each part of the graph as a position in it, and each
region as the key of its object code. If a graph or its script holds anything else, only its programs are cached.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import hashlib
import io
import marshal
import operator
import pickle
from collections.abc import Callable, Hashable
from types import BuiltinFunctionType, EllipsisType, FunctionType, NoneType
from typing import Any

import paddle
from paddle.base import core

import sot_env
from sot_executor.backends.native import loading
from sot_executor.backends.native.threads import paddle_team
from sot_executor.base import store
from sot_executor.base.locations import Location
from sot_executor.base.script import Script
from sot_executor.graph import FunctionGraph, Node, Opaque, Poly, Symbol, Var
from sot_executor.paddle_abi import engine, flags, generator, tensors
from sot_kernels.runtime.binary import Binary
from sot_kernels.runtime.jit import key_of
from sot_kernels.target import Target

_PLAIN = frozenset({NoneType, EllipsisType, bool, int, float, complex, str, bytes})
_KNOWN_BY_REPR = (core.DataType, core.VarDesc.VarType, core.Place, core.CPUPlace, Location)
_PICKLED = (
    Script,
    FunctionGraph,
    Node,
    Var,
    Poly,
    tensors.Operand,
    loading.Signature,
    functools.partial,
    slice,
    EllipsisType,
    type,
    FunctionType,
)
_WITHOUT_EFFECT = {"cache_dir", "background_compile", "log_level"}  # settings that change no code


class _UncachedError(Exception):
    pass


class GraphEntry:
    def __init__(self, graph: FunctionGraph) -> None:
        self._parts: list[object] = [graph]
        self._positions = {id(graph): 0}  # the graph keeps its parts alive
        self._spellings: dict[Hashable, int] = {}
        try:
            described = marshal.dumps(self._plain([graph.inputs, graph.nodes, graph.outputs]), 2)  # without references
        except _UncachedError:
            self._key = ""
            return
        settings = [pair for pair in sot_env.settings() if pair[0] not in _WITHOUT_EFFECT]
        # Asking also readies the generator, for a script that draws its own masks.
        can_draw = any(node.random for node in graph.nodes) and generator.is_available()
        modes = paddle.is_grad_enabled(), flags.changed_flags(), tensors.IS_AVAILABLE, bool(paddle_team()), can_draw
        self._key = key_of(f"graph {hashlib.sha256(described).hexdigest()} {modes} {settings}", Target.host())

    def read(self) -> Script | None:
        if not self._key or (found := store.read(self._key)) is None:
            return None
        try:
            with store.disk_cache().in_use():
                script: Script = _Reader(found, self._parts).load()
        except _UncachedError:
            return None
        return script

    def write(self, script: Script) -> None:
        if not self._key:
            return
        file = io.BytesIO()
        try:
            _Writer(file, self._positions).dump(script)
        except (_UncachedError, pickle.PicklingError, AttributeError):  # the last two, for a local function
            return
        store.write(self._key, file.getvalue())

    def _plain(self, tree: Any) -> Any:
        """All that lowering can learn from a part of the graph, in types that `marshal` takes."""
        kind = type(tree)
        if kind is tuple or kind is list:
            items = [item if type(item) in _PLAIN else self._plain(item) for item in tree]
            return items if kind is list else (None, *items)
        if (position := self._positions.get(id(tree))) is not None:
            return (position,)
        if kind is dict:
            return "dict", self._plain([*tree]), self._plain([*tree.values()])
        if kind in _FIELDS:
            return self._part(tree, _FIELDS[kind])
        if kind is Poly or kind is slice:
            return kind.__name__, self._plain(tree.terms if kind is Poly else (tree.start, tree.stop, tree.step))
        if kind in _KNOWN_BY_REPR:
            spelling = repr(tree)
            position = self._positions[id(tree)] = self._spellings.setdefault(spelling, len(self._parts))
            if position < len(self._parts):
                return (position,)
            self._parts.append(tree)
            return "repr", spelling
        raise _UncachedError

    def _part(self, part: Any, fields: Callable[[Any], tuple[Any, ...]]) -> object:
        self._number(part)
        if type(part) is not Node:
            return type(part).__name__, self._plain(fields(part))
        # How gradients are planned depends on the state of Paddle's engine, and they are run by more than a script.
        if not all(var.stop_gradient or var in part.writes for var in part.results()):
            raise _UncachedError
        return "Node", self._number(part.target), self._plain(fields(part))

    def _number(self, part: object) -> int:
        position = self._positions.setdefault(id(part), len(self._parts))
        if position == len(self._parts):
            self._parts.append(part)
        return position


_FIELDS = {
    kind: operator.attrgetter(*(x.name for x in dataclasses.fields(kind) if x.name not in ("target", "serial")))
    for kind in (Node, Var, Opaque, Symbol)
}


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, positions: dict[int, int]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._positions = positions

    def persistent_id(self, obj: Any) -> int | None:
        return self._positions.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in (BuiltinFunctionType, loading.Later) and obj in loading.recipes:
            return _region, loading.recipes[obj]
        if type(obj) is ctypes.c_void_p and obj is engine.pack_hook():
            return engine.pack_hook, ()
        if type(obj) not in _PICKLED:
            raise _UncachedError
        return NotImplemented


class _Reader(pickle.Unpickler):
    def __init__(self, pickled: bytes, parts: list[object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._parts = parts

    def persistent_load(self, position: int) -> object:
        return self._parts[position]


def _region(key: str, signature: loading.Signature) -> tensors.Bound:
    if (binary := Binary.read(key)) is None:
        raise _UncachedError
    return loading.load(binary, signature)
