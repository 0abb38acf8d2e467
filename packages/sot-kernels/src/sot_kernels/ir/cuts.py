"""A short run of one axis, such as the first token of each sentence, that can be followed through a reshape."""

from __future__ import annotations

from typing import NamedTuple

from sot_kernels.ir.primitives import Span, Window
from sot_kernels.ir.sizes import Shape, Size, may_exceed, quotient, volume
from sot_kernels.ir.values import Value, const, reshape, update, whole, window


class Cut(NamedTuple):
    """With the axis seen as `[outer, extent, inner]`, this keeps `length` of the extent, from `start`."""

    axis: int
    outer: Size
    extent: Size
    inner: Size
    start: Size
    length: int

    @staticmethod
    def around(spans: Window, shape: Shape) -> Cut | None:
        """One that holds a window, and leaves out at least half of the tensor."""
        for axis, ((start, length, step), extent) in enumerate(zip(spans, shape, strict=True)):
            if step == 1 and isinstance(length, int) and may_exceed(extent, 2 * length - 1):
                return Cut(axis, 1, extent, 1, start, length)
        return None

    def fits(self, shape: Shape) -> bool:
        """Two shapes that agree only when the program runs may not both do so."""
        return self.outer * self.extent * self.inner == shape[self.axis]

    def on(self, axis: int) -> Cut:
        return self._replace(axis=axis)

    def reshaped(self, old: Shape, new: Shape) -> Cut | None:
        """The same elements in another shape, unless that spreads the extent over several axes."""
        before, after = volume(old[: self.axis]) * self.outer, self.inner * volume(old[self.axis + 1 :])
        for axis in range(len(new)):
            outer, inner = quotient(before, volume(new[:axis])), quotient(after, volume(new[axis + 1 :]))
            if outer and inner and (moved := self._replace(axis=axis, outer=outer, inner=inner)).fits(new):
                return moved
        return None

    def shape(self, full: Shape) -> Shape:
        return (*full[: self.axis], self.outer * self.length * self.inner, *full[self.axis + 1 :])

    def of(self, x: Value) -> Value:
        shape, spans = self._unfolded(x.shape)
        part = x.operands[1] if (x.op, x.attrs) == ("update", (spans,)) else window(reshape(x, shape), spans)
        return reshape(part, self.shape(x.shape))

    def among_zeros(self, part: Value, full: Shape) -> Value:
        shape, spans = self._unfolded(full)
        return reshape(update(const(0, part.dtype, shape), spans, reshape(part, (x.length for x in spans))), full)

    def _unfolded(self, full: Shape) -> tuple[Shape, Window]:
        """A shape in which the extent is an axis of its own, and the cut as a window of that."""
        before = full[: self.axis] + (self.outer,) * (self.outer != 1)
        after = (self.inner,) * (self.inner != 1) + full[self.axis + 1 :]
        return (*before, self.extent, *after), (*whole(before), Span(self.start, self.length), *whole(after))
