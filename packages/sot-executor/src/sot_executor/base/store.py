"""What one process leaves for the next, in the folder of compiled code. Without `sot-kernels` nothing is kept."""

from __future__ import annotations

import functools
import importlib.util
import logging
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import paddle

import sot_env

if TYPE_CHECKING:
    from sot_kernels.runtime.disk_cache import DiskCache
    from sot_kernels.runtime.sources import Sources

_IMPORTED_AT = time.time_ns()
_unwritable: set[Path] = set()


def read(key: str) -> bytes | None:
    """What was last written for this key, by the same source of sot, with the same Paddle and Python."""
    return disk_cache().read(_salted(key)) if _sources() else None


def write(key: str, payload: bytes) -> None:
    if _sources() and all(package.are_unchanged() for package in _sources()):
        disk_cache().write(_salted(key), payload)


def disk_cache() -> DiskCache:
    return _cache_in(sot_env.settings().cache_dir)


@functools.cache  # each remembers when its folder was last trimmed
def _cache_in(folder: Path) -> DiskCache:
    from sot_kernels.runtime.disk_cache import DiskCache

    return DiskCache(folder, on_failure=functools.partial(_warn, folder))


def _warn(folder: Path, error: OSError) -> None:
    """Through `logging`, since a warning that the user has made an error would fail a call."""
    if folder not in _unwritable:
        _unwritable.add(folder)
        logging.getLogger("sot").warning(
            "sot cannot write to its cache %s (%s), so each process compiles again. SOT_CACHE_DIR names another.",
            folder,
            error.strerror or error,
        )


@functools.cache
def _sources() -> tuple[Sources, ...]:
    if importlib.util.find_spec("sot_kernels") is None:
        return ()
    from sot_kernels.runtime.sources import COMPILER, Sources

    return COMPILER, Sources(Path(__file__).parents[1], _IMPORTED_AT)


def _salted(key: str) -> str:
    digests = (package.digest for package in _sources())
    return " ".join([*digests, paddle.version.full_version, paddle.version.commit, sys.version, key])
