"""The line in which the requests of searches and scores wait, so that callers take turns."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(eq=False)
class Caller:
    """One HTTP request, or one call of `search_async`, however many prompts it has."""

    priority: int = 0  # The lowest goes first, as in vLLM.
    share: int = 0  # How much of the engine its requests hold now.


@dataclass(eq=False)
class _Place:
    seats: int
    tokens: int
    is_in: asyncio.Event = field(default_factory=asyncio.Event)


class FairLine:
    """Lets requests into the engine while it has `seats` and `tokens` for them.

    The next to enter belongs to the caller with the first priority, then with the least share of
    the engine, then with the longest wait. Nothing passes it, so a large request is not starved.
    """

    def __init__(self, seats: int, tokens: int) -> None:
        self.seats, self.tokens = self._free_seats, self._free_tokens = seats, tokens
        self.waiting: dict[Caller, list[_Place]] = {}  # Callers are in the order of their wait.

    async def enter(self, caller: Caller, seats: int, tokens: int) -> Callable[..., None]:
        """Wait for a turn. Returns the function to call when the request has left the engine."""
        place = _Place(min(seats, self.seats), min(tokens, self.tokens))

        def leave(*_: object) -> None:
            if place.is_in.is_set():
                self._hold(caller, place, -1)
            else:
                self.waiting[caller].remove(place)
            self._to_the_back(caller)
            self._admit()

        self.waiting.setdefault(caller, []).append(place)
        self._admit()
        try:
            await place.is_in.wait()
        except BaseException:
            leave()
            raise
        return leave

    def _admit(self) -> None:
        while self.waiting:
            caller = min(self.waiting, key=lambda each: (each.priority, each.share))
            place = self.waiting[caller][0]
            if place.seats > self._free_seats or place.tokens > self._free_tokens:
                return
            self._hold(caller, self.waiting[caller].pop(0), 1)
            self._to_the_back(caller)
            place.is_in.set()

    def _hold(self, caller: Caller, place: _Place, sign: int) -> None:
        self._free_seats -= sign * place.seats
        self._free_tokens -= sign * place.tokens
        # Its part of the seats or of the tokens, whichever is larger, over a common denominator.
        caller.share += sign * max(place.seats * self.tokens, place.tokens * self.seats)

    def _to_the_back(self, caller: Caller) -> None:
        if places := self.waiting.pop(caller, None):
            self.waiting[caller] = places
