"""The work on a program's data that is done once: folding, packing, and computing what depends on nothing else."""

from __future__ import annotations

from collections.abc import Callable

from sot_kernels.ir.primitives import Array
from sot_kernels.ir.program import Program
from sot_kernels.schedule.conv_methods import choose_layouts
from sot_kernels.target import Target
from sot_kernels.transforms.constant_products import pack_constant_matrices
from sot_kernels.transforms.hoisting import hoist
from sot_kernels.transforms.packed import read_packed

# Rewrites that may spend any effort on a constant operand, since `hoist` comes after them.
PREPARATIONS: list[Callable[[Program, Target], Program]] = [
    choose_layouts,
    lambda program, _: read_packed(program),
    lambda program, _: pack_constant_matrices(program),
]


def prepare(program: Program, target: Target) -> Program:
    for preparation in PREPARATIONS:
        program = preparation(program, target)
    return program


def separate(program: Program) -> tuple[Program, list[Array]]:
    """A program without data, and the arrays to give it after its own arguments."""
    return hoist(read_packed(program)) if any(value.op == "data" for value in program.body) else (program, [])


def fold(program: Program, target: Target) -> tuple[Program, list[Array]]:
    return separate(prepare(program, target))
