"""A verifier for schedules: with given sizes, every access stays inside its buffer, and threads share no write."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sot_kernels.ir.primitives import require
from sot_kernels.ir.sizes import Shape, names_in, resolve, volume
from sot_kernels.loops.steps import Access, Buffer, Loop
from sot_kernels.schedule.parallel import THREADS
from sot_kernels.schedule.plan import SIZE_FUNCTIONS, For, If, Let, Step
from sot_kernels.schedule.printing import headline


def verify_steps(steps: Sequence[Step], sizes: Mapping[str, int]) -> None:
    """Raises `IRError`. Indices that come from data are clamped, and patches are masked, so those are left out."""
    sizes = dict(sizes)
    for step in steps:
        if isinstance(step, Let):
            sizes[str(step.name)] = SIZE_FUNCTIONS[step.function](*(resolve(x, sizes) for x in step.operands))
        elif isinstance(step, If):
            test = step.condition
            holds = None if isinstance(test, Buffer) or str(THREADS) in names_in(test) else resolve(test, sizes) >= 0
            verify_steps([*(step.then if holds is not False else ()), *(() if holds else step.otherwise)], sizes)
        elif isinstance(step, For):
            _verify_repeated_steps(step)
            starts = range(0, resolve(step.extent, sizes), step.step)
            for start in {*starts[:2], *starts[-2:]}:
                verify_steps(step.body, {**sizes, str(step.start): start})
        elif isinstance(step, Loop):
            _verify_loop(step, sizes)


def _verify_repeated_steps(loop: For) -> None:
    while loop.is_independent and loop.inner:
        written = {buffer.role for step in loop.body[:-1] for buffer in step.writes}
        require(written <= {"scratch"}, "a step that several threads repeat may write only scratch")
        loop = loop.inner


def _verify_loop(loop: Loop, sizes: Mapping[str, int]) -> None:
    if resolve(volume(loop.shape), sizes) == 0:
        return
    spans: list[tuple[Access, Shape]] = [(store.access, loop.shape) for store in loop.stores]
    for instr in loop.body:
        if instr.op != "dot":
            spans += ((access, loop.shape) for access in instr.accesses)
            continue
        depth, (left, right, *_) = instr.attr, instr.accesses
        operands = [(left, depth.left_stride)] * (not depth.folds) + [(right, depth.right_stride)] * (not depth.patches)
        spans += ((x._replace(strides=(*x.strides, step)), (*loop.shape, depth.length)) for x, step in operands)
    for access, shape in spans:
        if access.buffer:
            reaches = [resolve((n - 1) * stride, sizes) for n, stride in zip(shape, access.strides, strict=True)]
            low, high = (resolve(access.offset, sizes) + sum(end(0, x) for x in reaches) for end in (min, max))
            is_inside = 0 <= low <= high < resolve(access.buffer.length, sizes)
            require(is_inside, f"{headline(loop)} reaches outside a {access.buffer.role} buffer")
