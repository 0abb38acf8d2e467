"""One translation at a time for each table, so that threads that miss together share its result."""

from __future__ import annotations

import os
import threading
import time

# A translator can run user code, such as a finaliser or a log handler, that waits for the very thread that waits for
# it. So no wait is endless: once a translation has taken this long, other threads call the target instead.
MAX_WAIT_SECONDS = 3.0
_POLL_SECONDS = 0.002


class Claim:
    """A thread's turn to translate, which lasts while it is inside `with claim.active`.

    `active` is a lock because Ctrl-C cannot come between a lock and its `with`. Others only look at it: one that took
    it could be interrupted before giving it back.
    """

    def __init__(self) -> None:
        self.active = threading.Lock()
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._deadline = time.monotonic() + MAX_WAIT_SECONDS

    @property
    def is_held(self) -> bool:
        """A claim that a fork has inherited is void, since its thread may not exist in the child."""
        return self.active.locked() and self._process == os.getpid()

    @property
    def is_ours(self) -> bool:
        return self._thread == threading.get_ident()

    def wait(self) -> bool:
        """Whether the claim ended in time."""
        while self.is_held:
            if time.monotonic() > self._deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True
