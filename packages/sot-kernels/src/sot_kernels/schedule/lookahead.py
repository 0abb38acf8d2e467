"""Which products prefetch for the steps after them, and what.

Parameters and outputs are far from the core when a program first touches them, and a register tile leaves the memory
bus idle. So those buffers are laid end to end, in the order of their first use, and tiles prefetch along that stream.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sot_kernels.ir.sizes import may_exceed, volume
from sot_kernels.loops.steps import Buffer, Loop
from sot_kernels.schedule import costs
from sot_kernels.schedule.plan import Gemm, If, Product, Step, walk


def plan_lookahead(steps: Sequence[Step]) -> list[Step]:
    """A program that touches little finds it all in L2 from its last run."""
    nbytes = sum(buffer.nbytes for buffer in {buffer for step in steps for buffer in cold_buffers(step)})
    return list(map(_looking_ahead, steps) if may_exceed(nbytes, costs.LOOKAHEAD_BYTES.stop) else steps)


def looks_ahead(step: Step) -> bool:
    return isinstance(step, Product) and isinstance(step.schedule, Gemm) and step.schedule.prefetches == "later steps"


def cold_buffers(step: Step) -> list[Buffer]:
    """The parameters and outputs that a step goes through in full, in the order in which it needs them."""
    found = []
    for loop in (inner for inner in walk([step]) if isinstance(inner, Loop)):
        operands = loop.dot.accesses[::-1] if loop.dot else ()
        for access in (*operands, *loop.accesses):
            buffer = access.buffer
            if buffer and buffer.role in ("param", "output") and may_exceed(buffer.nbytes, costs.LOOKAHEAD_BYTES.start):
                walked = volume(size for size, stride in zip(loop.shape, access.strides, strict=True) if stride != 0)
                found += [buffer] if access in operands or walked == buffer.length or loop is not step else []
    return found


def _looking_ahead(step: Step) -> Step:
    """Tiles that can prefetch their own operands keep to those, for images and for large matrices."""
    if isinstance(step, If):
        return If(step.condition, step.then, tuple(map(_looking_ahead, step.otherwise)))
    if not (
        isinstance(step, Product) and isinstance(step.schedule, Gemm) and may_exceed(step.work, costs.LOOKAHEAD_WORK)
    ):
        return step
    sizes = (access.buffer.nbytes for access in step.product.accesses if access.buffer)
    is_large = any(isinstance(nbytes, int) and nbytes > costs.LOOKAHEAD_BYTES.stop for nbytes in sizes)
    if step.schedule.prefetches and (is_large or step.patches):
        return step
    return replace(step, schedule=replace(step.schedule, prefetches="later steps"))
