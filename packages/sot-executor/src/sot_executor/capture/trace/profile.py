"""Automatic dynamic shapes: what earlier translations have seen decides what is symbolic in the next one."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase

from sot_executor.base import cpython
from sot_executor.capture.trace.key_value import caches_among, is_cache, shape_of
from sot_guards import Argument, Call, Constant, Dimension, Item, Source

_VARIES = object()  # stored in place of a value once a second one has been seen
_WAYS = "ways after data"
_MOST_LENGTHS = 3
_MAX_NESTING, _MAX_ITEMS = 3, 256  # of the containers among the arguments that are searched for tensors
_LOCALS = (int, list, tuple, dict, paddle.Tensor)
_stops_gradient, _is_leaf = (vars(paddle.Tensor)[name].__get__ for name in ("stop_gradient", "is_leaf"))


class Profile:
    """The numbers, strings and shapes at each source. `seen` outlives a translation, and holds only plain values."""

    def __init__(self, seen: dict[Any, Any], dynamic: bool | None) -> None:
        self._seen = seen
        self._dynamic = dynamic
        self._seen_earlier = set(seen)
        self.is_resumed = False  # the translation begins at a graph break
        self._likely_to_vary: set[Source] = set()
        self._locals: set[Source] = set()
        self.is_decoding = False  # it resumes frames that hold a key-value cache
        self._steady_axes: set[tuple[Source, int]] = set()  # those with the same size in every translation so far

    def is_dynamic(self, key: object, now: object) -> bool:
        """Note what this call has at `key`, and say whether to treat it as symbolic."""
        return self.has_varied(key, now) if self._dynamic is None else self._dynamic

    def has_varied(self, key: object, now: object) -> bool:
        """As `is_dynamic`, for what even `dynamic=True` leaves static until it changes."""
        before = self._seen.setdefault(key, now)
        varied = before is _VARIES or (type(before) is type(now) and before != now and now == now)
        self._seen[key] = _VARIES if varied else now
        return varied and self._dynamic is not False

    def keeps_changing(self, source: Source, length: int) -> bool:
        """For a sequence that crosses a graph break, as the results of a loop that data has steered do."""
        if not self.is_resumed or self._dynamic is False:
            return False
        lengths: set[int] = self._seen.setdefault((source, "lengths"), set())
        lengths.add(length)
        return len(lengths) > _MOST_LENGTHS

    def note_first(self, source: Source, obj: object) -> None:
        """Note a number that this call stored where there was none. If the next finds another, it is a counter."""
        if type(obj) in (int, float):
            self._seen.setdefault(source, obj)

    def mark_dynamic(self, source: Source) -> None:
        self._seen[source] = _VARIES

    def mark_data(self, source: Source) -> None:
        """`source` will hold the data of a tensor."""
        self.mark_dynamic(source)
        self._seen.setdefault(_WAYS, [])

    def ways_after_data(self) -> list[Any] | None:
        """One item for each translation, if a tensor's data is among the arguments: see `vm.steering`."""
        return self._seen.get(_WAYS)

    def is_marked(self, source: object) -> bool:
        return self._dynamic is None and self._seen.get(source) is _VARIES

    def mark_axes(self, source: Source, axes: Iterable[int]) -> None:
        """Make these axes of a tensor symbolic. Its other axes become so only if they are seen to vary."""
        self._seen[source, "axes"] = {*self.marked_axes(source), *axes}

    def marked_axes(self, source: Source) -> set[int]:
        axes: set[int] = self._seen.get((source, "axes"), set())
        return axes

    def observe_arguments(self, args: Sequence[object]) -> None:
        """If one tensor among a call's arguments changes its shape, the others are likely to follow.

        A key-value cache need not be seen to: it grows with every call.
        """
        tensors = {source: x for at, arg in enumerate(args) for source, x in _tensors_in(Argument(at), arg)}
        varied = [any(self._varied_axes(source, shape_of(x))) for source, x in tensors.items()]
        is_decoding = self._dynamic is None and any(map(is_cache, args))
        if any(varied) or is_decoding:
            self._likely_to_vary = {source for source, x in tensors.items() if _stops_gradient(x) or not _is_leaf(x)}
        if is_decoding and not self._seen_earlier:
            self._steady_axes.update(
                (source, axis) for source, x in tensors.items() for axis in range(len(shape_of(x)))
            )

    def observe_locals(self, values: Sequence[object]) -> None:
        """For a continuation, whose arguments are what its frames hold."""
        self._locals = {Argument(at) for at, x in enumerate(values) if cpython.is_instance(x, _LOCALS)}
        self.is_decoding = self._dynamic is None and any(caches_among(values))

    def is_local(self, source: Source) -> bool:
        """Whether it is a variable of a resumed frame, or lies within a container there. A layer's settings do not."""
        while source.operands:
            source = source.operands[0]
        return source in self._locals

    def dynamic_axes(self, source: Source, tensor: paddle.Tensor) -> list[bool]:
        """For each axis of a graph's input, whether its size is to be symbolic.

        Sizes tend to vary in turn (width, then batch, then height), so the first to vary takes the others with it.
        That costs nothing for channels and features, which become static again where they meet a weight. A size of 1
        is left static, since it broadcasts, and kernels for a single row are different ones.
        """
        shape, is_weight = shape_of(tensor), type(tensor) is EagerParamBase
        if self._dynamic is not None:
            return [self._dynamic and not is_weight] * len(shape)
        varied, marked = self._varied_axes(source, shape), self.marked_axes(source)
        may_grow = self.is_decoding and self.is_local(source) and _stops_gradient(tensor)
        generalise = (any(varied) or may_grow or source in self._likely_to_vary) and not (marked or is_weight)
        if may_grow and (source, len(shape), 0) not in self._seen_earlier:
            self._steady_axes.update((source, axis) for axis in range(len(shape)))
        return [varied[axis] or axis in marked or (generalise and size > 1) for axis, size in enumerate(shape)]

    def is_steady(self, source: Source) -> bool:
        """Whether it is a size that is symbolic only because it is likely to vary, or follows from such sizes."""
        sizes, pending, seen = 0, [source], {source}
        while pending:
            if isinstance(each := pending.pop(), Call) and each.args:
                pending += (new := set(each.args) - seen)
                seen |= new
            elif isinstance(each, Dimension) and (each.base, each.axis) in self._steady_axes:
                sizes += 1
            elif not isinstance(each, Constant):
                return False
        return sizes > 0

    def _varied_axes(self, source: Source, shape: Sequence[int]) -> list[bool]:
        varied = [self.has_varied((source, len(shape), axis), size) for axis, size in enumerate(shape)]
        if self._dynamic is None and (source, len(shape), 0) in self._seen_earlier:
            self._steady_axes.update((source, axis) for axis in range(len(shape)) if not varied[axis])
        return varied


def _tensors_in(source: Source, obj: Any, depth: int = 0) -> Iterator[tuple[Source, paddle.Tensor]]:
    cls = type(obj)
    if cpython.is_subtype(cls, paddle.Tensor):
        yield source, obj
    elif depth < _MAX_NESTING and (cls is dict or cls is list or cls is tuple):
        for key, item in list(itertools.islice(obj.items() if cls is dict else enumerate(obj), _MAX_ITEMS)):
            if type(key) is int or type(key) is str:
                yield from _tensors_in(Item(source, key), item, depth + 1)
