"""Typed settings for sot, from the environment and `.env`, with overrides local to a thread or task."""

from sot_env.active import ACTIVE, ignored_variables, origins, override, reload, settings
from sot_env.errors import SettingsError, SettingsWarning
from sot_env.model import Settings

__all__ = [
    "ACTIVE",
    "Settings",
    "SettingsError",
    "SettingsWarning",
    "ignored_variables",
    "origins",
    "override",
    "reload",
    "settings",
]
