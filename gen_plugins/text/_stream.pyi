from collections.abc import Iterable
from typing import Literal

from gen_plugins.text._table import Reader
from gen_plugins.text.chunk import Chunk

class Stream:
    """The text of one sequence as it is generated. `Detokenizer.stream` makes one."""
    def __init__(
        self, reader: Reader, stop: list[str], ids: list[int], include: bool, min_tokens: int, /
    ) -> None: ...
    @property
    def finish_reason(self) -> Literal["stop", "error"] | None:
        """None while the stream is open. After a stop or an error, no more ids are consumed."""
    @property
    def stop_reason(self) -> str | int | None:
        """The stop string, the stop token's id, or the error's message."""
    def step(self, token_id: int, /) -> str:
        """The new text, or "" while a character or a possible stop string is incomplete."""
    def push(self, ids: Iterable[int], *, logprobs: Iterable[float] | None = None) -> Chunk:
        """Decode several tokens. With a logprob for each id, the chunk also has `tokens`."""
    def finish(self) -> str:
        """End the text, and return whatever was held back."""
