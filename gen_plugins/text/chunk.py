"""What `Stream.push` returns."""

from dataclasses import dataclass
from typing import Literal


@dataclass(slots=True)
class Token:
    id: int
    text: str
    """The characters that this token completes."""
    bytes: bytes
    """The token's own bytes, whether or not they make whole characters."""
    logprob: float


@dataclass(slots=True)
class Chunk:
    text: str
    token_ids: list[int]
    """The ids that were consumed: all of them, unless the stream ended first."""
    tokens: list[Token] | None
    """One for each consumed id if the chunk came with logprobs, and otherwise None."""
    finish_reason: Literal["stop", "error"] | None
