"""A program as a function of Paddle tensors."""

from __future__ import annotations

import functools
import time
from typing import Any

import paddle

import sot_env
from sot_executor.backends.native.threads import paddle_team
from sot_executor.paddle_abi import tensors
from sot_executor.paddle_abi.tensors import Bound, Operand
from sot_executor.reporting import timing
from sot_kernels import DiskCache, Executable, Program, compile_program
from sot_kernels.host import Profiler, pool_functions

__all__ = ["Bound", "bind_program", "on_dense_copies"]

_disk_cache = functools.cache(DiskCache)  # each remembers when its folder was last trimmed


def bind_program(program: Program, numbers: int, *, must_run: bool = False) -> Bound:
    """The first `numbers` parameters are given as Python floats. If it `must_run`, a lack of memory raises."""
    with _disk_cache(sot_env.settings().cache_dir).in_use():
        if (laps := timing.laps.get()) is None:
            return _bind(compile_program(program, team=paddle_team()), numbers, must_run)
        profiler = Profiler(program, team=paddle_team())
        return functools.partial(_timed, _bind(profiler.executable, numbers, must_run), profiler, laps)


def _timed(call: Bound, profiler: Profiler, laps: list[timing.Lap], *args: Any) -> tuple[Any, ...] | None:
    results, start = call(*args), time.perf_counter()
    for kernel in profiler.take(dict(zip(profiler.executable.program.size_names, args, strict=False))):
        origins: Any = kernel.origins or [("", None)]
        ops = tuple(dict.fromkeys(op for op, _ in origins))
        laps.append(timing.Lap(ops, origins[0][1], kernel.headline, kernel.seconds, kernel.flops, kernel.nbytes))
    laps.append(timing.Lap((), None, "", time.perf_counter() - start, 0, 0))
    return results


def _bind(executable: Executable, numbers: int, must_run: bool) -> Bound:
    program, pool = executable.program, pool_functions()
    code = (executable.run, executable.measure if program.size_names else None, pool["acquire"], pool["release"])
    return tensors.bind(
        functions=[function.address if function else 0 for function in code],
        owner=code,
        scalars=(len(program.size_names), numbers),
        tensors=[Operand(x.dtype, len(x.shape), x in program.updates) for x in program.params[numbers:]],
        outputs=[Operand(x.dtype, len(x.shape), False) for x in program.outputs],
        measured=executable.measured,
        must_run=must_run,
        name=_name_of(program, must_run),
    )


def _name_of(program: Program, is_backward: bool) -> str:
    origins: Any = (value.origin for value in program.body if value.origin)
    start = next((f" from {where}" for _, where in origins if where), "")
    return f"sot {'backward ' * is_backward}region{start}".encode(errors="replace").decode()


def on_dense_copies(call: Bound, *args: Any) -> tuple[Any, ...] | None:
    """Kernels read dense memory. Paddle's own ops copy any other tensor first, too."""
    copies = [tensors.dense(x) if isinstance(x, paddle.Tensor) else x for x in args]
    return call(*copies) if any(new is not old for new, old in zip(copies, args, strict=True)) else None
