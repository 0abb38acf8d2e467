"""LLVM text to object code, and object code into this process."""

from __future__ import annotations

import ctypes
import enum
import functools
import hashlib
import itertools
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import llvmlite
import llvmlite.binding as llvm

from sot_kernels.runtime import disk_cache
from sot_kernels.runtime.sources import COMPILER
from sot_kernels.target import Target

if TYPE_CHECKING:  # a worker has no use for NumPy
    from sot_kernels.codegen.emitter import Function

_NAME_LENGTH = 32  # an object begins with its name
_CONSTANTS, _CODE = "constants.", "code."  # before that name: symbols in each of its two parts
# LLVM keeps a record of each library that a linker has ever had, and searches them all. So linkers are replaced.
_LIBRARIES_PER_LINKER = 128
_serials = itertools.count()
_LIBC = ctypes.CDLL(None)

# Held across a fork, so that no child inherits LLVM in the middle of another thread's work.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Effort(enum.IntEnum):
    """LLVM's level of optimisation. It changes no result."""

    PLAIN = 1
    # Loop strength reduction and a second pass of instruction scheduling take two fifths of LLVM's time, and gain
    # nothing but in a loop that is bound by arithmetic, as a tile's is.
    TUNED = 2


@dataclass(frozen=True, eq=False)
class Code:
    """An address, and the objects that keep it valid."""

    address: int
    owners: tuple[object, ...] = ()

    def forever(self) -> Code:
        """Never unload this, not even at exit: other libraries may hold the address."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        return self


def link(function: Function, target: Target, imports: Mapping[str, Code] | None = None) -> Code:
    """Compile one function, or find it on disk, and load it."""
    text = function.text("entry")
    produce, cache = functools.partial(object_code, {"entry": text}, Effort.TUNED, target), disk_cache.in_use()
    code = cache.fetch(key_of(text, target), produce) if cache else produce()
    return load([code], ["entry"], imports or {})["entry"]


def load(objects: Sequence[bytes], wanted: Sequence[str], imports: Mapping[str, Code]) -> dict[str, Code]:
    """Link objects as one library. What `imports` lacks is looked up in the process."""
    builder, names = llvm.JITLibraryBuilder(), [code[:_NAME_LENGTH].decode() for code in objects]
    for name, code in zip(names, objects, strict=True):
        builder.add_object_img(code[_NAME_LENGTH:]).export_symbol(_CONSTANTS + name).export_symbol(_CODE + name)
    for symbol in wanted:
        builder.export_symbol(symbol)
    for name, imported in imports.items():
        builder.import_symbol(name, imported.address)
    with _lock:
        serial = next(_serials)
        linker = _linker(serial // _LIBRARIES_PER_LINKER)
        library = builder.add_current_process().link(linker, f"sot{serial}")
    owner = Code(0, tuple(imports.values()))
    weakref.finalize(owner, _unload, [library, linker]).atexit = False
    for name in names:
        _merge_mappings(library[_CONSTANTS + name], library[_CODE + name])
    return {symbol: Code(library[symbol], (owner,)) for symbol in wanted}


def _unload(owned: list[Any]) -> None:
    with _lock:
        owned.clear()


def _merge_mappings(constants: int, entry: int) -> None:
    """Give an object's constants, which lie just before its code, the same protection. It has no variables.

    Linux then joins neighbouring objects into one mapping. It allows a process 65,530, and LLVM aborts without one.
    """
    if sys.platform == "linux" and constants < entry:
        start = constants - constants % mmap.PAGESIZE
        _LIBC.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(entry - start), mmap.PROT_READ | mmap.PROT_EXEC)


def key_of(content: str, target: Target) -> str:
    """For the disk cache: `content`, and all else that the code for it depends on."""
    return f"{COMPILER.digest} {llvmlite.__version__} {llvm.llvm_version_info} {target}\n{content}"


def object_code(functions: Mapping[str, str], effort: Effort, target: Target) -> bytes:
    """For some texts, given by their symbols. It holds no address of this process, and any target of LLVM's will do."""
    symbols, texts = zip(*functions.items(), strict=True)
    name = hashlib.sha256("".join(texts).encode()).hexdigest()[:_NAME_LENGTH]
    marks = f"@{_CONSTANTS}{name} = constant i8 0\n@{_CODE}{name} = alias i8, ptr @{symbols[0]}\n"
    with _lock:
        module = _optimised([marks + texts[0], *texts[1:]], target)
        try:
            llvm.set_option("sot", f"-disable-lsr={effort < Effort.TUNED}")  # it has no switch for one function
            return name.encode() + bytes(_machine(target, effort).emit_object(module))
        finally:
            llvm.set_option("sot", "-disable-lsr=false")


def assembly(function: Function, target: Target) -> str:
    with _lock:
        return str(_machine(target, Effort.TUNED).emit_assembly(_optimised([function.text("entry")], target)))


def _optimised(texts: Sequence[str], target: Target) -> Any:
    machine, context = _machine(target, Effort.TUNED), llvm.create_context()
    module, *others = (llvm.parse_assembly(text, context) for text in texts)
    for other in others:
        module.link_in(other)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The code is already vectorised, unrolled and hoisted, so the standard pipeline would only cost time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
    return module


@functools.cache
def _machine(target: Target, effort: Effort) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=effort, reloc="pic", codemodel="small")


@functools.lru_cache(1)
def _linker(_generation: int) -> Any:
    _machine(Target.host(), Effort.TUNED)
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
