"""What a mistake in the settings raises or warns."""


class SettingsError(ValueError):
    """A setting cannot be used. The message is one line, fit to show without a traceback."""


class SettingsWarning(UserWarning):
    """A variable looks like one of sot's, but is not."""
