from collections.abc import Iterable, Sequence
from typing import Literal

from gen_plugins.text._table import Reader
from gen_plugins.text.chunk import Chunk

class Stream:
    def __init__(
        self,
        reader: Reader,
        stop: Sequence[str],
        stop_token_ids: Iterable[int],
        include_stop: bool,
        min_tokens: int,
    ) -> None: ...
    @property
    def finish_reason(self) -> Literal["stop", "error"] | None: ...
    @property
    def stop_reason(self) -> str | int | None: ...
    def step(self, token_id: int, /) -> str: ...
    def push(self, ids: Iterable[int], *, logprobs: Iterable[float] | None = None) -> Chunk: ...
    def finish(self) -> str: ...
