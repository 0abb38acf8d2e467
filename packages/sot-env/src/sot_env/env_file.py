"""Reads sot's variables from a `.env` file."""

from __future__ import annotations

import io
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dotenv import dotenv_values

from sot_env.errors import SettingsError
from sot_env.variables import PREFIX

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")  # the last covers Latin-1
# python-dotenv knows only a lower-case `export`. Joining files leaves byte-order marks at the starts of lines.
_PREAMBLE = re.compile(r"^[ \t\ufeff]*(?:(?:export|set)[ \t]+|\$env:)?", re.IGNORECASE | re.MULTILINE)
_NAME = re.compile(r"^['\"]?([\w-]+).*", re.MULTILINE)
# A symbol beside another character outside ASCII, as in "donnÃ©es": what Latin-1 makes of a multi-byte character.
_MOJIBAKE = re.compile(r"[^\0-\x7f][^\0-\x7fÀ-ÿ]|[^\0-\x7fÀ-ÿ][^\0-\x7f]")


@dataclass(frozen=True, slots=True)
class Assignment:
    """A value as it was written, with the upper-case name of its variable."""

    name: str
    value: str
    origin: str


def read_env_file(path: Path, is_ours: Callable[[str], bool]) -> Iterator[Assignment]:
    """The last assignment to each of our variables. Other programs' lines may be malformed."""
    text, encoding = _read_text(path)
    text = _PREAMBLE.sub("", text)
    values = _parse(text)
    multi_line = [value for value in values.values() if value and "\n" in value]
    last_lines = {
        line[1].upper(): line
        for line in _NAME.finditer(text)
        if is_ours(line[1].upper()) and not any(f"\n{line[0]}\n" in value for value in multi_line)
    }
    for name, line in last_lines.items():
        number = text.count("\n", 0, line.start()) + 1
        origin, value = f"{path}, line {number}", values.get(line[1]) or ""
        if line[1] not in values or line[1] not in _parse(text[line.start() :]):
            if name.startswith(PREFIX):
                raise SettingsError(f"{line[0]!r} (from {origin}) is not valid: expected NAME=value, all quotes closed")
        elif "\ufffd" in value or (encoding == "cp1252" and _MOJIBAKE.search(value)):
            raise SettingsError(f"{name}={value!r} (from {origin}) is garbled: save the whole file as UTF-8")
        else:
            yield Assignment(name, value, origin)


def _read_text(path: Path) -> tuple[str, str]:
    """The text, with Unix line endings, and its encoding."""
    import chardet  # slow to load, and most processes have no file to read

    try:
        data = path.read_bytes()
    except OSError as error:
        raise SettingsError(f"cannot read the settings file {path}: {error.strerror}") from None
    encoding = chardet.detect(data, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    if encoding is None:
        raise SettingsError(f"cannot read the settings file {path}: it is not text in UTF-8, UTF-16 or Latin-1")
    text = io.TextIOWrapper(io.BytesIO(data), encoding, errors="replace").read()
    # PowerShell's >> appends UTF-16 to a file of any encoding, and the settings in one part would be lost.
    if data.replace(b"\0", b"").upper().count(PREFIX.encode()) > text.upper().count(PREFIX):
        raise SettingsError(f"cannot read the settings file {path}: it mixes encodings, so save it again as UTF-8")
    return text, encoding


def _parse(text: str) -> dict[str, str | None]:
    """python-dotenv logs each line that it skips, which is no news to the owner of another program's line."""
    logger, silence = logging.getLogger("dotenv.main"), logging.Filter("nothing")
    logger.addFilter(silence)
    try:
        return dotenv_values(stream=io.StringIO(text))
    finally:
        logger.removeFilter(silence)
