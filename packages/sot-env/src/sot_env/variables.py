"""A settings model seen from outside: each field as a variable with names, a default and a parser."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from sot_env.errors import SettingsError
from sot_env.values import Allowed

PREFIX = "SOT_"


@dataclass(frozen=True, slots=True)
class AlsoRead:
    """Annotates a field with a second, weaker name: the one that Paddle's translator reads."""

    name: str


class Variable:
    """One field, as a user sets it."""

    def __init__(self, field_name: str, field: FieldInfo) -> None:
        self.field = field
        self.names = (PREFIX + field_name.upper(), *(m.name for m in field.metadata if isinstance(m, AlsoRead)))
        self.allowed = next(m.text for m in field.metadata if isinstance(m, Allowed))
        self._adapter: TypeAdapter[object] = TypeAdapter(field.rebuild_annotation())

    def default(self) -> object:
        """The value when nothing sets it."""
        return self._adapter.validate_python(self.field.get_default(call_default_factory=True))

    def parse(self, value: object, *, name: str, origin: str) -> object:
        """Convert a value that was written for `name` in `origin`. An empty one means the default."""
        if isinstance(value, str):
            value = value.strip() or None
        if value is None:
            return self.default()
        try:
            return self._adapter.validate_python(value)
        except ValidationError:
            raise SettingsError(f"{name}={value!r} (from {origin}) is not valid: expected {self.allowed}") from None


@functools.cache
def variables_of(model: type[BaseModel]) -> Mapping[str, Variable]:
    """The variables of a model, by field name."""
    return {name: Variable(name, field) for name, field in model.model_fields.items()}


def nearest(name: str, known: Iterable[str]) -> str:
    """The known name that a misspelt one most probably meant."""
    return difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]
