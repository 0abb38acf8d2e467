"""Generates the settings page and `.env.example` from the model: `python -m sot_env.reference FOLDER`."""

from __future__ import annotations

import argparse
import textwrap
from pathlib import Path

from sot_env.legacy import WITHOUT_EFFECT
from sot_env.model import Settings
from sot_env.variables import Variable, variables_of

_GENERATED = "Generated from sot_env.Settings by `python -m sot_env.reference .`"

_PAGE = """\
<!-- {generated} -->
# Settings

A setting takes its value from the first of these that gives one:

1. `sot.override(name=value)`, a context manager and decorator that is local to its thread or task
2. the environment variable `SOT_NAME`
3. `.env` in the working directory, or the file that the environment variable `SOT_ENV_FILE` names
4. the default

The environment and the file are read once, when a setting is first needed. `sot.settings()` gives the values
in force. [`.env.example`](../.env.example) lists every variable, ready to copy.

## Variables

| Variable | Default | Values | Effect |
| --- | --- | --- | --- |
{variables}

## Writing values

- Names and keywords may be in any letter case. An empty value means the default.
- In a folder, `~` and `$VARIABLE` are expanded. A relative folder starts at the working directory.
- `.env` may be UTF-8, UTF-16 or Latin-1, with any line endings. It may have `export`, quotes, spaces around `=`,
  comments and other programs' variables. If a name is repeated, the last value counts.
- `${{NAME}}` in `.env` stands for a variable from an earlier line or from the environment, as python-dotenv reads it.
- `STRICT_MODE` and `MIN_GRAPH_SIZE` are taken to be another program's if their values mean nothing to sot.
- A file that is not text, or whose settings a mixture of encodings would garble, raises `SettingsError`.
- An unknown `SOT_` name gives a warning with the nearest real one. A bad value raises `SettingsError`:

```text
SOT_BACKEND='fast' (from .env, line 3) is not valid: expected native, replay or pir
```

## Variables of Paddle's translator that have no effect

| Variable | Why |
| --- | --- |
{without_effect}
"""


def settings_page() -> str:
    """The text of docs/settings.md."""
    return _PAGE.format(
        generated=_GENERATED,
        variables="\n".join(map(_table_row, variables_of(Settings).values())),
        without_effect="\n".join(f"| `{name}` | {why} |" for name, why in WITHOUT_EFFECT.items()),
    )


def env_example() -> str:
    """The text of .env.example."""
    header = "# Copy this file to .env and uncomment what you change. The values shown are the defaults.\n"
    return "\n".join([f"{header}# {_GENERATED}\n", *map(_example_entry, variables_of(Settings).values())])


FILES = {"docs/settings.md": settings_page, ".env.example": env_example}


def _written_default(variable: Variable) -> str:
    field = variable.field
    return "" if field.default_factory or field.default is None else str(field.default).lower()


def _table_row(variable: Variable) -> str:
    names = " or ".join(f"`{name}`" for name in variable.names)
    default = _written_default(variable)
    return f"| {names} | {f'`{default}`' if default else 'empty'} | {variable.allowed} | {variable.field.description} |"


def _example_entry(variable: Variable) -> str:
    lines = [*textwrap.wrap(str(variable.field.description), 110), f"Values: {variable.allowed}"]
    return "".join(f"# {line}\n" for line in [*lines, f"{variable.names[0]}={_written_default(variable)}"])


def main() -> None:
    """Write both files."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the root of the repository")
    folder = parser.parse_args().folder
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text(), encoding="utf-8")


if __name__ == "__main__":
    main()
