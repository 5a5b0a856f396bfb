"""Recall, NDCG and MRR of a search's hits. Ids are compared as text, so 17 and "17" are one."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from gen_plugins.errors import InputError, InputTypeError


def evaluate(hits: Iterable[Any], targets: Iterable[Any], *, k: int = 10) -> dict[str, float]:
    """Measure how well each prompt's top `k` items match its targets, as `gen-plugins eval` does.

    Items that share a hit take consecutive ranks, and an id counts only at its best rank.

    Args:
        hits: For each prompt, its hits, best first: `Hit`s, the objects that the search route
            returns, or plain ids.
        targets: For each prompt, the right item's id, or a list of ids.
        k: How many items count.

    Returns:
        Three of trec_eval's measures, each a mean over the prompts. `recall` is the share of the
        targets that are in the top k. `ndcg` is the sum of `1 / log2(rank + 1)` over those, divided
        by its greatest possible value. `mrr` is `1 / rank` of the first of them, or 0.

    Examples:
        >>> evaluate([["saw", "nail"], ["vise"]], ["nail", ["saw", "awl"]], k=2)["mrr"]
        0.25
    """
    if not isinstance(k, Integral) or isinstance(k, bool):
        raise InputTypeError(f"k must be an integer, not {k!r:.60}")
    if k < 1:
        raise InputError(f"k must be at least 1, not {k}")
    hits, targets = _listed(hits, "hits"), _listed(targets, "targets")
    if not hits or len(hits) != len(targets):
        raise InputError(
            "hits and targets need one entry for each prompt, and at least one prompt. There are "
            f"{len(hits):,} lists of hits and {len(targets):,} targets"
        )
    recall = ndcg = mrr = 0.0
    for row, (found, target) in enumerate(zip(hits, targets, strict=True)):
        target = target.tolist() if hasattr(target, "tolist") else target
        several = target if isinstance(target, list | tuple | set | frozenset) else [target]
        wanted = {_id(each, f"targets[{row}]") for each in several}
        if not wanted:
            raise InputError(f"targets[{row}] is empty: each prompt needs at least one target")
        top = top_items(found, k, f"hits[{row}]")
        if ranks := [rank for rank, item in enumerate(top, 1) if item in wanted]:
            recall += len(ranks) / len(wanted)
            ndcg += _gain(ranks) / _gain(range(1, min(len(wanted), k) + 1))
            mrr += 1 / ranks[0]
    return {"recall": recall / len(hits), "ndcg": ndcg / len(hits), "mrr": mrr / len(hits)}


def top_items(hits: Iterable[Any], k: int, name: str = "hits") -> list[str]:
    """The first `k` distinct ids among one prompt's hits. `name` is what errors call them."""
    top: dict[str, None] = {}
    for hit in _listed(hits, name):
        ids = hit.get("items") if isinstance(hit, dict) else getattr(hit, "items", [hit])
        for each in ids if isinstance(ids, list) else [ids]:
            top[_id(each, name)] = None
        if len(top) >= k:
            break
    return list(top)[:k]


def _listed(given: Any, name: str) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InputTypeError(f"{name} must be a list, not {given!r:.60}")
    return list(given)


def _id(given: Any, name: str) -> str:
    """An id as text. The scalars of NumPy and torch count as their values."""
    if type(given) not in (int, str):
        given = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(given, int | str) or isinstance(given, bool):
            raise InputTypeError(f"{name}: an item id is an int or a string, not {given!r:.60}")
    return str(given)


def _gain(ranks: Iterable[int]) -> float:
    return sum(1 / math.log2(rank + 1) for rank in ranks)
