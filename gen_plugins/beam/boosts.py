"""Gives each prompt's query the bonuses of its `boost`."""

from collections.abc import Sequence
from typing import Any

from gen_plugins.beam.per_prompt import each_once, one_for_each
from gen_plugins.beam.query import Query
from gen_plugins.trie.bonuses import Booster


def boosted(queries: Sequence[Query], boost: Any) -> list[Query]:
    """Add the bonuses to each query. Prompts with the same boost share the work."""
    named = [("boost", own) for own in one_for_each("boosts", boost, len(queries))]
    return [
        query._replace(bonuses=booster.on(query.trie, query.options.max_new_tokens))
        for query, booster in zip(
            queries, each_once(lambda _, own: Booster(own), named), strict=True
        )
    ]
