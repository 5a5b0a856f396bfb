"""How good a search's ranking is, against the targets and against the exact ranking.

Item ids are compared as text, since 17 and "17" name one item.
"""

import math
from collections import Counter
from collections.abc import Sequence, Set

from gen_plugins.beam.hits import Hit


def ranking_of(hits: Sequence[Hit]) -> list[str]:
    """The ids of the hits' items, best first.

    Items that share a sequence take consecutive ranks, in catalog order. An id with several
    sequences takes only its best rank.

    Example:
        >>> ranking_of([Hit([7, 3], [1], -1.0, -1.0), Hit([3, 5], [2], -2.0, -2.0)])
        ['7', '3', '5']
    """
    return list(dict.fromkeys(str(item) for hit in hits for item in hit.items))


class Tally:
    """The metrics of one way of searching at one cut-off `k`, over the prompts added so far."""

    def __init__(self, k: int) -> None:
        self._k = k
        self._sums: Counter[str] = Counter()

    def add(self, hits: Sequence[Hit], targets: Set[str], exact: Sequence[Hit] = ()) -> None:
        """Count one prompt, with its hits, its targets and any hits of an exact search."""
        top, best = ranking_of(hits)[: self._k], ranking_of(exact)[: self._k]
        ranks = [rank for rank, item in enumerate(top, 1) if item in targets]
        ideal = range(1, min(len(targets), self._k) + 1)
        self._sums.update(
            {
                "prompts": 1,
                "recall": len(ranks) / len(targets),
                "ndcg": _gain(ranks) / _gain(ideal),
                "mrr": 1 / ranks[0] if ranks else 0,
                "exact items": len(best),
                "exact found": len({*top} & {*best}),
                "hits": len(hits[: self._k]),
                "proven": sum(hit.proven for hit in hits[: self._k]),
            }
        )

    def metrics(self) -> dict[str, float | None]:
        """Each metric, from 0 to 1. A share of nothing is None."""
        return {
            "recall": self._share("recall", "prompts"),
            "ndcg": self._share("ndcg", "prompts"),
            "mrr": self._share("mrr", "prompts"),
            "exact_found": self._share("exact found", "exact items"),
            "proven": self._share("proven", "hits"),
        }

    def _share(self, part: str, whole: str) -> float | None:
        return self._sums[part] / self._sums[whole] if self._sums[whole] else None


def _gain(ranks: Sequence[int]) -> float:
    return sum(1 / math.log2(rank + 1) for rank in ranks)
