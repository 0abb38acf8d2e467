"""Processes that compile on the other cores. They import nothing of their host, not even its main module."""

from __future__ import annotations

import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sot_kernels.runtime.sources import COMPILER

_START = (  # it loads LLVM at once, since its first task may come much later
    "import sys; sys.path[:] = sys.argv[3:]\n"
    "from sot_kernels.runtime import jit, workers; workers.serve(*sys.argv[1:3])"
)
_HEADER = 8  # bytes: the length of a message
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)  # the host may not ignore SIGPIPE
_WATCH_SECONDS = 0.2


def spare_cores() -> int:
    return (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1) - 1


class Worker:
    """Calls functions in another process, in order. Once anything has gone wrong it gives no more results.

    Making one raises `OSError` if this process can open no more files.
    """

    def __init__(self) -> None:
        self._outgoing, self._incoming = bytearray(), bytearray()
        self._process: subprocess.Popen[bytes] | None = None
        self._socket, theirs = socket.socketpair()
        with theirs, suppress(OSError, ValueError, subprocess.SubprocessError):
            theirs.setblocking(True)  # whatever the host has given `socket.setdefaulttimeout`
            if command := _command():
                quiet = subprocess.DEVNULL
                self._process = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=quiet, stderr=quiet, start_new_session=True
                )

    def submit(self, function: Callable[..., object], *args: object) -> None:
        self._outgoing += _message((function, args))

    def poll(self) -> list[Any]:
        """The results that have come since the last time. It never waits."""
        self._socket.setblocking(False)
        with suppress(OSError):
            while self._outgoing:
                del self._outgoing[: self._socket.send(self._outgoing, _NO_SIGNAL)]
        with suppress(OSError):
            while received := self._socket.recv(1 << 20):
                self._incoming += received
        results = []
        while (end := _HEADER + int.from_bytes(self._incoming[:_HEADER])) <= len(self._incoming):
            results.append(pickle.loads(self._incoming[_HEADER:end]))
            del self._incoming[:end]
        return results

    def call(self, function: Callable[..., object], *args: object) -> Any:
        """Waits for the result, with nothing else under way. Raises `OSError` if the process has failed."""
        self._socket.setblocking(True)
        self._socket.sendall(_message((function, args)), _NO_SIGNAL)
        return _receive(self._socket)

    def close(self) -> None:
        self._socket.close()
        if self._process:
            self._process.kill()
            self._process.wait()


def serve(parent: str, digest: str) -> None:
    """A worker's main function. An error ends the process, and its parent meets that error when it does the work."""
    threading.Thread(target=_die_with, args=(int(parent),), daemon=True).start()
    connection = socket.socket(fileno=0)
    while digest == COMPILER.digest:
        function, args = _receive(connection)
        connection.sendall(_message(function(*args)))


def _die_with(parent: int) -> None:
    """The socket does not tell: a fork of the parent may hold it open."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


def _command() -> list[str] | None:
    """None where Python is embedded in another program, which must not be started again."""
    if os.name != "posix" or hasattr(sys, "frozen") or not Path(sys.executable or "").name.startswith("python"):
        return None
    options = ["-S", "-P", *["-B"] * sys.dont_write_bytecode]
    options += [f"-Xpycache_prefix={sys.pycache_prefix}"] if sys.pycache_prefix else []
    folders = [str(Path(__file__).parents[2]), *map(str, filter(None, sys.path))]
    return [sys.executable, *options, "-c", _START, str(os.getpid()), COMPILER.digest, *folders]


def _message(content: object) -> bytes:
    pickled = pickle.dumps(content, pickle.HIGHEST_PROTOCOL)
    return len(pickled).to_bytes(_HEADER) + pickled


def _receive(connection: socket.socket) -> Any:
    def exactly(count: int) -> bytearray:
        received = bytearray()
        while len(received) < count:
            if not (part := connection.recv(count - len(received))):
                raise ConnectionError("the other process has ended")
            received += part
        return received

    return pickle.loads(exactly(int.from_bytes(exactly(_HEADER))))
