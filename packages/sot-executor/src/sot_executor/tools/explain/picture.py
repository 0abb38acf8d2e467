"""A graph as SVG: each op one row below the last op that feeds it."""

from __future__ import annotations

from collections import Counter
from html import escape

from sot_executor.graph import Input, Node, Var
from sot_executor.tools.explain.findings import Placement

MOST_OPS = 300
_WIDTH, _HEIGHT = 150, 34
_COLUMN, _ROW = _WIDTH + 16, _HEIGHT + 18
_LONGEST_LABEL = 22


def draw(placement: Placement) -> str:
    ops = placement.ops[:MOST_OPS]
    producers: dict[Input, Node] = {}
    rows: dict[Node, int] = {}
    feeders: dict[Node, list[Node]] = {}
    for node in ops:
        feeders[node] = list(dict.fromkeys(producers[name] for name in node.operands() if name in producers))
        rows[node] = max((rows[feeder] + 1 for feeder in feeders[node]), default=0)
        producers.update(dict.fromkeys((*node.results(), *node.writes), node))
    for node in reversed(ops):  # an op that reads only inputs sits just above its first reader
        if readers := [rows[other] for other in ops if node in feeders[other]] if not feeders[node] else None:
            rows[node] = min(readers) - 1
    filled: Counter[int] = Counter()
    corners = {}
    for node in ops:
        corners[node] = (1 + filled[rows[node]] * _COLUMN, 1 + rows[node] * _ROW)
        filled[rows[node]] += 1
    edges = [_edge(corners[feeder], corners[node]) for node in ops for feeder in feeders[node]]
    boxes = [_box(node, *corners[node], placement.replayed.get(node)) for node in ops]
    width, height = max(filled.values()) * _COLUMN + _COLUMN // 3, (max(filled) + 1) * _ROW
    name = escape(placement.captured.graph.name)
    return f'<svg role="img" aria-label="{name}" width="{width}" height="{height}">{"".join(edges + boxes)}</svg>'


def _edge(start: tuple[int, int], end: tuple[int, int]) -> str:
    (x1, y1), (x2, y2) = (start[0] + _WIDTH // 2, start[1] + _HEIGHT), (end[0] + _WIDTH // 2, end[1])
    detour = _WIDTH * 0.9 if y2 - y1 > _ROW else 0  # round the boxes in between
    return f'<path d="M{x1} {y1} C{x1 + detour} {y1 + 12} {x2 + detour} {y2 - 12} {x2} {y2}"/>'


def _box(node: Node, x: int, y: int, why_replayed: str | None) -> str:
    first = next((var for var in (*node.results(), *node.writes) if isinstance(var, Var)), None)
    kind = f"{first.dtype}[{', '.join(map(str, first.shape))}]" if first else ""
    name = node.op.removeprefix("Tensor.").removesuffix("_dygraph")
    tip = f"{node.op} {kind}\n{node.location or ''}" + (f"\nReplayed, because {why_replayed}" if why_replayed else "")
    labels = "".join(
        f'<text x="{x + _WIDTH // 2}" y="{y + offset}">{escape(_shortened(label))}</text>'
        for offset, label in ((14, name), (28, kind))
    )
    return (
        f'<g class="{"replayed" if why_replayed else "compiled"}"><title>{escape(tip)}</title>'
        f'<rect x="{x}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" rx="5"/>{labels}</g>'
    )


def _shortened(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"
