"""Finding a window of a view in the tensor behind it."""

from __future__ import annotations

from collections.abc import Callable

from sot_kernels.ir.primitives import Span, Window
from sot_kernels.ir.values import Value, reshape, update

_Patch = tuple[Window, Value]  # a window, and its new contents


def update_behind(new: Value, view: Value, base: Value) -> Value | None:
    """If `new` is `view` with one window replaced, and `view` shows `base`: `base` with those elements replaced."""
    if new.op != "update" or not _is_spelt_alike(new.operands[0], view):
        return None
    patch: _Patch | None = new.attrs[0], new.operands[1]
    while patch and view is not base:
        if view.op not in _BEHIND:
            return None
        patch, view = _BEHIND[view.op](view, *patch), view.operands[0]
    return update(base, *patch) if patch else None


def _is_spelt_alike(a: Value, b: Value) -> bool:
    return a is b or (
        a.op in _BEHIND and (a.op, a.attrs) == (b.op, b.attrs) and _is_spelt_alike(*a.operands, *b.operands)
    )


def _behind_slice(view: Value, spans: Window, part: Value) -> _Patch:
    pairs = zip(view.attrs[0], spans, strict=True)
    return tuple(Span(a.start + a.step * b.start, b.length, a.step * b.step) for a, b in pairs), part


def _behind_reshape(view: Value, spans: Window, part: Value) -> _Patch | None:
    """Only one that adds or drops axes of size 1."""
    source = view.operands[0].shape
    if [size for size in source if size != 1] != [size for size in view.shape if size != 1]:
        return None
    kept = (span for span, size in zip(spans, view.shape, strict=True) if size != 1)
    spans = tuple(Span(0, 1) if size == 1 else next(kept) for size in source)
    return spans, reshape(part, (span.length for span in spans))


_BEHIND: dict[str, Callable[[Value, Window, Value], _Patch | None]] = {
    "slice": _behind_slice,
    "reshape": _behind_reshape,
}
