"""A program as a function of Paddle tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import paddle

from sot_executor.backends.native import exchange, portable
from sot_executor.backends.native.caching import disk_cache
from sot_executor.backends.native.threads import paddle_team
from sot_executor.paddle_abi import dlpack
from sot_kernels import Program, compile_program

# From the sizes, the floats and the tensors to the outputs; or to None, having changed nothing.
Bound: TypeAlias = Callable[..., tuple[Any, ...] | None]


def bind_program(program: Program, numbers: int, private: int = 0) -> Bound:
    """The first `numbers` parameters are given as Python floats. Only programs can read the last `private` outputs."""
    with disk_cache():
        executable = compile_program(program, team=paddle_team())
        if dlpack.is_available():
            return exchange.bind(executable, numbers, private)
        return portable.bind(executable, numbers)


def on_dense_copies(call: Bound, *args: Any) -> tuple[Any, ...] | None:
    """Kernels read dense memory. Paddle's own ops copy any other tensor first, too."""
    dense = [x.detach().clone() if isinstance(x, paddle.Tensor) and not x.is_contiguous() else x for x in args]
    return call(*dense) if any(new is not old for new, old in zip(dense, args, strict=True)) else None
