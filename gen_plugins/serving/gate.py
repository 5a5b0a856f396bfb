"""Bounds the work that an engine has been given at one time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Gate:
    """First come, first served. No cost may be larger than the capacity."""

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._first_in_line, self._released = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def holding(self, cost: int) -> AsyncIterator[None]:
        if cost:
            async with self._first_in_line:
                while self._free < cost:
                    self._released.clear()
                    await self._released.wait()
                self._free -= cost
        try:
            yield
        finally:
            self._free += cost
            self._released.set()
