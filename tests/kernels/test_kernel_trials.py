"""Instructions that this machine may lack: they are generated, emulated, and chosen only after a trial."""

import ctypes
import os
import signal
from dataclasses import replace

import numpy as np
import pytest

from sot_kernels import PackedMatrix, Packing, Program, Target, compile_program, evaluate, ops, param, trials
from sot_kernels import target as targets
from sot_kernels.codegen.emitter import Function
from sot_kernels.codegen.matrix_tiles import MatrixTile
from sot_kernels.codegen.packed_tiles import PackedTile, recast
from sot_kernels.codegen.rounding import RoundingTile
from sot_kernels.runtime import binary
from sot_kernels.runtime.jit import Code, assembly
from sot_kernels.runtime.workers import Worker
from sot_kernels.schedule import instructions
from sot_kernels.schedule.instructions import INSTRUCTIONS, available, best_instruction

HOST = Target.host()
NAMED = {instruction.name: instruction for instruction in INSTRUCTIONS}
ARM = Target("aarch64-unknown-linux-gnu", "generic", "+neon,+dotprod,+bf16")
AMX = Target(
    "x86_64-unknown-linux-gnu", "x86-64", "+amx-tile,+amx-int8,+amx-bf16,+avx512f,+avx512bw,+avx512vnni,+avx512bf16"
)


@pytest.mark.parametrize(
    ("name", "precision", "machine", "otherwise"),
    [
        ("sdot", "int4", ARM, "bytes"),
        ("bfdot", "bfloat16", ARM, "fma"),
        ("tdpbsud", "int8", AMX, "vpdpbusd512"),
        ("tdpbf16ps", "bfloat16", AMX, "vdpbf16ps"),
    ],
)
def test_an_untried_instruction_is_generated_but_not_chosen(name, precision, machine, otherwise):
    instruction, packing = NAMED[name], Packing(precision, 64, 64)
    tile = MatrixTile(instruction, 4) if machine is AMX else PackedTile(precision, instruction, 2, 4)
    assert f"\t{name}\t" in assembly(tile.emit(machine), machine)
    assert "call" not in assembly(RoundingTile(instruction).emit(machine), machine)
    assert best_instruction(machine, packing, matrices=True).name == otherwise
    assert best_instruction(replace(machine, trusted=(name,)), packing, matrices=True) is instruction


class MatrixUnit:
    """Intel's tile registers, as its manual describes them."""

    def __init__(self):
        self.tiles, self.products = None, 0

    def ldtilecfg(self, address):
        configuration = np.frombuffer(ctypes.string_at(address, 64), "uint8")
        assert configuration[0] == 1 and not configuration[np.r_[1:16, 32:48, 56:64]].any()
        shapes = list(zip(configuration[48:56], configuration[16:32].view("uint16"), strict=True))
        assert all(0 < rows <= 16 and 0 < width <= 64 for rows, width in shapes)
        self.tiles = [np.zeros(shape, "uint8") for shape in shapes]

    def tilerelease(self):
        self.tiles = None

    def tilezero(self, register):
        self.tiles[register][...] = 0

    def tileloadd64(self, register, address, stride):
        for number, row in enumerate(self.tiles[register]):
            ctypes.memmove(row.ctypes.data, address + number * stride, len(row))

    def tilestored64(self, register, address, stride):
        for number, row in enumerate(self.tiles[register]):
            ctypes.memmove(address + number * stride, row.ctypes.data, len(row))

    def tdpbsud(self, sums, left, right):
        self._add(sums, self.tiles[left].view("int8").astype("int32"), self.tiles[right].astype("int32"))

    def tdpbf16ps(self, sums, *factors):
        self._add(sums, *((self.tiles[x].view("uint16").astype("uint32") << 16).view("float32") for x in factors))

    def _add(self, sums, left, right):
        self.products += 1
        totals = self.tiles[sums].view(left.dtype)
        totals += np.einsum("mkj,knj->mn", left.reshape(len(left), len(right), -1), right.reshape(len(right), 16, -1))

    def functions(self):
        byte, word = ctypes.c_int8, ctypes.c_int64
        kinds = {"ldtilecfg": [word], "tilerelease": [], "tilezero": [byte]}
        kinds |= dict.fromkeys(["tileloadd64", "tilestored64"], (byte, word, word))
        kinds |= dict.fromkeys(["tdpbsud", "tdpbf16ps"], (byte,) * 3)
        callbacks = {name: ctypes.CFUNCTYPE(None, *types)(getattr(self, name)) for name, types in kinds.items()}
        return {name: Code(ctypes.cast(f, ctypes.c_void_p).value, (f,)) for name, f in callbacks.items()}


def pretend(monkeypatch, name):
    """This processor has the instruction. Under another name, it shares no compiled code with the real one."""
    instruction = replace(NAMED[name], name=f"emulated_{name}", features="")
    monkeypatch.setattr(instructions, "INSTRUCTIONS", (instruction, *INSTRUCTIONS))
    return instruction


@pytest.mark.parametrize(("name", "needs"), [("tdpbsud", "vpdpbusd512"), ("tdpbf16ps", "vdpbf16ps")])
def test_products_are_right_on_an_emulated_matrix_unit(name, needs, monkeypatch, fenced):
    if NAMED[needs] not in available(HOST):
        pytest.skip("few rows need the vector instructions that come with a matrix unit")
    unit, call, pool, instruction = MatrixUnit(), Function.call, binary.pool_functions(), pretend(monkeypatch, name)
    functions = unit.functions()
    renamed = {f"llvm.x86.{name}": name for name in functions}
    monkeypatch.setattr(Function, "call", lambda fn, f, *args, **more: call(fn, renamed.get(f, f), *args, **more))
    monkeypatch.setattr(binary, "pool_functions", lambda: pool | functions)
    assert trials.is_right(instruction, HOST)
    assert unit.products
    assert unit.tiles is None

    random = np.random.default_rng(0)
    matrix = PackedMatrix.pack(
        random.standard_normal((130, 70), "float32"), "int4" if name == "tdpbsud" else "bfloat16"
    )
    x, words = param("float32", (21, 130)), param("int32", matrix.packing.words)
    program = Program([x, words], [ops.packed_matmul(x, words, matrix.packing)])
    arrays = random.standard_normal((21, 130), "float32"), fenced(matrix.words, True)
    run = compile_program(program, replace(HOST, trusted=(instruction.name,)))
    np.testing.assert_allclose(run(*arrays)[0], evaluate(program, *arrays)[0], atol=1e-3)


def test_products_are_right_with_an_emulated_signed_dot_product(monkeypatch):
    call, instruction = Function.call, pretend(monkeypatch, "sdot")

    def emulating(fn, callee, kind, *args, **more):
        if callee != f"llvm.{instruction.intrinsics[0]}":
            return call(fn, callee, kind, *args, **more)
        a, b = (recast(x, "i32") for x in args[1:])
        return sum(((a << bit >> 24) * (b << bit >> 24) for bit in range(0, 32, 8)), args[0])

    monkeypatch.setattr(Function, "call", emulating)
    assert trials.is_right(instruction, Target(HOST.triple, "x86-64" if HOST.is_x86 else "generic", ""))


class Crashing(Worker):
    def call(self, function, *args):
        return super().call(os.kill, self._process.pid, signal.SIGKILL)


@pytest.mark.parametrize(("worker", "passes"), [(Worker, True), (Crashing, False)])
def test_only_an_instruction_that_passes_its_trial_is_trusted(worker, passes, monkeypatch):
    """The worker has the real table of instructions, so one that this processor has stands in for an untried one."""
    real = best_instruction(HOST, Packing("int8", 1, 1))
    if real.form == "pairs":
        pytest.skip("this instruction rounds activations more coarsely than the evaluator")
    monkeypatch.setattr(trials, "available", lambda _: [replace(real, needs_trial=True)])
    monkeypatch.setattr(trials, "Worker", worker)
    monkeypatch.setattr(targets, "_trusted", set())
    trials.try_instructions.__wrapped__("int8")
    assert Target.host().trusted == ((real.name,) if passes else ())


def test_a_wrong_instruction_fails_its_trial(monkeypatch):
    wrong = replace(best_instruction(HOST, Packing("int8", 1, 1)), name="wrong")
    wrong = replace(wrong, is_signed=not wrong.is_signed, form="bytes" if wrong.form == "pairs" else wrong.form)
    monkeypatch.setattr(instructions, "INSTRUCTIONS", (wrong,))
    assert not trials.is_right(wrong, HOST)
