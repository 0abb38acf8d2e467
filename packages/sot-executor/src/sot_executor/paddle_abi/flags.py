"""The flags that change what Paddle's ops do."""

from __future__ import annotations

import ctypes
import struct
from functools import partial

from paddle.base import core

from sot_executor.paddle_abi import _native
from sot_executor.paddle_abi.symbols import exported

# With one of these, Paddle checks, counts or logs each op as it runs, and any op may raise.
_INSPECTING = """
    check_nan_inf low_precision_op_list print_kernel_run_info tensor_md5_checksum_output_path dump_api_python_stack_path
    dump_api_and_gradnode_python_stack_dir
    """.split()
# With one of these, ops run other kernels, whose values, strides or sharing of memory may differ.
_CHOOSING_KERNELS = """
    use_stride_kernel use_stride_compute_kernel force_stride_compute_contig_out use_accuracy_compatible_kernel
    use_onednn use_mkldnn share_tensor_for_grad_tensor_holder
    """.split()

_VALUES = core.globals()  # `get_flags` makes a call that unbalances the stack of cProfile
_NAMES = [flag for name in (*_INSPECTING, *_CHOOSING_KERNELS) if (flag := f"FLAGS_{name}") in _VALUES]
_DEFAULTS = [_VALUES.get_default(flag) for flag in _NAMES]
_INSPECTING_BITS = sum(1 << at for at, flag in enumerate(_NAMES) if flag.removeprefix("FLAGS_") in _INSPECTING)


def _row(flag: str, default: bool | int | str) -> bytes | None:
    """For `changed_words`: the address of the word that holds a flag, a mask of its bits, and their usual value."""
    is_text = isinstance(default, str)  # then it is empty, and libstdc++ keeps its length in the second word
    symbol = exported(f"_ZN12paddle_flags{len(flag)}{flag}{'B5cxx11' * is_text}E")
    if symbol is None:
        return None
    word, byte = divmod(ctypes.addressof(symbol) + 8 * is_text, 8)
    mask = 2 ** {bool: 8, int: 32, str: 64}[type(default)] - 1
    return struct.pack("3Q", 8 * word, mask << 8 * byte, (int(default or 0) & mask) << 8 * byte)


def _changed_flags() -> int:
    return sum(1 << at for at, flag in enumerate(_NAMES) if _VALUES[flag] != _DEFAULTS[at])


# A bit for each flag that lacks its default. Every cache hit asks, and Python takes an op's time to read one flag.
_ROWS = [*map(_row, _NAMES, _DEFAULTS)]
changed_flags = partial(_native.changed_words, b"".join(filter(None, _ROWS))) if all(_ROWS) else _changed_flags


def inspects_ops() -> bool:
    return bool(changed_flags() & _INSPECTING_BITS)
