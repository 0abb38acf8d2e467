"""Markdown tables, and the marked parts of a page that hold them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

# A failed measurement is NaN, so that whatever is computed from it has failed too.
FAILED = math.nan


@dataclass(frozen=True)
class Page:
    path: Path

    def part(self, name: str) -> str:
        """The text between the markers of this name."""
        return self._split(name)[1].strip()

    def replace(self, name: str, text: str) -> None:
        before, _, after = self._split(name)
        self.path.write_text(f"{before}\n\n{text}\n\n{after}", encoding="utf-8")

    def _split(self, name: str) -> tuple[str, str, str]:
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        before, _, rest = self.path.read_text(encoding="utf-8").partition(begin)
        part, found, after = rest.partition(end)
        if not found:
            raise ValueError(f"{self.path} lacks {begin} and {end}")
        return before + begin, part, end + after


def table(headings: Sequence[str], rows: Iterable[Sequence[str | float]]) -> str:
    """The first column names the row, and the others are aligned as numbers."""
    lines = [headings, ["---", *["---:"] * (len(headings) - 1)], *rows]
    return "\n".join(f"| {' | '.join(c if isinstance(c, str) else figure(c) for c in line)} |" for line in lines)


def figure(value: float, unit: str = "") -> str:
    """Three significant digits, or all those before the point."""
    if math.isnan(value):
        return "failed"
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:,.{max(0, 2 - exponent)}f}{unit}"


def times(ratio: float) -> str:
    return figure(ratio, "x")
