"""A long sequence of steps as a loop over a table, so that LLVM sees each kind of step once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sot_kernels.codegen.emitter import Function, Int, Reg

_CASE = "#"  # in the names of a row's registers, until its case has a number
_MOST_OPTIMISED_LINES = 12_000  # beyond this, LLVM would take seconds to save microseconds


class TableFunction(Function):
    """A function whose `row` blocks run, in order, where `run_rows` is called.

    A row reads its numbers and addresses from an array of *words*, at indices that stand in the table. Rows that are
    otherwise equal share one case of a switch. A row may use what was computed before `run_rows`, but can pass a value
    to later rows only through memory.
    """

    def __init__(self, result: str, parameters: Sequence[str], pointers: int = 0) -> None:
        """The first `pointers` words are given to `run_rows`."""
        super().__init__(result, parameters)
        self._pointers = pointers
        self._indices: dict[Hashable, int] = {}
        self._words: list[int | str | Callable[[], Int]] = []
        self._cases: dict[tuple[str, str, int], int] = {}  # by its variables, its code and the length of its rows
        self._table: list[int] = []
        self._row: list[int] = []

    @contextmanager
    def row(self) -> Iterator[None]:
        outer = self._entry, self._lines, self._serials
        serials: Any = (f"{_CASE}.{n}" for n in itertools.count())
        self._entry, self._lines, self._serials, self._row = [], [], serials, []
        yield
        case = "\n".join(self._entry), "\n".join(self._lines), 1 + len(self._row)
        self._table += [self._cases.setdefault(case, len(self._cases)), *self._row]
        self._entry, self._lines, self._serials = outer

    def pointer(self, position: int) -> Reg:
        return self._word_at(position, "ptr")

    def number(self, number: int) -> Reg:
        return self._word(number, number, "i64")

    def computed(self, key: Hashable, compute: Callable[[], Int], kind: str = "i64") -> Reg:
        """A word that is computed once for each `key`, before the first row."""
        return self._word(key, compute, kind)

    def function(self, name: str) -> Reg:
        """The table holds a distance, since an address would need memory that the linker can write."""
        self._declarations.setdefault(name, f"@{name} = external hidden global i8")
        distance = f"sub (i64 ptrtoint (ptr @{name} to i64), i64 ptrtoint (ptr @words to i64))"
        return Reg(self, "ptr", 1, ("@words",)).at(self._word(name, distance, "i64"))

    def constants(self, name: str, kind: str, entries: Sequence[int | str]) -> Reg:
        items = ", ".join(f"{kind} {entry}" for entry in entries)
        self._declarations[name] = f"@{name} = private constant [{len(entries)} x {kind}] [{items}]"
        return Reg(self, "ptr", 1, (f"@{name}",))

    def copy(self, target: Reg, source: Reg, words: int) -> None:
        self.call("llvm.memcpy.p0.p0.i64", "void", target, source, 8 * words, self.reg(0, "i1"))

    def run_rows(self, pointers: Reg) -> None:
        words, count = Reg(self, "ptr", 1, ("%words",)), len(self._words)
        self._entry.append(f"%words = alloca i64, i64 {self._pointers + count}")
        self.copy(words, pointers, self._pointers)
        initial = self.constants("words", "i64", [0 if callable(word) else word for word in self._words])
        self.copy(words.at(self._pointers, "i64"), initial, count)
        for index, word in enumerate(self._words, self._pointers):
            if callable(word):
                words.at(index, "i64").store(word())
        self.constants("table", "i32", [*self._table, len(self._cases)])
        numbers = range(len(self._cases))
        self._lines += [
            "br label %first\nfirst:\nbr label %dispatch\ndispatch:",
            "%row = phi ptr [@table, %first]" + "".join(f", [%next{n}, %done{n}]" for n in numbers),
            "%case = load i32, ptr %row",
            f"switch i32 %case, label %last [{' '.join(f'i32 {n}, label %case{n}' for n in numbers)}]",
        ]
        for (variables, code, length), n in self._cases.items():
            self._entry.append(variables.replace(_CASE, f"c{n}"))
            self._lines += [
                f"case{n}:",
                code.replace(_CASE, f"c{n}"),
                f"br label %done{n}\ndone{n}:",
                f"%next{n} = getelementptr i32, ptr %row, i64 {length}\nbr label %dispatch",
            ]
        self._lines.append("last:")
        self.is_optimised = sum(line.count("\n") + 1 for line in self._lines) <= _MOST_OPTIMISED_LINES

    def _word(self, key: Hashable, word: int | str | Callable[[], Int], kind: str) -> Reg:
        if (index := self._indices.get(key)) is None:
            index = self._indices[key] = self._pointers + len(self._words)
            self._words.append(word)
        return self._word_at(index, kind)

    def _word_at(self, index: int, kind: str) -> Reg:
        self._row.append(index)
        name = f"%w{_CASE}.{len(self._row)}"
        self._lines.append(
            f"{name}a = getelementptr i32, ptr %row, i64 {len(self._row)}\n{name}b = load i32, ptr {name}a\n"
            f"{name}c = getelementptr i64, ptr %words, i32 {name}b\n{name} = load {kind}, ptr {name}c"
        )
        return Reg(self, kind, 1, (name,))
