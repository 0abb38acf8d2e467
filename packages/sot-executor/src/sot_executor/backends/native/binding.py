"""A program as a function of Paddle tensors."""

from __future__ import annotations

import functools
from typing import Any

import paddle

import sot_env
from sot_executor.backends.native.threads import paddle_team
from sot_executor.paddle_abi import tensors
from sot_executor.paddle_abi.tensors import Bound, Operand
from sot_kernels import DiskCache, Program, compile_program
from sot_kernels.host import pool_functions

__all__ = ["Bound", "bind_program", "on_dense_copies"]

_disk_cache = functools.cache(DiskCache)  # each remembers when its folder was last trimmed


def bind_program(program: Program, numbers: int, *, must_run: bool = False) -> Bound:
    """The first `numbers` parameters are given as Python floats. If it `must_run`, a lack of memory raises."""
    with _disk_cache(sot_env.settings().cache_dir).in_use():
        executable, pool = compile_program(program, team=paddle_team()), pool_functions()
        code = (executable.run, executable.measure if program.size_names else None, pool["acquire"], pool["release"])
    return tensors.bind(
        functions=[function.address if function else 0 for function in code],
        owner=code,
        scalars=(len(program.size_names), numbers),
        tensors=[Operand(x.dtype, len(x.shape), x in program.updates) for x in program.params[numbers:]],
        outputs=[Operand(x.dtype, len(x.shape), False) for x in program.outputs],
        measured=executable.measured,
        must_run=must_run,
    )


def on_dense_copies(call: Bound, *args: Any) -> tuple[Any, ...] | None:
    """Kernels read dense memory. Paddle's own ops copy any other tensor first, too."""
    copies = [tensors.dense(x) if isinstance(x, paddle.Tensor) else x for x in args]
    return call(*copies) if any(new is not old for new, old in zip(copies, args, strict=True)) else None
