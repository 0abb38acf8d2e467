"""Until its last user has gone."""


def is_available() -> bool:
    return True
