"""Steps as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import fields

from sot_kernels.loops.steps import Access, Buffer, Check, Loop, Sort
from sot_kernels.schedule.flash import Flash
from sot_kernels.schedule.plan import For, If, Let, Product, Step


def format_steps(steps: Sequence[Step]) -> str:
    return "\n".join(_Printer().block(steps, ""))


def headline(loop: Loop) -> str:
    """What a loop is, without its body."""
    if isinstance(loop, Flash):
        return f"attention {list(loop.shape)} as Flash(scale={loop.scale:.3g})"
    if not isinstance(loop, Product):
        return f"loop {list(loop.shape)}" + (f" reducing {sorted(loop.reduced)}" if loop.reduced else "")
    values = {field.name: getattr(loop.schedule, field.name) for field in fields(loop.schedule)}
    choices = ", ".join(name if value is True else f"{name}={value}" for name, value in values.items() if value)
    kind = "convolution" if loop.patches else "product"
    return f"{kind} {list(loop.shape)} of depth {loop.product.attr.length} as {type(loop.schedule).__name__}({choices})"


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Buffer, str] = {}

    def block(self, steps: Sequence[Step], indent: str = "    ") -> Iterator[str]:
        return (indent + line for step in steps for line in self._lines(step))

    def _lines(self, step: Step) -> Iterator[str]:
        if isinstance(step, Check):
            yield f"check {self._name(step.flag)}"
        elif isinstance(step, Let):
            yield f"{step.name} = {step.function}{step.operands}"
        elif isinstance(step, If):
            test = step.condition
            yield f"if {self._name(test)}:" if isinstance(test, Buffer) else f"if {test} >= 0:"
            yield from (*self.block(step.then), "else:", *self.block(step.otherwise))
        elif isinstance(step, Sort):
            names = f"{self._name(step.positions)} = {self._name(step.keys)}"
            yield f"{'parallel ' * step.is_parallel}{step.method} {step.count} of [{step.rows}, {step.length}]: {names}"
        elif isinstance(step, For):
            yield f"{'parallel ' * step.is_parallel}for {step.start} in range(0, {step.extent}, {step.step}):"
            yield from self.block(step.body)
        else:
            assert isinstance(step, Loop), "a recurrence is scheduled as loops"
            yield f"{'parallel ' * step.is_parallel}{headline(step)}:"
            yield from (f"    {line}" for line in self._body(step))

    def _body(self, loop: Loop) -> Iterator[str]:
        for position, instr in enumerate(loop.body):
            operands = [*(f"%{arg}" for arg in instr.args), *map(self._place, instr.accesses)]
            yield f"%{position} = {instr.op}.{instr.dtype} {', '.join(operands)}".rstrip()
        for store in loop.stores:
            how = store.combine or ("" if store.shift is None else f"at %{store.shift} {'add' * store.adds}")
            yield f"{self._place(store.access)} {how}= %{store.value}"

    def _name(self, buffer: Buffer) -> str:
        return self._names.setdefault(buffer, f"{buffer.role}{len(self._names) + 1}")

    def _place(self, access: Access) -> str:
        name = self._name(access.buffer) if access.buffer else ""
        return f"{name}[{access.offset}; {', '.join(map(str, access.strides))}]"
