"""The schedule of products with a packed matrix, and of the rounding of their activations."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from sot_kernels.ir.precisions import STRIP, Packing
from sot_kernels.ir.sizes import dense_strides, may_exceed, volume
from sot_kernels.loops.steps import Access, Buffer, Instr, Loop, Store
from sot_kernels.schedule import costs
from sot_kernels.schedule.axes import collapsed, with_unit_axis
from sot_kernels.schedule.instructions import STEPS, Instruction, best_instruction
from sot_kernels.schedule.pairing import as_paired
from sot_kernels.schedule.plan import If, Packed, Product, Step
from sot_kernels.schedule.tiling import count_users
from sot_kernels.target import Target

PANEL = 4 * STRIP  # columns: as many as the next product rounds together


@dataclass(frozen=True, kw_only=True)
class Rounding(Loop):
    """Rewrites each row, along the last axis, in the blocks that an instruction reads. No pass may divide a row."""

    instruction: Instruction
    depth: int


def schedule_packed(loop: Loop, target: Target) -> Iterator[Step]:
    assert loop.dot is not None
    packing: Packing = loop.dot.attr.packing
    if packing.columns == 1:
        loop = with_unit_axis(loop, len(loop.shape))  # lowering drops every axis of length 1
    paired = as_paired(_with_rows(loop), target)
    if paired is None:
        yield from _directly(loop, packing, target)
    elif isinstance(spare := paired.shape[-2] - costs.WORTH_PAIRING[0], int):
        yield paired
    else:
        yield If(spare, (paired,), tuple(_directly(loop, packing, target)))


def _directly(loop: Loop, packing: Packing, target: Target) -> Iterator[Step]:
    instruction = best_instruction(target, packing, matrices=may_exceed(volume(loop.shape[:-1]), costs.TILE_ROWS))
    if instruction.operand != "float32" or packing.depth % packing.traits.block:
        rounding, loop = _with_left_rounded(loop, packing, instruction)
        yield rounding
    loop = _with_rows(loop)
    lines = STEPS * packing.traits.block // instruction.block  # of a block, once it is widened
    blocks = costs.even_part(packing.blocks, costs.deepest_packed_block(target) // lines)
    streamed = best_instruction(target, packing).height(target)  # so few rows decode the weights in registers
    widens = instruction.operand != packing.precision and may_exceed(loop.shape[-2], streamed)
    scratch = {
        "sums": costs.PACKED_ROWS * PANEL * (blocks < packing.blocks),
        "widened": blocks * lines * PANEL * widens,
    }
    buffers = tuple((name, Buffer("scratch", "float32", length)) for name, length in scratch.items() if length)
    schedule = Packed(instruction, blocks * packing.traits.block, widens)
    body = _roughly(loop.body) if instruction.operand == "int8" else loop.body
    yield Product(loop.shape, body, loop.stores, schedule=schedule, scratch=buffers)


def _roughly(body: Sequence[Instr]) -> tuple[Instr, ...]:
    """What follows from a product of 8-bit codes has errors near 1%, which hide those of a cheaper GELU."""
    inexact: set[int] = set()
    for position, instr in enumerate(body):
        if instr.op == "dot" or (instr.op in ("add", "sub", "mul") and inexact.intersection(instr.args)):
            inexact.add(position)
    return tuple(x._replace(op="rough_erf") if x.op == "erf" and x.args[0] in inexact else x for x in body)


def _with_rows(loop: Loop) -> Loop:
    loop = collapsed(loop, spared=1)
    return loop if len(loop.shape) > 1 else with_unit_axis(loop, 0)


def _with_left_rounded(loop: Loop, packing: Packing, instruction: Instruction) -> tuple[Loop, Loop]:
    assert loop.dot is not None
    (left, right), rows = loop.dot.accesses, loop.shape[:-1]
    depth = packing.blocks * packing.traits.block
    pitch = depth // instruction.block * instruction.block_bytes
    rounded = Access(Buffer("temporary", "uint8", volume(rows) * pitch), 0, dense_strides((*rows, pitch)))
    load = Instr("load", "float32", (), (left._replace(strides=(*left.strides[:-1], 1)),))
    rounding = Rounding((*rows, packing.depth), (load,), (Store(rounded, 0),), instruction=instruction, depth=depth)
    operands = rounded._replace(strides=(*rounded.strides[:-1], 0)), right
    return _with_rows(rounding), loop.with_dot(loop.dot._replace(accesses=operands))


def share_roundings(steps: Sequence[Step]) -> list[Step]:
    """Activations are rounded once for all their products, and where possible by the product that makes them."""
    if not any(isinstance(step, Rounding) for step in steps):
        return list(steps)
    return _rounded_by_producers(list(_without_repeats(steps)))


def _without_repeats(steps: Sequence[Step]) -> Iterator[Step]:
    known: dict[Buffer, dict[Hashable, Buffer | None]] = {}  # the roundings of each buffer's present contents
    same: dict[Buffer | None, Buffer | None] = {}
    for step in steps:
        if isinstance(step, Rounding):
            (source,), rounded = step.reads, step.stores[0].access.buffer
            key = step.shape, step.body, step.instruction, step.depth
            same[rounded] = known.setdefault(source, {}).setdefault(key, rounded)
            if same[rounded] is not rounded:
                continue
        for buffer in step.writes:
            known.pop(buffer, None)
        if isinstance(step, Product) and step.reads & same.keys():
            yield step.map_accesses(lambda access: access._replace(buffer=same.get(access.buffer, access.buffer)))
        else:
            yield step


def _rounded_by_producers(steps: Sequence[Step]) -> list[Step]:
    users, kept = count_users(steps), list[Step]()
    writers: dict[Buffer, int] = {}
    for step in steps:
        if isinstance(step, Rounding):
            (source,) = step.reads
            is_private = source.role == "temporary" and users[source] == 2
            writer = kept[writers[source]] if is_private else None
            if writer and (producer := _rounding_too(writer, step) or _rounding_instead(writer, step)):
                kept[writers[source]] = producer
                continue
        writers |= dict.fromkeys(step.writes, len(kept))
        kept.append(step)
    return kept


def _rounding_too(step: Step, rounding: Rounding) -> Product | None:
    if not (isinstance(step, Product) and isinstance(step.schedule, Packed) and len(step.stores) == 1):
        return None
    (store,), (source, rounded) = step.stores, rounding.accesses
    if (step.shape, store.access) != (rounding.shape, source) or rounding.instruction.operand == "float32":
        return None
    stores = (store._replace(access=rounded._replace(strides=(*rounded.strides[:-1], 0))),)
    return replace(step, stores=stores, schedule=replace(step.schedule, rounds_for=rounding.instruction))


def _rounding_instead(copy: Step, rounding: Rounding) -> Loop | None:
    """A copy that gathers runs of whole blocks, such as a convolution's patches, can round them on the way."""
    if type(copy) is not Loop or len(copy.accesses) != 2 or len(copy.body) != 1 or copy.reduced or copy.is_scatter:
        return None
    (source, copied), (read, rounded), instruction = copy.accesses, rounding.accesses, rounding.instruction
    *rows, run = copy.shape
    if not (rows and isinstance(run, int) and copy.body[0].is_plain_load and source.strides[-1] == 1):
        return None
    are_dense = all(x[1:] == (0, dense_strides(loop.shape)) for x, loop in ((copied, copy), (read, rounding)))
    is_whole = volume(copy.shape) == volume(rounding.shape) and rounding.shape[-1] == rounding.depth
    if not (are_dense and is_whole) or run % instruction.block or rounding.depth % run:
        return None
    strides = dense_strides((*rows, run // instruction.block * instruction.block_bytes))
    stores = (Store(rounded._replace(strides=strides), 0),)
    order = list(range(len(copy.shape)))
    if run < rounding.depth and len(rows) > 1:  # a tile rounds several rows side by side, and a patch has few runs
        order[-3:-1] = order[-2], order[-3]
    return replace(rounding, shape=copy.shape, body=copy.body, stores=stores, depth=run).with_axes(order)
