"""Gives each prompt's query the bonuses of its `boost`."""

from collections.abc import Sequence
from typing import Any

from gen_plugins.beam.per_prompt import one_for_each
from gen_plugins.beam.query import Query
from gen_plugins.trie.bonuses import Bonuses, bonuses_of


def boosted(queries: Sequence[Query], boost: Any) -> list[Query]:
    """Add the bonuses to each query. Prompts with the same trie and boost share theirs."""
    made: dict[tuple[int, int, int | None], Bonuses | None] = {}
    result = []
    for query, own in zip(queries, one_for_each("boosts", boost, len(queries)), strict=True):
        limit = query.options.max_new_tokens
        if (key := (id(query.trie), id(own), limit)) not in made:
            made[key] = bonuses_of(query.trie, own, limit)
        result.append(query._replace(bonuses=made[key]))
    return result
