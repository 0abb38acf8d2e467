"""The kinds of value that a setting can have, and how people spell them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator

Report = Literal["breakgraph_reason", "subgraph_info", "compile_count"]
REPORTS: tuple[Report, ...] = get_args(Report)

_REPORT = re.compile(r"(\w+)\s*(?:\[([^\[\]]*)\])?")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")
_SPAN = re.compile(r"(\d+)(?:\s*-\s*(\d+))?")


@dataclass(frozen=True, slots=True)
class Allowed:
    """Annotates a field with the words that tell a user what it accepts."""

    text: str


@dataclass(frozen=True, slots=True)
class Reports(Mapping[str, tuple[str, ...]]):
    """The reports to collect: a hashable mapping from each one's name to its options."""

    entries: tuple[tuple[str, tuple[str, ...]], ...] = ()

    @classmethod
    def parse(cls, value: object) -> Reports:
        """Read `name[option],name`, a mapping from names to options, or a collection of names."""
        if isinstance(value, Mapping):
            value = [f"{name}[{_comma_separated(options)}]" for name, options in value.items()]
        options: dict[str, tuple[str, ...]] = {}
        for item in _stripped(_COMMA_OUTSIDE_BRACKETS.split(_comma_separated(value).lower())):
            match = _REPORT.fullmatch(item)
            if match is None or match[1] not in REPORTS:
                raise ValueError(item)
            options[match[1]] = _stripped((match[2] or "").split(","))
        return cls(tuple(sorted(options.items())))

    def __getitem__(self, name: str) -> tuple[str, ...]:
        return dict(self.entries)[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __str__(self) -> str:
        return ",".join(f"{name}[{','.join(options)}]" if options else name for name, options in self.entries)


@dataclass(frozen=True, slots=True)
class GraphIds:
    """A set of graph numbers. It keeps ranges, since a bisection may well start from `0-1000000000`."""

    spans: tuple[range, ...] = ()

    @classmethod
    def parse(cls, value: object) -> GraphIds:
        """Read `1,3-5`, one number, or a collection of numbers."""
        spans: list[range] = []
        for first, last in sorted(map(_bounds, _stripped(_comma_separated(value).split(",")))):
            if spans and first <= spans[-1].stop:  # merged, so that equal sets compare equal
                spans[-1] = range(spans[-1].start, max(spans[-1].stop, last + 1))
            else:
                spans.append(range(first, last + 1))
        return cls(tuple(spans))

    def __contains__(self, number: int) -> bool:
        return any(number in span for span in self.spans)

    def __bool__(self) -> bool:
        return bool(self.spans)

    def __str__(self) -> str:
        return ",".join(str(span[0]) if span[0] == span[-1] else f"{span[0]}-{span[-1]}" for span in self.spans)


def _bounds(span: str) -> tuple[int, int]:
    match = _SPAN.fullmatch(span)
    if match is None or (first := int(match[1])) > (last := int(match[2] or first)):
        raise ValueError(span)
    return first, last


def _comma_separated(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, Iterable) and not isinstance(value, str) else str(value)


def _stripped(items: Iterable[str]) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, items)))


def _folder(path: Path | None) -> Path | None:
    if path is None:
        return None
    if re.search(r"[\x00-\x1f]", str(path)):  # what double quotes make of "C:\temp"
        raise ValueError(path)
    # Absolute, so that a later chdir does not move it.
    return Path(os.path.expanduser(os.path.expandvars(path))).absolute()  # noqa: PTH111 - Path's version can raise


_ANY_CASE = BeforeValidator(lambda value: str(value).lower())
_AS_WRITTEN = PlainSerializer(str, when_used="always")
_FOLDER = Allowed("a folder (put one with backslashes in single quotes)")

Flag = Annotated[bool, Allowed("true or false (also y, yes, t, on, 1; n, no, f, off, 0)")]
Count = Annotated[int, Field(ge=0), Allowed("a whole number, 0 or more")]
PositiveCount = Annotated[int, Field(ge=1), Allowed("a whole number, 1 or more")]
Backend = Annotated[Literal["native", "replay", "pir"], _ANY_CASE, Allowed("native, replay or pir")]
SpecializedSizes = Annotated[Literal["no", "0", "01"], _ANY_CASE, Allowed("no, 0 or 01")]
Folder = Annotated[Path, AfterValidator(_folder), _FOLDER]
OptionalFolder = Annotated[Path | None, AfterValidator(_folder), _FOLDER]
ReportList = Annotated[
    Reports,
    PlainValidator(Reports.parse),
    _AS_WRITTEN,
    Allowed(f"a list such as name[option],name with names from {', '.join(REPORTS)}"),
]
GraphIdList = Annotated[
    GraphIds,
    PlainValidator(lambda value: value if isinstance(value, GraphIds) else GraphIds.parse(value)),
    _AS_WRITTEN,
    Allowed("numbers and rising ranges, such as 1,3-5"),
]
