"""Kernels as machine code. Programs that have a loop in common share its code, for as long as one of them lives."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

from sot_kernels.codegen.kernels import emit_kernel
from sot_kernels.codegen.tiles import AnyTile
from sot_kernels.loops.steps import Loop
from sot_kernels.runtime.jit import Code, link
from sot_kernels.target import Target

_loaded: WeakValueDictionary[Hashable, Code] = WeakValueDictionary()
_recent: deque[Code] = deque(maxlen=128)  # a function that is translated again mostly needs the same kernels


def load_kernel(kernel: Loop, target: Target) -> Code:
    def load() -> Code:
        fn, tiles = emit_kernel(kernel, target)
        return link(fn, target, {tile.name: _load_tile(tile, target) for tile in tiles})

    return _shared((kernel, target), load)


def _load_tile(tile: AnyTile, target: Target) -> Code:
    return _shared((tile, target), lambda: link(tile.emit(target), target))


def _shared(key: Hashable, load: Callable[[], Code]) -> Code:
    if (code := _loaded.get(key)) is None:
        code = _loaded[key] = load()
        _recent.append(code)
    return code
