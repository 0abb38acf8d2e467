"""Where the backend keeps compiled code between processes."""

import functools
from contextlib import AbstractContextManager

import sot_env
from sot_kernels import DiskCache

_cache_at = functools.cache(DiskCache)  # each remembers when its folder was last trimmed


def disk_cache() -> AbstractContextManager[None]:
    """Whatever is compiled in the block goes through the folder that the settings name."""
    return _cache_at(sot_env.settings().cache_dir).in_use()
