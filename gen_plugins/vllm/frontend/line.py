"""The line in which searches wait, so that an engine is never given too many at once."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar

Result = TypeVar("Result")


class Line:
    """First come, first served. Each has a cost in tokens, which may not exceed `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self.waiting = 0  # How many are in line.
        self._first_in_line, self._released = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def turn(self, cost: int) -> AsyncIterator[None]:
        """Wait until `cost` is free, and hold it for the block. A cost of 0 never waits."""
        if cost:
            self.waiting += 1
            try:
                async with self._first_in_line:
                    while self._free < cost:
                        self._released.clear()
                        await self._released.wait()
                    self._free -= cost
            finally:
                self.waiting -= 1
        try:
            yield
        finally:
            self._free += cost
            self._released.set()


async def all_or_none(work: Iterable[Awaitable[Result]]) -> list[Result]:
    """If one fails or the caller is cancelled, so are the others, which aborts their requests."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
