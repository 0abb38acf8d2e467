"""Loops whose last axis fills few vectors, as the channels of an image may."""

from __future__ import annotations

from dataclasses import replace

from sot_kernels.codegen.emitter import joined
from sot_kernels.codegen.lanes import lane_mask
from sot_kernels.codegen.nest import Frame, emit_loop
from sot_kernels.ir.sizes import may_exceed
from sot_kernels.loops.steps import Loop
from sot_kernels.schedule import costs
from sot_kernels.target import Target

_LONG_CHAIN = 12  # a body's cost: the processor overlaps cheaper ones by itself
_VECTORS_IN_FLIGHT = 4


def rows_together(target: Target, loop: Loop) -> int:
    """How many rows one pass of the body should cover, so that their work hides each other's latency."""
    if len(loop.shape) < 2 or loop.reduced or loop.is_scatter or loop.gathered or loop.cost < _LONG_CHAIN:
        return 1
    if (
        not all(x.buffer and x.strides[-1] in (0, 1) for x in loop.accesses)
        or len(loop.accesses) > costs.SHORT_ROW // 4
    ):
        return 1
    rows, length = loop.shape[-2:]
    if not isinstance(length, int) or not may_exceed(rows, _VECTORS_IN_FLIGHT):
        return 1
    return max(_VECTORS_IN_FLIGHT // max(length // costs.lanes(target, "float32"), 1), 1)


def emit_rows_together(frame: Frame, loop: Loop, count: int) -> None:
    """At the end the last row is computed several times, which is harmless since all loads precede all stores."""
    fn, rows = frame.fn, frame.size(loop.shape[-2])
    with frame.batches(loop.shape[:-2]) as (batch, _), fn.loop(rows, step=count) as first:
        frames = [batch.moved(-2, fn.minimum(first + row, rows - 1) if row else first) for row in range(count)]
        origins = {access: joined([each.origins[access] for each in frames]) for access in loop.accesses}
        emit_loop(replace(frame, origins=origins), replace(loop, shape=(*[1] * len(loop.shape[1:]), loop.shape[-1])))


def is_interleaving(loop: Loop) -> bool:
    """Whether it is only a copy that makes pixels of a few dense channels."""
    if len(loop.shape) < 2 or len(loop.accesses) != 2 or len(loop.body) != 1 or loop.reduced or loop.is_scatter:
        return False
    (source, target), count = loop.accesses, loop.shape[-1]
    is_copy = loop.body[0].is_plain_load and loop.body[0].dtype == "float32"
    return is_copy and count in range(2, 5) and source.strides[-2] == 1 and target.strides[-2:] == (count, 1)


def emit_interleaving(frame: Frame, loop: Loop) -> None:
    fn, (source, target), lanes = frame.fn, loop.accesses, costs.lanes(frame.target, "float32")
    length, count = map(frame.size, loop.shape[-2:])
    assert isinstance(count, int)
    whole = length - length % lanes
    with frame.batches(loop.shape[:-2]) as (batch, _):
        for first, stop, is_masked in ((0, whole, False), (whole, length, True)):
            with fn.loop(stop, first, lanes) as start:
                here, rest = batch.moved(-2, start), fn.reg(length - start)
                mask = lane_mask(fn, lanes, rest) if is_masked else None
                planes = [here.moved(-1, i % count).origins[source].load("float", lanes, mask) for i in range(4)]
                low, high = (planes[i].shuffled(range(2 * lanes), planes[i + 1]) for i in (0, 2))
                for part in range(0, count * lanes, lanes):
                    pixels = low.shuffled([i % count * lanes + i // count for i in range(part, part + lanes)], high)
                    place = here.origins[target].at(part, "float")
                    place.store(pixels, lane_mask(fn, lanes, rest * count - part) if is_masked else None)
