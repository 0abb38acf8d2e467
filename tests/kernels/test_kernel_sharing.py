"""Loops and products that differ only in their sizes share code, and each still sums in its own order."""

import numpy as np
import pytest

from sot_kernels import Program, Target, compile_program, dim, ops, param
from sot_kernels.codegen.calls import as_general_call
from sot_kernels.codegen.kernels import emit_kernel
from sot_kernels.compiler import plan
from sot_kernels.ir.sizes import remainder
from sot_kernels.loops.steps import Loop

HOST = Target.host()
BODIES = {
    "rows": lambda x: ops.reduce("add", x * x, [1]),
    "columns": lambda x: ops.reduce("add", x, [0]),
    "all": lambda x: ops.reduce("add", x, [0, 1]),
    "map": lambda x: ops.apply("exp", x) - ops.reduce("max", x, [1]),
    "transposition": lambda x: ops.transpose(x, (1, 0)),
    "product": lambda x: ops.apply("tanh", x @ ops.transpose(x, (1, 0))),
}


def program_of(body, shape):
    x = param("float32", shape)
    return Program([x], [body(x)])


def kernels(program):
    return [as_general_call(loop, HOST).kernel for loop in plan(program)]


@pytest.mark.parametrize("name", ["rows", "all", "map", "transposition"])
def test_loops_of_other_sizes_share_their_kernels(name):
    assert kernels(program_of(BODIES[name], (64, 128))) == kernels(program_of(BODIES[name], (128, 192)))


def test_products_of_other_sizes_share_their_epilogue():
    def epilogues(depth, width):
        x, w = param("float32", (48, depth)), param("float32", (depth, width))
        (product,) = kernels(Program([x, w], [ops.apply("tanh", x @ w)]))
        return {x for x in emit_kernel(product, HOST)[1] if isinstance(x, Loop) and len(x.body) > 1}

    assert epilogues(32, 128) == epilogues(40, 192) != set()


@pytest.mark.parametrize("shape", [(3, 5), (70, 3), (12, 100), (17, 64), (40, 333), (300, 129)])
@pytest.mark.parametrize("name", BODIES)
def test_a_shared_kernel_gives_the_bits_of_one_for_the_exact_sizes(general_kernels, name, shape):
    program, x = program_of(BODIES[name], shape), np.random.default_rng(0).normal(size=shape).astype("float32")
    with general_kernels():
        (shared,) = compile_program(program)(x)
    np.testing.assert_array_equal(compile_program(program)(x)[0], shared)


def test_a_remainder_is_known_only_if_no_name_can_change_it():
    n = dim("n")
    assert [remainder(size, 8) for size in (21, 32 * n, 16 * n * n + 8 * n + 11, 4 * n, n + 8)] == [5, 0, 3, None, None]
