"""A program's steps as a loop over a table, so that LLVM sees each kind of step once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from sot_kernels.codegen.emitter import Function, Int, Reg

_CASE = "#"  # in the names of a row's registers, until its case has a number
_MOST_OPTIMISED_LINES = 12_000  # beyond this, LLVM would take seconds to save microseconds
_FEWEST_ARGUMENTS = 6

Word: TypeAlias = int  # a position in the array of words
Sum: TypeAlias = Sequence[Sequence[Word]]  # of products


class TableFunction(Function):
    """A function whose `row` blocks run, in order, where `run_rows` is called.

    A row's numbers and addresses are in an array of *words*, at positions that stand in the table. Rows that are
    otherwise equal share one case of a switch. A row may use what was computed before `run_rows`, but can pass a value
    to later rows only through memory.

    Arithmetic on words is data too: a *formula* is a count, and that many steps `words[d] = words[a] + words[b] *
    words[c]`. So the code for a call does not depend on its arguments.
    """

    def __init__(self, result: str, parameters: Sequence[str], pointers: int = 0) -> None:
        """The first `pointers` words are given to `run_rows`."""
        super().__init__(result, parameters)
        self._pointers = pointers
        self._positions: dict[Hashable, Word] = {}
        self._words: list[int | str | Callable[[], Int]] = []
        self._cases: dict[tuple[str, str, int], int] = {}  # by its variables, its code and the length of its rows
        self._table: list[int] = []
        self._row: list[int] = []
        self._known_rows: dict[Hashable, list[int]] = {}
        self._formulas: list[int] = []
        self._arguments: list[Word] = []
        self._zero, self._one, self._product, self._total = self.word(0), self.word(1), *map(self.word, ("*", "+"))

    @contextmanager
    def row(self) -> Iterator[None]:
        outer = self._entry, self._lines, self._serials
        serials: Any = (f"{_CASE}.{n}" for n in itertools.count())
        self._entry, self._lines, self._serials, self._row = [], [], serials, []
        yield
        case = "\n".join(self._entry), "\n".join(self._lines), 1 + len(self._row)
        self._table += [self._cases.setdefault(case, len(self._cases)), *self._row]
        self._entry, self._lines, self._serials = outer

    def add_row(self, write: Callable[..., object], *args: Hashable) -> None:
        """A row that depends on nothing but these arguments. When they come again, its entries are copied."""
        if (entries := self._known_rows.get((write, args))) is not None:
            self._table += entries
            return
        start = len(self._table)
        with self.row():
            write(*args)
        self._known_rows[write, args] = self._table[start:]

    @contextmanager
    def rows_if(self, condition: Callable[..., Reg], *args: Hashable) -> Iterator[None]:
        """The rows of the block run only if the condition, which is a row as for `add_row`, holds."""
        self.add_row(self._jump, False, condition, args)
        target = len(self._table) - 1
        yield
        self._table[target] = len(self._table)

    @contextmanager
    def rows_while(self, condition: Callable[..., Reg], *args: Hashable) -> Iterator[None]:
        with self.rows_if(condition, *args):
            first = len(self._table)
            yield
            self.add_row(self._jump, True, condition, args)
            self._table[-1] = first

    def word(self, key: Hashable, compute: Callable[[], Int] | None = None) -> Word:
        """There is one for each key. It starts as what `compute` gives before the first row, or as an int key."""
        return self._word(key, compute or (key if isinstance(key, int) else 0))

    def number(self, number: int) -> Reg:
        return self.evaluate([[self.word(number)]])

    def evaluate(self, terms: Sum) -> Reg:
        if len(terms) == len(terms[0]) == 1:
            return self._address_of(terms[0][0]).load("i64")
        self._follow("compute", [(self._total, terms)])
        return self._address_of(self._total).load("i64")

    def assign(self, word: Word, value: Int) -> None:
        self._address_of(word).store(value)

    def invoke(self, symbol: str, arguments: Sequence[Sum]) -> None:
        """Call a function of pointers and integers that returns nothing."""
        self._declarations.setdefault(symbol, f"@{symbol} = external hidden global i8")
        # A distance, since an address would need memory that the linker can write.
        callee = self._word(symbol, f"sub (i64 ptrtoint (ptr @{symbol} to i64), i64 ptrtoint (ptr @words to i64))")
        while len(self._arguments) < len(arguments):
            known = len(self._arguments)
            self._arguments += (self.word(("argument", n)) for n in range(known, 2 * known or _FEWEST_ARGUMENTS))
        self._follow("invoke", list(zip(self._arguments, arguments, strict=False)), callee, len(arguments))

    def constants(self, name: str, kind: str, entries: Sequence[int | str]) -> Reg:
        items = f"{kind} " * bool(entries) + f", {kind} ".join(map(str, entries))
        self._declarations[name] = f"@{name} = private constant [{len(entries)} x {kind}] [{items}]"
        return Reg(self, "ptr", 1, (f"@{name}",))

    def copy(self, target: Reg, source: Reg, words: int) -> None:
        self.call("llvm.memcpy.p0.p0.i64", "void", target, source, 8 * words, self.reg(0, "i1"))

    def run_rows(self, pointers: Reg) -> None:
        words, count = Reg(self, "ptr", 1, ("%words",)), len(self._words)
        self._entry.append(f"%next = alloca ptr\n%words = alloca i64, i64 {self._pointers + count}")
        self.copy(words, pointers, self._pointers)
        initial = self.constants("words", "i64", [0 if callable(word) else word for word in self._words])
        self.copy(words.at(self._pointers, "i64"), initial, count)
        for index, word in enumerate(self._words, self._pointers):
            if callable(word):
                words.at(index, "i64").store(word())
        self.constants("table", "i32", [*self._table, len(self._cases)])
        self.constants("formulas", "i32", self._formulas)
        for name, function in {"compute": _emit_compute(), "invoke": _emit_invoke(self._arguments)}.items():
            self._declarations[name] = "define" + function.text(name, "private").partition("define")[2]
        numbers = range(len(self._cases))
        self._lines += [
            "store ptr @table, ptr %next\nbr label %dispatch",
            "dispatch:\n%row = load ptr, ptr %next\n%case = load i32, ptr %row",
            f"switch i32 %case, label %last [{' '.join(f'i32 {n}, label %case{n}' for n in numbers)}]",
        ]
        for (variables, code, length), n in self._cases.items():
            self._entry.append(variables.replace(_CASE, f"c{n}"))
            self._lines += [
                f"case{n}:\n%next{n} = getelementptr i32, ptr %row, i64 {length}\nstore ptr %next{n}, ptr %next",
                code.replace(_CASE, f"c{n}"),
                "br label %dispatch",
            ]
        self._lines.append("last:")
        self.is_optimised = sum(line.count("\n") + 1 for line in self._lines) <= _MOST_OPTIMISED_LINES

    def _word(self, key: Hashable, initial: int | str | Callable[[], Int]) -> Word:
        if (word := self._positions.get(key)) is None:
            word = self._positions[key] = self._pointers + len(self._words)
            self._words.append(initial)
        return word

    def _jump(self, when: bool, condition: Callable[..., Reg], args: Sequence[Hashable]) -> None:
        """The row's last entry is left for the target."""
        with self.when(condition(*args) if when else ~condition(*args)):
            self._lines.append(f"store ptr {self._indexed('i32', '@table', 0)}, ptr %next")

    def _follow(self, function: str, assignments: Sequence[tuple[Word, Sum]], *header: int) -> None:
        steps: list[int] = []
        for target, terms in assignments:
            total, rest = (terms[0][0], terms[1:] or [[self._zero]]) if len(terms[0]) == 1 else (self._zero, terms)
            for first, *others in rest:
                while len(others) > 1:
                    steps += self._product, self._zero, first, others.pop()
                    first = self._product  # noqa: PLW2901
                steps += target, total, first, others[0] if others else self._one
                total = target
        formula = self._indexed("i32", "@formulas", len(self._formulas))
        self._formulas += *header, len(steps) // 4, *steps
        self._lines.append(f"call void @{function}(ptr {formula}, ptr %words)")

    def _address_of(self, word: Word) -> Reg:
        return Reg(self, "ptr", 1, (self._indexed("i64", "%words", word),))

    def _indexed(self, kind: str, array: str, index: int) -> str:
        """The address of an element whose index stands in the row."""
        self._row.append(index)
        name = f"%w{_CASE}.{len(self._row)}"
        self._lines.append(
            f"{name}a = getelementptr i32, ptr %row, i64 {len(self._row)}\n{name}b = load i32, ptr {name}a\n"
            f"{name} = getelementptr {kind}, ptr {array}, i32 {name}b"
        )
        return name


def _emit_compute() -> Function:
    fn = Function("void", ["ptr", "ptr"])
    _compute(*fn.parameters)
    return fn


def _emit_invoke(arguments: Sequence[Word]) -> Function:
    """Its formula comes after the callee's word and the count of its arguments. A callee ignores any more."""
    fn = Function("void", ["ptr", "ptr"])
    header, words = fn.parameters
    _compute(header.at(2, "i32"), words)
    callee = fn.symbol("words").at(words.at(header.load("i32"), "i64").load("i64"))
    count = _FEWEST_ARGUMENTS
    while count <= len(arguments):
        with fn.when(header.at(1, "i32").load("i32") <= count):
            fn.call(callee, "void", *(words.at(word, "i64").load("i64") for word in arguments[:count]))
            fn.ret()
        count *= 2
    return fn


def _compute(formula: Reg, words: Reg) -> None:
    with formula.fn.loop(4 * formula.load("i32").convert("sext", "i64"), 1, 4) as step:
        target, a, b, c = (words.at(formula.at(step + n, "i32").load("i32"), "i64") for n in range(4))
        target.store(a.load("i64") + b.load("i64") * c.load("i64"))
