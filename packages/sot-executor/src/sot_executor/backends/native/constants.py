"""Giving a program the constants that its frozen weights were folded and packed into."""

from __future__ import annotations

from collections.abc import Sequence

from sot_executor.backends.native.binding import Bound, bind_program
from sot_executor.graph.ir import Layout
from sot_kernels import Program, Target
from sot_kernels.constants import prepare
from sot_kernels.transforms.branches import merge_branches


def bind_with_constants(program: Program, numbers: int, layouts: Sequence[Layout]) -> Bound:
    return bind_program(prepare(merge_branches(program), Target.host()), numbers, layouts)
