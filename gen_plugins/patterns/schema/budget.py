"""The limits on the CPU time that one schema may cost."""

import time

from gen_plugins.errors import InputError

MAX_REWRITE_SECONDS, MAX_COMPILE_SECONDS = 2, 10
_TOO_INTRICATE = (
    "the schema is too intricate: {} it would take over {:.2g} s of CPU. Use fewer unions, "
    "patterns or optional keys, and maxLength in place of a pattern's long repeat"
)


class OutOfTime(InputError):
    """Rewriting a schema has used up its time."""


class Budget:
    """Bounds the CPU time of one schema, since merging unions multiplies the work.

    Our own time is measured. xgrammar cannot be interrupted, so its time is estimated beforehand.
    """

    def __init__(self, text: str, seconds: float = MAX_REWRITE_SECONDS) -> None:
        self._seconds = seconds + min(len(text) / 1e6, 3)  # Large enums must become tries.
        self._deadline = time.thread_time() + self._seconds
        self._soonest = time.monotonic() + self._seconds  # This clock is far cheaper to read.
        self.compile_seconds: float = MAX_COMPILE_SECONDS  # What is left.

    def spend(self, compile_seconds: float = 0) -> None:
        """Raises once either limit is passed. Every loop that a schema can multiply calls it."""
        self.compile_seconds -= compile_seconds
        if self.compile_seconds < 0:
            raise InputError(_TOO_INTRICATE.format("compiling", MAX_COMPILE_SECONDS))
        if time.monotonic() > self._soonest and time.thread_time() > self._deadline:
            raise OutOfTime(_TOO_INTRICATE.format("rewriting", self._seconds))
