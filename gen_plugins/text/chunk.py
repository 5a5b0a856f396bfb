"""What `Stream.push` returns."""

from dataclasses import dataclass
from typing import Literal


@dataclass(slots=True)
class Token:
    """One token of a `Chunk` that came with logprobs.

    Attributes:
        text: The characters that this token completes, before any stop string is cut from them.
            A hidden stop token has none.
        bytes: The token's own bytes, whether or not they make whole characters.

    Examples:
        >>> token = Token(id=995, text=" world", bytes=b" world", logprob=-0.5)
    """

    id: int
    text: str
    bytes: bytes
    logprob: float


@dataclass(slots=True)
class Chunk:
    """The new text that `Stream.push` made of some ids.

    Attributes:
        token_ids: The ids that were consumed: all of them, unless the stream ended first.
        tokens: One for each consumed id, or None if no logprobs were given.

    Examples:
        >>> chunk = Chunk(text=" world", token_ids=[995], tokens=None, finish_reason=None)
    """

    text: str
    token_ids: list[int]
    tokens: list[Token] | None
    finish_reason: Literal["stop", "error"] | None
