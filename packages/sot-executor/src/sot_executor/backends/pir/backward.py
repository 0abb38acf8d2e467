"""The backward pass of a program, as a program of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from paddle.autograd import ir_backward
from paddle.base import core

from sot_executor.backends.pir.static_mode import Executable, Program, Value, building, placeholder

SEED = "seed"  # names the gradient of the result among the backward program's inputs


class Backward:
    """Made while the forward program is being built, which it leaves as it was. `named` has the values that have names.

    Attributes:
        saved: The forward program's values that `run` takes, by name.
        read: The names of those whose data it reads, and not only their shapes.
        run: Gives the gradient of each source.
    """

    def __init__(self, forward: Program, root: Value, sources: Sequence[Value], named: Mapping[str, Value]) -> None:
        self.saved: dict[str, Value] = {}
        self.read: set[str] = set()
        self._names = {value.id: name for name, value in named.items()}
        self._mapping, self._copied = core.pir.IrMapping(), set[int]()
        count = len(forward.global_block().ops)
        gradients = ir_backward.grad([root], list(sources), [placeholder(SEED, root.shape, root.dtype)])
        added = forward.global_block().ops[count:]
        with building() as program:
            for op in added:
                self._copy(op)
            found = {f"gradient{at}": self._mapping.look_up(value) for at, value in enumerate(gradients)}
            self.run = Executable.giving(program, found)
        for op in reversed(added):
            op.erase()

    def _copy(self, op: Any) -> None:
        for value in op.operands_source():
            if value.initialized() and (producer := value.get_defining_op()).id() not in self._copied:
                if value.is_combine():  # a list of tensors cannot be an input
                    self._copy(producer)
                else:
                    self._save(value)
            if value.initialized() and not op.name().startswith("builtin.") and not op.is_no_need_buffer(value):
                parts = producer.operands_source() if value.is_combine() else [value]
                self.read.update(self._names[x.id] for x in parts if self._names.get(x.id) in self.saved)
        op.clone(self._mapping, core.pir.CloneOptions(False, True, True))
        self._copied.add(op.id())

    def _save(self, value: Value) -> None:
        name = self._names.setdefault(value.id, f"saved{len(self.saved)}")
        if name not in self.saved:
            self.saved[name] = value
            self._mapping.add(value, placeholder(name, value.shape, value.dtype))
