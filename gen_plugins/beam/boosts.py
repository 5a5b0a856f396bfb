"""Gives each prompt's query the bonuses of its `boost`."""

from collections.abc import Sequence
from typing import Any

from gen_plugins.beam.query import Query
from gen_plugins.errors import InputError
from gen_plugins.trie.bonuses import Bonuses, bonuses_of


def boost_of_each(boost: Any, prompts: int) -> Sequence[Any]:
    """`boost` is one for all prompts, or a list with one for each."""
    if not isinstance(boost, list | tuple):
        return [boost] * prompts
    if len(boost) != prompts:
        raise InputError(f"there are {len(boost)} boosts for {prompts} prompts")
    return boost


def boosted(queries: Sequence[Query], boost: Any) -> list[Query]:
    """Add the bonuses to each query. Prompts with the same trie and boost share theirs."""
    made: dict[tuple[int, int, int | None], Bonuses | None] = {}
    result = []
    for query, own in zip(queries, boost_of_each(boost, len(queries)), strict=True):
        limit = query.options.max_new_tokens
        if (key := (id(query.trie), id(own), limit)) not in made:
            made[key] = bonuses_of(query.trie, own, limit)
        result.append(query._replace(bonuses=made[key]))
    return result
