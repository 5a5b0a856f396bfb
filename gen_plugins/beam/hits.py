"""What a search returns."""

from dataclasses import dataclass
from typing import NamedTuple

from gen_plugins.rows.ids import ItemId


@dataclass(frozen=True)
class Hit:
    """One whole sequence of the catalog."""

    items: list[ItemId]  # Every item that has this sequence.
    token_ids: list[int]  # Without EOS.
    logprob: float  # The sum over the generated tokens.
    score: float  # (logprob + bonus) / length ** length_penalty


class Finish(NamedTuple):
    """A hit, with what engines report of each generated token, EOS included."""

    hit: Hit
    tokens: list[int]
    logprobs: list[float]
    ranks: list[int]  # Where the beam that wrote the token stood among its prompt's live beams.
    node: int  # Where the item ends.
