import pytest

import sot_hook


class Recorder:
    """A callback that notes each call, and lets it run."""

    def __init__(self):
        self.calls = []

    def __call__(self, function, args, kwargs):
        self.calls.append((function, args, kwargs))

    def saw(self, function):
        """The positional arguments of each call of one function. Finalisers may be offered at any time."""
        return [args for called, args, _ in self.calls if called is function]


@pytest.fixture
def recorder():
    yield Recorder()
    assert sot_hook.current() is None
