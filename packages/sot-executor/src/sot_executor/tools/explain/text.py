"""A report for a terminal: what costs time comes first."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from sot_executor.tools.explain.findings import Findings, Placement
from sot_executor.tools.explain.times import Row
from sot_executor.tools.explain.weights import weight_table

_SHOWN = 12
# The steps through Python's and Paddle's own storage, which the user did not write.
_STORAGE = re.compile(r"\.__dict__(?:\['_(?:sub_layers|parameters|buffers)'\])?\['(\w+)'\]")
_GLOBAL = re.compile(r"[\w.]*\.__globals__\['(\w+)'\]")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def readable(guard: str) -> str:
    """A guard with its path as the user would write it."""
    return _STORAGE.sub(r".\1", _GLOBAL.sub(r"\1", guard))


def summary(report: Findings) -> str:
    ops = sum(len(placement.ops) for placement in report.placements)
    replayed = sum(len(placement.replayed) for placement in report.placements)
    breaks = sum(each.kind == "graph break" for each in report.breaks)
    return (
        f"{count(len(report.graphs), 'graph')} with {count(ops, 'op')}, {ops - replayed:,} of them compiled; "
        f"{count(breaks, 'graph break')}, {count(len(report.breaks) - breaks, 'fallback')}, "
        f"{count(len(report.retranslations), 'retranslation')}, {count(len(report.guards), 'guard')}."
    )


def heading(placement: Placement) -> str:
    graph, ops = placement.captured.graph, placement.ops
    start = next((f" from {node.location}" for node in ops if node.location), "")
    compiled = len(ops) - len(placement.replayed)
    return f"{graph.name}{start}: {count(len(ops), 'op')}, {compiled:,} on the {placement.captured.backend} backend"


def replayed_lines(placement: Placement) -> Iterator[str]:
    by_reason: dict[str, Counter[str]] = {}
    for node, why in placement.replayed.items():
        by_reason.setdefault(why, Counter())[node.op] += 1
    for why, ops in by_reason.items():
        names = [op if times == 1 else f"{op} x{times}" for op, times in ops.most_common(_SHOWN)]
        yield f"Replayed, because {why}: {', '.join(names)}{', ...' if len(ops) > _SHOWN else ''}"


def time_table(rows: Sequence[Row], most: int) -> list[tuple[str, ...]]:
    """A header, the longest rows, and the sums. Empty if nothing was timed."""
    total, others = (sum(row.milliseconds for row in some) for some in (rows, rows[most:]))

    def line(milliseconds: float, *cells: str) -> tuple[str, ...]:
        return f"{milliseconds:.3f}", f"{milliseconds / total:.0%}", *cells

    def cells(row: Row) -> tuple[str, ...]:
        rate = f"{row.gflops:.1f} GFLOP/s" if row.flops else ""
        rate = rate if row.is_arithmetic else f"{row.gigabytes_per_second:.1f} GB/s" if row.nbytes else ""
        where = f"{Path(row.filename).name}:{row.lineno}" if row.filename else ""
        return line(row.milliseconds, str(row.runs), rate, where, ", ".join(row.ops), row.kernel)

    if not rows:
        return []
    table = [("ms", "share", "runs", "rate", "line", "ops", "kernel"), *map(cells, rows[:most])]
    table += [line(others, "", "", "", f"{len(rows) - most:,} more", "")] if others else []
    return [*table, line(total, "", "", "", "in all", "")]


def _aligned(table: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        yield "  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip()


def render(report: Findings) -> str:
    sections = {"Breaks": _breaks(report), "Retranslations": _retranslations(report), "Graphs": _graphs(report)}
    sections["Frozen weights"] = _aligned(weight_table(report.weights), "><<<<")
    sections["Time"] = _aligned(time_table(report.times, 2 * _SHOWN), ">>>><<<")
    lines = [summary(report)]
    for title, entries in sections.items():
        if body := "\n".join(entries):
            lines += ["", title, textwrap.indent(body, "  ")]
    return "\n".join(lines)


def _breaks(report: Findings) -> Iterator[str]:
    for each, times in Counter(report.breaks).items():
        where = f"{each.filename}:{each.lineno}: " if each.filename else ""
        yield f"{where}{each.kind} [{each.id}]{f', in {times} translations' if times > 1 else ''}"
        yield from [f"    {each.source}"] if each.source else []
        yield f"  Cause: {each.reason}."
        yield from [f"  Hint: {each.hint}"] if each.hint else []


def _retranslations(report: Findings) -> Iterator[str]:
    for each in report.retranslations[: 2 * _SHOWN]:
        yield f"{each.function}: the guard `{readable(each.guard)}` failed: it was {each.old}, and is now {each.new}"
    if (more := len(report.retranslations) - 2 * _SHOWN) > 0:
        yield f"... and {more} more"


def _graphs(report: Findings) -> Iterator[str]:
    for placement in report.placements:
        yield heading(placement)
        yield from (f"  {line}" for line in replayed_lines(placement))
