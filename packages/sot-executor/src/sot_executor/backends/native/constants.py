"""Giving a program the constants that its frozen weights were folded and packed into."""

from __future__ import annotations

from collections.abc import Sequence

from sot_executor.backends.native.binding import Bound, bind_program
from sot_executor.graph.ir import Layout
from sot_executor.weights.stored import as_tensor
from sot_kernels import Program, Target
from sot_kernels.constants import fold
from sot_kernels.transforms.branches import merge_branches


def bind_with_constants(program: Program, numbers: int, layouts: Sequence[Layout]) -> Bound:
    program, arrays = fold(merge_branches(program), Target.host())
    call, constants = bind_program(program, numbers, layouts), tuple(map(as_tensor, arrays))
    return (lambda *args: call(*args, *constants)) if constants else call
