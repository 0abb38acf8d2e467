"""Decides each setting from the environment, the `.env` file and the defaults, and remembers which gave it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sot_env.env_file import Assignment, read_env_file
from sot_env.errors import SettingsError, SettingsWarning
from sot_env.legacy import WITHOUT_EFFECT
from sot_env.variables import PREFIX, Variable, nearest

ENV_FILE = "SOT_ENV_FILE"

Layer = dict[str, Assignment]


@dataclass(frozen=True, slots=True)
class Environment:
    """Each field's value and origin, and the variables that are set to no effect, with the reason."""

    values: dict[str, Any]
    origins: dict[str, str]
    ignored: dict[str, str]


def read_environment(variables: Mapping[str, Variable]) -> Environment:
    """Read the process's environment and its `.env` file as they are now."""
    real = {ENV_FILE, *(name for variable in variables.values() for name in variable.names)}
    layers = _read_layers(real)
    _warn_of_misspellings(layers, real)
    ignored = {name: why for name, why in WITHOUT_EFFECT.items() if _strongest(layers, [name])}
    values, origins = {}, {}
    for field, variable in variables.items():
        ignored |= _drop_foreign(layers, variable)
        if found := _strongest(layers, variable.names):
            values[field] = variable.parse(found.value, name=found.name, origin=found.origin)
            origins[field] = found.origin if found.name == variable.names[0] else f"{found.origin}, as {found.name}"
        else:
            values[field], origins[field] = variable.default(), "the default"
    return Environment(values, origins, ignored)


def _drop_foreign(layers: Iterable[Layer], variable: Variable) -> dict[str, str]:
    """A name without the prefix is another program's if its value means nothing here. Says why each was dropped."""
    dropped = {}
    for layer in layers:
        for name in layer.keys() & variable.names[1:]:
            try:
                variable.parse(layer[name].value, name=name, origin=layer[name].origin)
            except SettingsError as error:
                dropped[layer.pop(name).name] = f"{error}. It is taken to be another program's."
    return dropped


def _read_layers(real: set[str]) -> list[Layer]:
    """The places that can set a variable, strongest first."""
    # Upper case sorts first: reversed, it wins over other spellings of the same name.
    names = sorted(os.environ, reverse=True)
    process = _layer(Assignment(name.upper(), os.environ[name], "the environment") for name in names)
    path = _env_file(process)
    if path is None:
        return [process]
    known = real | WITHOUT_EFFECT.keys()
    return [process, _layer(read_env_file(path, lambda name: _has_prefix(name) or name in known))]


def _has_prefix(name: str) -> bool:
    return name.replace("-", "_").startswith(PREFIX)


def _layer(assignments: Iterable[Assignment]) -> Layer:
    return {assignment.name: assignment for assignment in assignments}


def _env_file(process: Layer) -> Path | None:
    named = process[ENV_FILE].value.strip() if ENV_FILE in process else ""
    path = Path(named).expanduser() if named else Path(".env")
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 - never raises. A folder .env is a virtualenv.
        return path
    if named:
        raise SettingsError(f"{ENV_FILE}={named!r} (from the environment) is not valid: expected a file that exists")
    return None


def _strongest(layers: Iterable[Layer], names: Iterable[str]) -> Assignment | None:
    for layer in layers:
        if found := [layer[name] for name in names if name in layer]:
            return next((assignment for assignment in found if assignment.value.strip()), found[0])
    return None


def _warn_of_misspellings(layers: Iterable[Layer], real: set[str]) -> None:
    for layer in layers:
        for name, assignment in layer.items():
            if _has_prefix(name) and name not in real and name not in WITHOUT_EFFECT:
                message = f"{name} (from {assignment.origin}) is not a setting. Did you mean {nearest(name, real)}?"
                warnings.warn(message, SettingsWarning, stacklevel=1)
