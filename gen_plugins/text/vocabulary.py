"""What a tokenizer's decoding comes down to, when a table can express it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from gen_plugins.errors import InputError
from gen_plugins.text.limits import MAX_FILE_BYTES, MAX_TOKEN_BYTES, MAX_VOCABULARY

Piece = TypeVar("Piece", str, bytes)


@dataclass(frozen=True)
class Vocabulary:
    """The bytes of each token. A text is its tokens' pieces, joined and read as UTF-8.

    An *opener* is a token's piece at the very start of a text, where many tokenizers drop a space.
    """

    pieces: list[bytes]  # [vocabulary]. An id that is not in use has an empty piece and opener.
    special: Collection[int]  # The ids that `skip_special_tokens` hides.
    openers: list[bytes] | None = None  # [vocabulary]
    opens_until_text: bool = False  # A text is still at its start after an empty opener.

    def __post_init__(self) -> None:
        check_id(len(self.pieces) - 1 if self.pieces else 0)
        for pieces in (self.pieces, self.openers or []):
            if (longest := max(map(len, pieces), default=0)) > MAX_TOKEN_BYTES:
                raise InputError(f"a token has {longest:,} bytes; the limit is {MAX_TOKEN_BYTES:,}")
            if (total := sum(map(len, pieces))) > MAX_FILE_BYTES:
                raise InputError(
                    f"the tokens have {total:,} bytes; the limit is {MAX_FILE_BYTES:,}"
                )

    def without(self, ids: Collection[int]) -> "Vocabulary":
        """A copy in which these ids decode to nothing."""

        def emptied(pieces: list[bytes]) -> list[bytes]:
            return [b"" if i in ids else piece for i, piece in enumerate(pieces)]

        openers = self.openers and emptied(self.openers)
        return replace(self, pieces=emptied(self.pieces), openers=openers) if ids else self


def check_id(token_id: object) -> None:
    if not isinstance(token_id, int):
        raise InputError(f"token id {token_id!r} is not an integer")
    if not 0 <= token_id < MAX_VOCABULARY:
        raise InputError(f"token id {token_id} is not between 0 and {MAX_VOCABULARY - 1:,}")


def by_id(pieces: Mapping[int, Piece], unused: Piece) -> list[Piece]:
    """A list with each piece at its id."""
    if not pieces:
        raise InputError("the vocabulary is empty")
    check_id(min(pieces))
    check_id(max(pieces))
    return [pieces.get(token_id, unused) for token_id in range(max(pieces) + 1)]
