"""Which values live in memory, and in which buffers. Every other value is recomputed where it is used."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from sot_kernels.ir.primitives import PRIMITIVES, VIEWS
from sot_kernels.ir.program import Program
from sot_kernels.ir.sizes import estimate, may_exceed
from sot_kernels.ir.values import Value, make
from sot_kernels.loops.layouts import axis_maps, layout_of
from sot_kernels.loops.steps import Buffer
from sot_kernels.transforms.liveness import is_large, last_reads
from sot_kernels.transforms.simplify import count_uses

_CHEAP_TO_REPEAT = 6
_CHEAP_TO_BROADCAST = 5
_LARGE_BROADCAST = 1 << 15  # elements
_LARGEST_EXPRESSION = 64  # in values: bounds the recursion of lowering, and the size of a kernel


@dataclass(frozen=True)
class BufferAssignment:
    program: Program
    buffers: dict[Value, Buffer]  # two values share a buffer only if the later one overwrites the earlier
    late_updates: dict[Value, Value]  # parameters whose new value waits in a temporary until the end


def assign_buffers(program: Program) -> BufferAssignment:
    program = _with_distinct_results(program)
    return _allocate(program, _choose_stored(program))


def unshaped(value: Value) -> Value:
    """The value whose dense memory is also this one's."""
    while value.op == "reshape":
        value = value.operands[0]
    return value


def _with_distinct_results(program: Program) -> Program:
    taken = set(program.params)

    def distinct(value: Value) -> Value:
        if unshaped(value) in taken:
            value = make("copy", [value])
        taken.add(unshaped(value))
        return value

    updates = {target: distinct(value) for target, value in program.updates.items() if unshaped(value) is not target}
    changed = Program(program.params, [distinct(output) for output in program.outputs], updates, program.checks)
    return program if changed.results == program.results else changed


def _choose_stored(program: Program) -> set[Value]:
    stored = {*program.params, *map(unshaped, program.results)}
    stored.update(value for value in program.body if PRIMITIVES[value.op].has_loops)
    _store_costly_values(program, stored)
    _store_values_that_outlive_their_source(program, stored)
    _store_values_that_free_memory(program, stored)

    def make_addressable(value: Value) -> None:
        if layout_of(value, stored) is None and value.op in VIEWS - {"slice"}:
            make_addressable(value.operands[0])
        if layout_of(value, stored) is None:
            stored.add(value.operands[0] if value.op == "reshape" else value)

    addressed = [x for value in program.body for x in value.operands[PRIMITIVES[value.op].addressed]]
    merging = [value for value in program.body if value.op == "reshape" and axis_maps(value) is None]
    before = -1
    while before != len(stored):  # storing a view changes the strides of the views that were taken of it
        before = len(stored)
        for value in addressed:
            make_addressable(value)
        for value in merging:
            stored.discard(value)  # its operand in memory serves as well
            make_addressable(value)
    return stored


def _store_costly_values(program: Program, stored: set[Value]) -> None:
    # Storing too much is cheap: fusion takes the store out again if all the readers end up in one loop.
    uses = count_uses(program)
    limits = _limits_of_repeated_values(program)
    costs: dict[Value, int] = {}
    counts: dict[Value, int] = {}
    for value in program.body:
        inlined = (operands := set(value.operands)) - stored
        cost = costs[value] = PRIMITIVES[value.op].cost + sum(map(costs.__getitem__, inlined))
        counts[value] = 1 + len(operands) - len(inlined) + sum(map(counts.__getitem__, inlined))
        if (
            (uses[value] > 1 and cost > _CHEAP_TO_REPEAT)
            or cost > limits.get(value, cost)
            or counts[value] > _LARGEST_EXPRESSION
        ):
            stored.add(value)


def _limits_of_repeated_values(program: Program) -> dict[Value, int]:
    """For each value whose elements are read many times, the cost up to which it is still computed each time."""
    limits: dict[Value, int] = {}
    for view in (value for value in program.body if value.op in ("broadcast", "windows")):
        x, limit = view.operands[0], _CHEAP_TO_BROADCAST
        if view.op == "broadcast" and x.shape.count(1) <= view.shape.count(1):
            continue
        if view.op == "broadcast" and x.shape[-1] != 1 and may_exceed(view.size, _LARGE_BROADCAST):
            limit = 1  # a row, such as a mask, varies in the innermost loop, so it cannot be hoisted out of that
        limits[unshaped(x)] = min(limit, limits.get(unshaped(x), limit))
    return limits


def _store_values_that_outlive_their_source(program: Program, stored: set[Value]) -> None:
    """Reading a little of a tensor after its update would force that update to copy all of it."""
    if all(value.op != "update" for value in program.body):
        return
    sources = _sources(program, stored)
    updated: set[Value] = set()
    intact: dict[Value, set[Value]] = {}  # the sources that had not been updated when a value was made
    for value in program.body:
        for operand in set(value.operands) - stored:
            if any(not _covers_most(operand, source) for source in intact[operand] & updated):
                stored.add(operand)
        intact[value] = sources[value] - updated
        if value.op == "update":
            updated.add(unshaped(value.operands[0]))


def _store_values_that_free_memory(program: Program, stored: set[Value]) -> None:
    """A value that is computed where it is read keeps its sources alive until then: all the terms of a running sum."""
    last = last_reads(program)
    allocations = list(accumulate((x in stored and is_large(x.nbytes) for x in program.body), initial=0))
    sources: dict[Value, set[Value]] = {}
    for time, value in enumerate(program.body):
        sources[value] = {source for x in value.operands for source in ([x] if x in stored else sources[x])}
        if value in stored or value.op in VIEWS or allocations[last[value]] == allocations[time]:
            continue
        held = [x.nbytes for x in sources[value] if x.op != "param" and last[x] <= time]
        if is_large(sum(held)) and 2 * sum(map(estimate, held)) > 3 * estimate(value.nbytes):
            stored.add(value)


def _sources(program: Program, stored: set[Value]) -> dict[Value, set[Value]]:
    """The stored values that computing each value reads."""
    sources: dict[Value, set[Value]] = {}
    for value in program.body:
        sources[value] = {source for x in value.operands for source in ([x] if x in stored else sources[x])}
    return sources


def _allocate(program: Program, stored: set[Value]) -> BufferAssignment:
    order = [value for value in program.body if value in stored]
    time = {value: position for position, value in enumerate(order)}
    sources = _sources(program, stored)
    last_read = {source: time[value] for value in order for source in sources[value]}
    last_check = max((time.get(unshaped(check), -1) for check in program.checks), default=-1)

    buffers = {x: Buffer("param", x.dtype, x.size, position) for position, x in enumerate(program.params)}
    for position, output in enumerate(program.outputs, len(program.params)):
        buffers[unshaped(output)] = Buffer("output", output.dtype, output.size, position)
    owners = {buffers[target]: target for target in program.updates}

    def may_occupy(value: Value, buffer: Buffer) -> bool:
        if (owner := owners.get(buffer)) is None:
            return True
        # Pieces are written one after another, so a later one could read what an earlier one has replaced.
        in_pieces = value.op in ("concat", "scatter", "put", "recurrence")
        in_pieces |= value.op == "update" and dense_base(value) is not owner
        return time[value] > last_check and last_read.get(owner, -1) <= time[value] - in_pieces

    def dense_base(update: Value) -> Value:
        base = update.operands[0]
        return base if base in stored or base.op != "reshape" else base.operands[0]

    late_updates = {}
    for target, value in program.updates.items():
        final = unshaped(value)
        if may_occupy(final, buffers[target]):
            buffers[final] = buffers[target]
        else:
            late_updates[target] = final
            buffers[final] = Buffer("temporary", final.dtype, final.size)

    for value in reversed(order):  # backwards, so that a chain of updates is built where its end belongs
        buffer = buffers.setdefault(value, Buffer("temporary", value.dtype, value.size))
        buffer.value = value if buffer.value is None else buffer.value
        if value.op not in ("update", "scatter", "put"):
            continue
        base = dense_base(value)
        is_free = base in stored and base not in buffers and last_read[base] == time[value] and may_occupy(base, buffer)
        if is_free and not _needs_old_contents(value, base, sources):
            buffers[base] = buffer
    return BufferAssignment(program, buffers, late_updates)


def _needs_old_contents(value: Value, base: Value, sources: Mapping[Value, set[Value]]) -> bool:
    """Whether to write to a new buffer. A small update that reads its base goes through a temporary instead."""
    readers = [x for x in value.operands[1:] if x is base or base in sources.get(x, ())]
    return any(value.op != "update" or _covers_most(x, base) for x in readers)


def _covers_most(part: Value, base: Value) -> bool:
    small, large = part.size, base.size
    return isinstance(small, int) and isinstance(large, int) and 2 * small > large
