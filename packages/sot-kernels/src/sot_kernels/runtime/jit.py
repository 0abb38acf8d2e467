"""LLVM text to object code, and object code into this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from sot_kernels.codegen.emitter import Function
from sot_kernels.runtime.disk_cache import remembered
from sot_kernels.target import Target

_ENTRY, _CONSTANTS = "entry", "constants"
# LLVM keeps a record of each library that a linker has ever had, and searches them all. So linkers are replaced.
_LIBRARIES_PER_LINKER = 128
_serials = itertools.count()
_LIBC = ctypes.CDLL(None)

# Held across a fork, so that no child inherits LLVM in the middle of another thread's work.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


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
    """Compile a function, or find it on disk, and load it. Names that `imports` lacks are looked up in the process."""
    imports = imports or {}
    image = remembered(f"{target}\n{function.text(_ENTRY)}", lambda: object_code(function, target))
    with _lock:
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        for name, code in imports.items():
            builder.import_symbol(name, code.address)
        serial = next(_serials)
        linker = _linker(serial // _LIBRARIES_PER_LINKER)
        library = builder.export_symbol(_ENTRY).export_symbol(_CONSTANTS).link(linker, f"sot{serial}")
    loaded = Code(library[_ENTRY], tuple(imports.values()))
    weakref.finalize(loaded, _unload, [library, linker]).atexit = False
    _merge_mappings(library[_CONSTANTS], library[_ENTRY])
    return loaded


def _unload(owned: list[Any]) -> None:
    with _lock:
        owned.clear()


def _merge_mappings(constants: int, entry: int) -> None:
    """Give a library's constants, which lie just before its code, the same protection. It has no variables.

    Linux then joins neighbouring libraries into one mapping. It allows a process 65,530, and LLVM aborts without one.
    """
    if sys.platform == "linux" and constants < entry:
        start = constants - constants % mmap.PAGESIZE
        _LIBC.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(entry - start), mmap.PROT_READ | mmap.PROT_EXEC)


def object_code(function: Function, target: Target) -> bytes:
    """Relocatable code that holds no address of this process, for any target that LLVM knows."""
    with _lock:
        return bytes(_machine(target).emit_object(_optimised(function, target)))


def assembly(function: Function, target: Target) -> str:
    with _lock:
        return str(_machine(target).emit_assembly(_optimised(function, target)))


def _optimised(function: Function, target: Target) -> Any:
    machine = _machine(target)
    module = llvm.parse_assembly(f"@{_CONSTANTS} = constant i8 0\n{function.text(_ENTRY)}", llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The code is already vectorised, unrolled and hoisted, so the standard pipeline would only cost time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
    return module


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


@functools.lru_cache(1)
def _linker(_generation: int) -> Any:
    _machine(Target.host())
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
