"""Compiled code in files, shared between processes. Whatever goes wrong here costs a recompile and nothing else."""

from __future__ import annotations

import errno
import hashlib
import os
import re
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

_SUFFIX = ".sot-kernel"
# An entry, or the draft of one. The folder may hold anything else, and that is left alone.
_OWN_NAME = re.compile(rf"[0-9a-f]{{64}}(\.\w+)?{re.escape(_SUFFIX)}")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_SLACK = 8  # the folder is measured each time this fraction of the limit has been written

_in_use: ContextVar[DiskCache | None] = ContextVar("disk cache", default=None)


class DiskCache:
    """At most about `limit` bytes of compiled code in `folder`. The least recently used goes first.

    `on_failure` is told whenever an entry cannot be written.
    """

    def __init__(
        self, folder: Path, limit: int = 256 << 20, on_failure: Callable[[OSError], None] = lambda _: None
    ) -> None:
        self.folder, self.limit, self._on_failure = folder, limit, on_failure
        self._allowance = 0  # bytes that may be written before the next trim

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """What this thread or task compiles in the block is looked up here, and kept here."""
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)

    def usage(self) -> tuple[int, int]:
        """The number of files, and their bytes."""
        files = self._files()
        return len(files), sum(size for _, size, _ in files)

    def clear(self) -> None:
        """Delete the cache's own files. Raises `OSError` if one of them cannot be deleted."""
        for _, _, name in self._files():
            (self.folder / name).unlink(missing_ok=True)

    def prune(self, seconds: float) -> None:
        """Like `clear`, for the files that have not been used for this long."""
        for used, _, name in self._files():
            if used < time.time_ns() - seconds * 1e9:
                (self.folder / name).unlink(missing_ok=True)

    def read(self, key: str) -> bytes | None:
        """What any process last wrote for this key, which must say all that the payload depends on."""
        with suppress(OSError):
            return self._read(_name_of(key))
        return None

    def write(self, key: str, payload: bytes) -> None:
        try:
            self._write(_name_of(key), payload)
        except OSError as error:
            self._on_failure(error)

    def fetch(self, key: str, produce: Callable[[], bytes]) -> bytes:
        if (payload := self.read(key)) is None:
            self.write(key, payload := produce())
        return payload

    def _read(self, name: str) -> bytes | None:
        if not _is_private(self.folder.stat()):
            return None
        # Without blocking, in case the name is a pipe's. The open file is judged too, since the folder can be swapped.
        with open(self.folder / f"{name}{_SUFFIX}", "rb", opener=_open_without_blocking) as file:
            status = os.fstat(file.fileno())
            if not (stat.S_ISREG(status.st_mode) and _is_private(status) and status.st_size <= self.limit):
                return None
            checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
            with suppress(OSError):  # a read-only cache still serves
                os.utime(file.fileno())
        return payload if checksum == _checksum(name, payload) else None

    def _write(self, name: str, payload: bytes) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(self.folder.stat()):
            raise PermissionError(errno.EPERM, "it belongs to another user, or others can write to it")
        descriptor, draft = tempfile.mkstemp(_SUFFIX, f"{name}.", self.folder)
        try:
            # No fsync: the checksum exposes a file that a crash has left incomplete.
            with os.fdopen(descriptor, "wb") as file:
                self._allowance -= file.write(_checksum(name, payload) + payload)
            Path(draft).replace(self.folder / f"{name}{_SUFFIX}")
        finally:
            Path(draft).unlink(missing_ok=True)
        if self._allowance < 0:
            self._trim()

    def _trim(self) -> None:
        """Make room for the next allowance."""
        self._allowance = self.limit // _SLACK
        total = self._allowance
        for _, size, name in sorted(self._files(), reverse=True):
            total += size
            if total > self.limit:
                (self.folder / name).unlink(missing_ok=True)

    def _files(self) -> list[tuple[int, int, str]]:
        """The time, size and name of each. There can be tens of thousands, so nothing more is kept."""
        files = []
        with suppress(OSError), os.scandir(self.folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # another process is trimming too
                    if _OWN_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        status = entry.stat(follow_symlinks=False)
                        files.append((status.st_mtime_ns, status.st_size, entry.name))
        return files


def in_use() -> DiskCache | None:
    return _in_use.get()


def read(key: str) -> bytes | None:
    """From the cache that is in use, if there is one."""
    return cache.read(key) if (cache := _in_use.get()) else None


def write(key: str, payload: bytes) -> None:
    if cache := _in_use.get():
        cache.write(key, payload)


def _name_of(key: str) -> str:
    return hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()


def _checksum(name: str, payload: bytes) -> bytes:
    """It covers the name, so that a sound entry under another's name is refused."""
    return hashlib.sha256(name.encode() + payload).digest()


def _is_private(status: os.stat_result) -> bool:
    """Loading code is running it, so nobody else may have written it. Windows does not tell, and gets no cache."""
    return os.name == "posix" and status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _open_without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)
