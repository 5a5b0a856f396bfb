"""Puts our functions in place of some of transformers', for one thread and for a while."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# Our function for each seam, which is a class or a Python module, and a name in it.
Seams = Mapping[tuple[Any, str], Callable[..., Any]]

_ours: ContextVar[Seams | None] = ContextVar("seams", default=None)
_lock = threading.Lock()
_users: Counter[tuple[Any, str]] = Counter()
_stock: dict[tuple[Any, str], Callable[..., Any]] = {}


@contextmanager
def redirected(seams: Seams) -> Iterator[None]:
    """Other threads get the stock functions meanwhile, and torch.compile finds them afterwards."""
    with _lock:
        for seam in seams:
            if not _users[seam]:
                _stock[seam] = getattr(*seam)
                setattr(*seam, _switch(seam, _stock[seam]))
            _users[seam] += 1
    token = _ours.set(seams)
    try:
        yield
    finally:
        _ours.reset(token)
        with _lock:
            for seam in seams:
                _users[seam] -= 1
                if not _users[seam]:
                    setattr(*seam, _stock.pop(seam))


def _switch(seam: tuple[Any, str], stock: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (_ours.get() or {}).get(seam, stock)(*args, **kwargs)
