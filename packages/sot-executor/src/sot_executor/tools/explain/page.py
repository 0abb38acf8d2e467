"""A report as HTML that needs no script and no other file."""

from __future__ import annotations

import linecache
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from sot_executor.reporting.events import Break
from sot_executor.tools.explain import picture, text
from sot_executor.tools.explain.findings import Findings, Placement
from sot_executor.tools.explain.weights import weight_table

_CONTEXT = 3
_MOST_TIMES = 60
# Every rule is inside `.sot`, and every colour is translucent, so a notebook keeps its own look.
_STYLE = """
.sot { font: 15px/1.5 system-ui, sans-serif; max-width: 70em; margin: 1em auto; padding: 0 1em }
.sot pre, .sot code, .sot svg text { font: 12px/1.5 ui-monospace, monospace }
.sot pre, .sot .picture { overflow: auto; max-height: 45em; margin: .5em 0 }
.sot .source { border: 1px solid #8885; border-radius: 5px; overflow-x: auto; margin-bottom: 1em }
.sot .source pre { margin: 0; padding: 0 .5em; overflow: visible }
.sot .source i { display: inline-block; width: 4em; font-style: normal; opacity: .6; user-select: none }
.sot .broken { background: #e433 } .sot .replayed { background: #f903 }
.sot .compiled { background: #2a72 } .sot span[class] { padding: 0 .4em; border-radius: 3px }
.sot .note { margin: .2em .5em .4em 4em; padding: .2em .7em; border-left: 3px solid #e43; font-size: 14px }
.sot .gap { padding-left: .5em; opacity: .6 }
.sot table { border-collapse: collapse } .sot td, .sot th { padding: .2em .8em .2em 0; text-align: left }
.sot summary { cursor: pointer } .sot h3 { font-size: 1em; overflow-wrap: anywhere }
.sot svg path { fill: none; stroke: #888 } .sot svg text { fill: currentColor; text-anchor: middle; font-size: 11px }
.sot svg .compiled rect { fill: #2a73; stroke: #2a7 } .sot svg .replayed rect { fill: #f903; stroke: #e80 }
"""


def document(report: Findings) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += '<meta name="color-scheme" content="light dark">'
    head += "<title>sot report</title>"
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>{fragment(report)}</body></html>\n'


def fragment(report: Findings) -> str:
    sections = {
        "Source": _sources(report),
        "Retranslations": _table(_retranslations(report)),
        "Time": _table(text.time_table(report.times, _MOST_TIMES)),
        "Frozen weights": _table(weight_table(report.weights)),
        "Graphs": map(_graph, report.placements),
        "Guards": [_folded(text.count(len(report.guards), "guard"), "\n".join(map(text.readable, report.guards)))],
    }
    body = "".join(f"<h2>{title}</h2>{content}" for title, parts in sections.items() if (content := "".join(parts)))
    key = (
        '<span class="compiled">compiled</span> <span class="replayed">replayed by Paddle</span> '
        '<span class="broken">graph break or fallback</span>'
    )
    top = f"<h1>sot report</h1><p>{escape(text.summary(report))}</p><p>{key}</p>"
    return f'<style>{_STYLE}</style><div class="sot">{top}{body}</div>'


def _folded(label: str, content: str) -> str:
    return f"<details><summary>{escape(label)}</summary><pre>{escape(content)}</pre></details>"


def _sources(report: Findings) -> Iterator[str]:
    marks: dict[str, dict[int, str]] = {}
    nodes = [(node, node in placement.replayed) for placement in report.placements for node in placement.ops]
    for node, replayed in sorted(nodes, key=lambda pair: pair[1]):
        if node.location:
            marks.setdefault(node.location.filename, {})[node.location.lineno] = "replayed" if replayed else "compiled"
    for each in report.breaks:
        marks.setdefault(each.filename, {})[each.lineno] = "broken"
    for filename, lines in marks.items():
        breaks = dict.fromkeys(each for each in report.breaks if each.filename == filename)
        yield f'<h3>{escape(filename)}</h3><div class="source">{"".join(_listing(filename, lines, breaks))}</div>'


def _listing(filename: str, marks: dict[int, str], breaks: Iterable[Break]) -> Iterator[str]:
    length = len(linecache.getlines(filename))
    shown = sorted(
        {*marks, *(n for mark in marks for n in range(max(mark - _CONTEXT, 1), min(mark + _CONTEXT, length) + 1))}
    )
    for previous, number in zip([shown[0] - 1, *shown], shown, strict=False):
        yield '<div class="gap">⋮</div>' if number > previous + 1 else ""
        line = escape(linecache.getline(filename, number).rstrip())
        yield f'<pre class="{marks.get(number, "")}"><i>{number}</i>{line}</pre>'
        for each in breaks:
            if each.lineno == number:
                cause = f"<b>{escape(each.kind)}</b> <code>{escape(each.id)}</code>: {escape(each.reason)}."
                yield f'<div class="note">{cause}<br>{escape(each.hint)}</div>'


def _retranslations(report: Findings) -> list[tuple[str, ...]]:
    rows = [(each.function, text.readable(each.guard), each.old, each.new) for each in report.retranslations]
    return [("Function", "Guard that failed", "Was", "Is now"), *rows]


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """The first row is the header."""
    if rows[1:]:
        yield f"<table><tr>{''.join(f'<th>{escape(cell)}</th>' for cell in rows[0])}</tr>"
        for cells in rows[1:]:
            yield f"<tr>{''.join(f'<td><code>{escape(cell)}</code></td>' for cell in cells)}</tr>"
        yield "</table>"


def _graph(placement: Placement) -> str:
    notes = list(text.replayed_lines(placement))
    if len(placement.ops) > picture.MOST_OPS:
        notes.append(f"The picture shows the first {picture.MOST_OPS} ops.")
    return (
        f"<h3>{escape(text.heading(placement))}</h3>{''.join(f'<p>{escape(note)}</p>' for note in notes)}"
        f'<div class="picture">{picture.draw(placement)}</div>{_folded("As text", str(placement.captured.graph))}'
    )
