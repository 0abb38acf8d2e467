"""One translation at a time for each table, so that threads that miss together share its result."""

from __future__ import annotations

import os
import threading
import time

from sot_guards import interrupts

# A translator can run user code, such as a finaliser or a log handler, that waits for the very thread that waits for
# it. So no wait is endless: once a translation has taken this long, other threads call the target instead.
MAX_WAIT_SECONDS = 3.0
_POLL_SECONDS = 0.002


class Claim:
    """A thread's turn to translate. Others poll it, so there is no lock for a fork to inherit."""

    def __init__(self) -> None:
        self.is_over = False
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._deadline = time.monotonic() + MAX_WAIT_SECONDS

    @property
    def is_held(self) -> bool:
        """A claim from before a fork is void in the child, where its thread may not exist."""
        return not self.is_over and self._process == os.getpid()

    @property
    def is_ours(self) -> bool:
        return self._thread == threading.get_ident()

    def wait(self) -> bool:
        """Whether the claim ended in time, and before any Ctrl-C."""
        while self.is_held:
            if time.monotonic() > self._deadline or interrupts.is_pending():
                return False
            time.sleep(_POLL_SECONDS)
        return True
