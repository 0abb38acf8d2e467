"""Writing a Python function as source text and compiling it."""

from __future__ import annotations

import itertools
import keyword
import linecache
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType
from typing import Any, cast

_serials = itertools.count()


class Script:
    """One generated function. Objects and users' text enter it by name, never as source."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._depth = 1

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def constant(self, obj: object, label: str = "") -> str:
        """An expression that gives `obj`."""
        if obj is None or type(obj) is bool or (type(obj) is int and abs(obj) < 256):
            return repr(obj)
        if id(obj) not in self._names:
            stem = re.sub(r"[^A-Za-z0-9]+", "_", label).strip("_0123456789") or "constant"
            name = self._names[id(obj)] = f"{stem}_{len(self._names)}_"
            self.namespace[name] = obj
        return self._names[id(obj)]

    def call(self, function: str, args: Iterable[str], kwargs: Mapping[str, str]) -> str:
        if all(map(_is_plain_name, kwargs)):
            keywords = [f"{name}={value}" for name, value in kwargs.items()]
        else:
            keywords = [f"**{{{self.constant(name)}: {value}}}" for name, value in kwargs.items()]
        return f"{function}({', '.join([*args, *keywords])})"

    def compile(self, parameters: Iterable[str]) -> FunctionType:
        """The function, with its source kept for tracebacks for as long as it lives."""
        source = "\n".join([f"def {self.name}({', '.join(parameters)}):", *self.lines, ""])
        filename = f"<sot {self.name} {next(_serials)}>"
        exec(compile(source, filename, "exec"), self.namespace)
        function = cast(FunctionType, self.namespace.pop(self.name))
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
        weakref.finalize(function, linecache.cache.pop, filename, None).atexit = False
        return function


def tuple_of(items: Iterable[str]) -> str:
    spelt = list(items)
    return f"({spelt[0]},)" if len(spelt) == 1 else f"({', '.join(spelt)})"


def _is_plain_name(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name != "__debug__"
