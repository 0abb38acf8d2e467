"""A static program as a Python function of its layer and its inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from paddle.jit.dy2static.utils import RETURN_NO_VALUE_MAGIC_NUM

from sot_executor.base.script import Script
from sot_executor.capture.exported.calls import CONSTANTS, Speller
from sot_executor.capture.exported.operations import Block, Operation, Reader, UnreadableError, Variable
from sot_executor.ops import OPS

_DECLARATIONS = ("builtin.parameter", "data", "share_data", "builtin.shadow_output", "cf.yield")
_WITHOUT_EFFECT = (*CONSTANTS, "builtin.combine")


@dataclass(frozen=True)
class Decompiled:
    function: Callable[..., Any]
    inputs: list[tuple[str, list[int]]]  # the dtype and the shape of each, with -1 where any size will do


def decompile(holder: Any, weights: Mapping[str, str]) -> Decompiled:
    """`holder` has one method of a loaded layer. Raises `UnreadableError`."""
    reader, script = Reader(), Script("forward")
    body = reader.block(holder.infer_program.global_block())
    inputs, outputs = ([*map(reader.variable, values)] for values in (holder.input_vars, holder.output_vars))
    writer = _Writer(Speller(script, weights))
    for x, value in zip(inputs, holder.input_vars, strict=True):
        script.line(f"{x.name}.name = {writer.speller.literal(value.name)}")
    results = [writer.result(x) for x in outputs]
    for line in writer.block(body, {*outputs})[0]:
        script.line(line)
    for position, (result, value) in enumerate(zip(results, holder.output_vars, strict=True)):
        script.line(f"result{position} = {result}")
        script.line(f"result{position}.stop_gradient = {bool(value.stop_gradient)}")
    names = ", ".join(f"result{position}" for position in range(len(outputs)))
    script.line(f"return {names}" if len(outputs) == 1 else f"return [{names}]")
    if not outputs or len({*outputs}) < len(outputs) or not all(x.dtype for x in outputs):
        raise UnreadableError("has results that are not distinct tensors")
    function = script.compile(["layer", *(x.name for x in inputs)])
    return Decompiled(function, [(x.dtype, [*value.shape]) for x, value in zip(inputs, holder.input_vars, strict=True)])


class _Writer:
    """Goes backwards, knowing what is still to be read, so that tensors are dropped as early as in the program."""

    def __init__(self, speller: Speller) -> None:
        self.speller = speller

    def result(self, x: Variable) -> str:
        """The program's results are dense, and share no memory."""
        op = OPS.get(x.definition.op) if x.definition and not x.is_written else None
        return self.speller.tensor(x) if op and not op.view else self.speller.copy(self.speller.tensor(x))

    def block(self, block: Block, live: set[Variable]) -> tuple[list[str], set[Variable]]:
        """The lines, and what is live before them."""
        parts: list[list[str]] = []
        for operation in reversed(block.operations):
            if operation.op in _DECLARATIONS or (
                operation.op in _WITHOUT_EFFECT and live.isdisjoint(operation.results)
            ):
                continue
            write = {"if": self._if, "while": self._while}.get(operation.op, self._statement)
            lines, used = write(operation, live)
            if dead := sorted(x.name for x in used.union(operation.results) - live):
                lines.append(f"{' = '.join(dead)} = None")
            parts.append(lines)
            live = live.difference(operation.results) | used
        return [line for lines in reversed(parts) for line in lines], live

    def _spelt(self, spell: Callable[[], str]) -> tuple[str, set[Variable]]:
        used = self.speller.used = set()
        return spell(), used

    def _statement(self, operation: Operation, live: set[Variable]) -> tuple[list[str], set[Variable]]:
        if operation.op == "full" and np.isclose(operation.attributes["value"], RETURN_NO_VALUE_MAGIC_NUM):
            raise UnreadableError("returns more values on some paths than on others")
        text, used = self._spelt(lambda: self.speller.expression(operation))
        return [f"{', '.join(x.name for x in operation.results) or '_'} = {text}"], used

    def _assignment(self, targets: Sequence[Variable], sources: Sequence[Variable]) -> tuple[str, set[Variable]]:
        text, used = self._spelt(lambda: ", ".join(map(self.speller.tensor, sources)))
        return f"{', '.join(x.name for x in targets)} = {text}" if targets else "pass", used

    def _nested(
        self, block: Block, targets: Sequence[Variable], live: set[Variable]
    ) -> tuple[list[str], set[Variable]]:
        """A block whose last operation yields the targets."""
        last, used = self._assignment(targets, block.operations[-1].positional if targets else [])
        lines, live = self.block(block, live.difference(targets) | used)
        return [f"    {line}" for line in (*lines, last)], live

    def _if(self, operation: Operation, live: set[Variable]) -> tuple[list[str], set[Variable]]:
        condition, used = self._spelt(lambda: self.speller.tensor(operation.positional[0]))
        (then, first), (otherwise, second) = (self._nested(x, operation.results, live) for x in operation.blocks)
        return [f"if {condition}:", *then, "else:", *otherwise], used | first | second

    def _while(self, operation: Operation, live: set[Variable]) -> tuple[list[str], set[Variable]]:
        (body,) = operation.blocks
        carried = [Variable(f"goes_on{id(operation)}"), *body.parameters]
        start, used = self._assignment(carried, operation.positional)
        _, each_turn = self._nested(body, carried, {*carried})
        lines, _ = self._nested(body, carried, live.difference(operation.results) | each_turn)
        end, _ = self._assignment(operation.results, body.parameters)
        return [start, f"while {carried[0].name}:", *lines, end], used | each_turn.difference(carried)
