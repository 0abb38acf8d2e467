"""Reads a `.env` file, however an editor or a shell saved it."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dotenv.parser import parse_stream

from sot_env.errors import SettingsError

# The parser knows only a lower-case `export`, and would take the rest for other programs' variables.
_SHELL_KEYWORD = re.compile(r"^[^\S\n]*(?:(?:export|set)[^\S\n]+|\$env:)", re.IGNORECASE | re.MULTILINE)
_LEADING_NAME = re.compile(r"\s*(\w*)")


@dataclass(frozen=True, slots=True)
class Assignment:
    """A value as it was written, with the upper-case name of its variable."""

    name: str
    value: str
    origin: str


def read_env_file(path: Path, is_ours: Callable[[str], bool]) -> Iterator[Assignment]:
    """The file's assignments, in order. Malformed lines are an error only if they set one of our variables."""
    try:
        text = _SHELL_KEYWORD.sub("", _decode(path.read_bytes()))
    except OSError as error:
        raise SettingsError(f"cannot read the settings file {path}: {error.strerror}") from None
    for binding in parse_stream(io.StringIO(text)):
        # A binding begins with the blank lines above it, and an unclosed quote extends it downwards.
        lines = [
            (line, f"{path}, line {number}")
            for number, line in enumerate(binding.original.string.split("\n"), binding.original.line)
            if line.strip()
        ]
        if binding.key:
            yield Assignment(binding.key.upper(), binding.value or "", origin=lines[0][1])
        elif binding.error and any(is_ours(_LEADING_NAME.findall(line)[0].upper()) for line, _ in lines):
            line, origin = lines[0]
            raise SettingsError(f"{line.strip()!r} (from {origin}) is not valid: expected NAME=value, quotes closed")


def _decode(data: bytes) -> str:
    encoding = json.detect_encoding(data)  # by the byte-order mark, or by where the zero bytes are
    if not encoding.startswith("utf-8"):
        data = data.decode(encoding, errors="replace").encode()
    # PowerShell's >> appends UTF-16 to a file of any encoding, and joining files leaves marks in the middle.
    lines = data.replace(b"\xff\xfe", b"").replace(b"\0", b"").splitlines()
    return "\n".join(_decode_line(line).lstrip("\ufeff") for line in lines)


def _decode_line(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", errors="replace")
