"""The chart of speed-ups."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

from report.page import times

_COLOURS = ("#1f6fb2", "#8d96a0", "#c9ced4")
_TICKS = (0.2, 0.5, 1, 2, 3, 5, 10, 20, 50)


def draw(path: Path, series: Mapping[str, Mapping[str, float]]) -> None:
    """Bars from 1x on a logarithmic axis, so that a slow-down points the other way and looks as large."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    names = list(next(iter(series.values())))
    figure = Figure(figsize=(8, 0.2 * len(series) * len(names) + 1), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(series)
    for position, (label, speedups) in enumerate(series.items()):
        rows = [row - 0.4 + (position + 0.5) * height for row in range(len(names))]
        ends = [1 if math.isnan(speedups[name]) else speedups[name] for name in names]
        axes.barh(rows, [end - 1 for end in ends], height, left=1, color=_COLOURS[position], label=label)
        for row, name in zip(rows, names):
            place = {"xycoords": ("axes fraction", "data"), "va": "center", "fontsize": 8}
            axes.annotate(times(speedups[name]), (1.01, row), color="black" if position == 0 else "#666666", **place)

    shown = [x for values in series.values() for x in values.values() if not math.isnan(x)]
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS])
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(min(1, *shown) / 1.2, max(shown) * 1.2), ylim=(len(names) - 0.4, -0.6), axisbelow=True)
    axes.set_xlabel("Speed-up over tuned eager, on one thread")
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.grid(axis="x", color="#e6e6e6")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[:].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(series), frameon=False)
    # Without a date or random names, the file changes only where the figures do.
    with mpl.rc_context({"svg.hashsalt": "sot", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
