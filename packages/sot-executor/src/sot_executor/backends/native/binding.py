"""A program as a function of Paddle tensors."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from sot_executor.backends.native import background, loading
from sot_executor.backends.native.loading import Signature
from sot_executor.backends.native.strided import with_strided_params
from sot_executor.backends.native.threads import paddle_team
from sot_executor.base import store
from sot_executor.graph.ir import Layout
from sot_executor.paddle_abi.tensors import Bound, Operand
from sot_executor.reporting import timing
from sot_executor.weights.heap import trim_heap
from sot_executor.weights.stored import as_tensor
from sot_kernels import DiskCache, Program, Target
from sot_kernels.constants import separate
from sot_kernels.host import Batch, Profiler, Request, Worker, spare_cores

__all__ = ["Bound", "bind_program", "building", "start_binding"]

_WORTH_A_TRIM = 4 << 20  # bytes of constants
_MOST_WORKERS = 3  # this process could not write LLVM's text fast enough for more


def bind_program(program: Program, numbers: int, layouts: Sequence[Layout] = (), *, must_run: bool = False) -> Bound:
    """The first `numbers` parameters are given as Python floats. If it `must_run`, a lack of memory raises.

    `layouts` are those that the first tensors are likely to have. A tensor with another is copied for the call.
    """
    with building() as batch:
        return start_binding(batch, program, numbers, layouts, must_run=must_run)()


@contextmanager
def building() -> Iterator[Batch]:
    """Programs that are started in one block share its workers, which compile one during the passes of the next."""
    with store.disk_cache().in_use(), closing(Batch(Target.host(), min(spare_cores(), _MOST_WORKERS))) as batch:
        yield batch


def start_binding(
    batch: Batch, program: Program, numbers: int, layouts: Sequence[Layout] = (), *, must_run: bool = False
) -> Callable[[], Bound]:
    """Gives the rest of `bind_program`."""
    program, arrays = separate(program)
    bind = _start(batch, program, numbers, layouts, must_run)

    def finish() -> Bound:
        call, constants = bind(), tuple(map(as_tensor, arrays))
        if sum(array.nbytes for array in arrays) >= _WORTH_A_TRIM:
            trim_heap()  # of the weights that were unpacked for the translation, and of what folding has left
        return (lambda *args: call(*args, *constants)) if constants else call

    return finish


def _start(
    batch: Batch, program: Program, numbers: int, layouts: Sequence[Layout], must_run: bool
) -> Callable[[], Bound]:
    tensors, laps = program.params[numbers:], timing.laps.get()
    likely = zip(tensors, layouts if laps is None else (), strict=False)  # the profiler knows no strides
    strided = {x: layout for x, layout in likely if layout and x not in program.updates}
    signature = Signature(
        scalars=(len(program.size_names), numbers),
        tensors=[Operand(x.dtype, len(x.shape), x in program.updates, strided.get(x, ())) for x in tensors],
        outputs=[Operand(x.dtype, len(x.shape), False) for x in program.outputs],
        must_run=must_run,
        name=_name_of(program, must_run),
    )
    program = with_strided_params(program, strided)
    if laps is not None:
        profiler = Profiler(program, team=paddle_team())
        call = loading.bind(profiler.executable.binary, profiler.executable.entries, signature)
        return lambda: functools.partial(_timed, call, profiler, laps)
    request = Request(program, Target.host(), is_threaded=bool(paddle_team()))
    if binary := request.find():
        return functools.partial(loading.load, binary, signature)
    if (tasks := background.collecting.get()) is None:
        build = request.start(batch)
        return lambda: loading.load(build(), signature)
    later = loading.Later()
    if request.key:
        loading.recipes[later] = request.key, signature
    tasks.append(functools.partial(_finish, later, request, signature, store.disk_cache()))
    return lambda: later


def _finish(
    later: loading.Later, request: Request, signature: Signature, cache: DiskCache, worker: Worker | None
) -> None:
    with cache.in_use():
        binary = request.find() or (worker and request.build_in(worker))
        with background.queue.in_llvm:
            later.call = loading.load(binary or request.build(), signature)


def _timed(call: Bound, profiler: Profiler, laps: list[timing.Lap], *args: Any) -> tuple[Any, ...] | None:
    results, start = call(*args), time.perf_counter()
    for kernel in profiler.take(dict(zip(profiler.executable.program.size_names, args, strict=False))):
        origins: Any = kernel.origins or [("", None)]
        ops = tuple(dict.fromkeys(op for op, _ in origins))
        laps.append(timing.Lap(ops, origins[0][1], kernel.headline, kernel.seconds, kernel.flops, kernel.nbytes))
    laps.append(timing.Lap((), None, "", time.perf_counter() - start, 0, 0))
    return results


def _name_of(program: Program, is_backward: bool) -> str:
    origins: Any = (value.origin for value in program.body if value.origin)
    start = next((f" from {where}" for _, where in origins if where), "")
    return f"sot {'backward ' * is_backward}region{start}".encode(errors="replace").decode()
