"""Object code as a function of Paddle tensors. This imports none of the compiler's passes."""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from sot_executor.backends.native.threads import paddle_team
from sot_executor.paddle_abi import tensors
from sot_executor.paddle_abi.tensors import Bound, Operand
from sot_kernels.runtime.binary import Binary, Entries


class Signature(NamedTuple):
    """What `tensors.bind` needs to know about a program."""

    scalars: tuple[int, int]
    tensors: list[Operand]
    outputs: list[Operand]
    must_run: bool
    name: str


class Later:
    """A region that is being compiled in the background. It is called only once that is done."""

    call: Bound

    def __call__(self, *args: Any) -> tuple[Any, ...] | None:
        return self.call(*args)


recipes: WeakKeyDictionary[Bound, tuple[str, Signature]] = WeakKeyDictionary()  # with the key of each one's binary


def load(binary: Binary, signature: Signature) -> Bound:
    call = bind(binary, binary.load(paddle_team()), signature)
    if binary.key:
        recipes[call] = binary.key, signature
    return call


def bind(binary: Binary, entries: Entries, signature: Signature) -> Bound:
    functions = [function.address if function else 0 for function in entries]
    return tensors.bind(functions=functions, owner=entries, measured=binary.measured, **signature._asdict())
