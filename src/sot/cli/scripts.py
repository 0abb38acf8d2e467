"""Running a script as `python script.py` would, with translation switched on."""

from __future__ import annotations

import contextlib
import importlib.abc
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

Context: TypeAlias = Callable[[], AbstractContextManager[object]]

_INTERRUPTED = 130


class UsageError(Exception):
    """The user's mistake, which is reported in one line."""


def run_script(argv: Sequence[str], prepare: Callable[[], Context | None] = lambda: None) -> int:
    """Return the script's exit status.

    `prepare` is called once Paddle has loaded, if it ever does. It may give a context to use in place of `enabled`.
    """
    try:
        source = Path(argv[0]).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot open {argv[0]!r}: {error.strerror}") from None
    path = str(Path(argv[0]).absolute())
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    sys.argv = list(argv)
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(path).resolve().parent)
    with _Threads() as threads:

        def start() -> None:
            from sot_executor import enabled

            threads.enter_all(prepare() or enabled)

        sys.meta_path.insert(0, _AfterPaddle(start))
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except SystemExit as request:
            return _status_of(request.code)
        except BaseException as error:
            traceback = error.__traceback__ and error.__traceback__.tb_next
            sys.excepthook(type(error), error.with_traceback(traceback), traceback)
            return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _status_of(code: object) -> int:
    if code is None or isinstance(code, int):
        return code or 0
    sys.stderr.write(f"{code}\n")
    return 1


class _Threads(contextlib.ExitStack):
    """Puts the script's threads inside a context, which each leaves as it ends."""

    def __init__(self) -> None:
        super().__init__()
        self._context: Context = contextlib.nullcontext
        self._local = threading.local()
        self._local.stack = self
        bootstrap = vars(threading.Thread)["_bootstrap_inner"]  # `run` may be overridden, and `start` runs elsewhere

        def bootstrap_in_context(thread: threading.Thread) -> None:
            with contextlib.ExitStack() as self._local.stack, self._context():
                bootstrap(thread)

        threading.Thread._bootstrap_inner = bootstrap_in_context  # type: ignore[attr-defined]

    def enter_all(self, context: Context) -> None:
        """The calling thread, and those that start from now on."""
        self._context = context
        if stack := getattr(self._local, "stack", None):
            stack.enter_context(context())


class _AfterPaddle(importlib.abc.MetaPathFinder):
    """Calls back when the script has imported Paddle. It may set Paddle's environment first, so sot must not."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname != "paddle":
            return None
        others = (finder.find_spec(fullname, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def execute_then_call_back(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                sys.meta_path.remove(self)
                self._callback()

            loader.exec_module = execute_then_call_back
        return spec
