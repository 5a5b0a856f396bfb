"""Runs several ways of searching on the same cases, and keeps their metrics and times."""

import time
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from gen_plugins.beam.hits import Hit
from gen_plugins.beam.options import SearchOptions
from gen_plugins.errors import InputError
from gen_plugins.evaluation import evaluate, top_items
from gen_plugins.rows.ids import as_ids

from .engines import Engine
from .jobs import Job, Jobs

EXACT = "exact"  # The name of the search that the others are held against.


class Case(NamedTuple):
    """A prompt, and the ids of the items that it should get."""

    job: Job
    targets: frozenset[str]
    absent: int  # How many of the targets the catalog lacks.
    hidden: int  # How many more the filters leave out.

    @staticmethod
    def of(jobs: Jobs, given: dict[str, Any]) -> "Case":
        """Read a line's fields. It raises a `GenPluginsError` if they are wrong."""
        if (target := given.get("target")) is None or target == []:
            raise InputError("give target: an item's id, or a list of ids")
        as_ids(listed := target if isinstance(target, list) else [target], "target")
        job, targets = jobs.of(given), frozenset(map(str, listed))
        known = [each for each in targets if jobs.catalog.sequences(each)]
        hidden = sum(not job.trie.sequences(each) for each in known)
        return Case(job, targets, len(targets) - len(known), hidden)


class Evaluation:
    """The results so far.

    Args:
        searches: The options of each way of searching, by its name.
        cutoffs: The values of k.
    """

    def __init__(
        self, engine: Engine, searches: dict[str, SearchOptions], cutoffs: list[int]
    ) -> None:
        self._engine, self._searches = engine, searches
        self._tallies = {name: {k: Counter[str]() for k in cutoffs} for name in searches}
        self._seconds = dict.fromkeys(searches, 0.0)
        self.counts: Counter[str] = Counter()

    def add(self, cases: list[Case]) -> list[Case]:
        """Search for the cases in every way, and return them. If it raises, nothing is counted.

        So all the ways are always measured on the same cases.
        """
        jobs, found, seconds = [case.job for case in cases], {}, {}
        for name, options in self._searches.items():
            if not self.counts:  # An engine's first search checks the model and compiles kernels.
                self._engine.search(jobs[:1], options)
            self._engine.forget_prompts()
            start = time.perf_counter()
            found[name] = self._search(jobs, options)
            seconds[name] = time.perf_counter() - start
        for name, tallies in self._tallies.items():
            self._seconds[name] += seconds[name]
            for k, sums in tallies.items():
                means = evaluate(found[name], [case.targets for case in cases], k=k)
                sums.update({metric: mean * len(cases) for metric, mean in means.items()})
                for row, hits in enumerate(found[name]):
                    best = top_items(found[EXACT][row], k) if EXACT in found else []
                    sums.update(exact=len(best), found=len({*best} & {*top_items(hits, k)}))
                    sums.update(hits=len(hits[:k]), proven=sum(hit.proven for hit in hits[:k]))
        for case in cases:
            self.counts.update(
                cases=1, targets=len(case.targets), absent=case.absent, hidden=case.hidden
            )
        return cases

    def _search(self, jobs: list[Job], options: SearchOptions) -> list[list[Hit]]:
        """Where an id has several sequences, the exact top k items need more than k hits."""
        found = self._engine.search(jobs, options)
        for row, job in enumerate(jobs if options.exact else ()):
            count = k = options.num_beams
            while len(found[row]) == count and len(top_items(found[row], k)) < k:
                count *= 2
                (found[row],) = self._engine.search([job], replace(options, num_beams=count))
        return found

    def results(self) -> list[dict[str, Any]]:
        """A row for each k and each way of searching."""
        rows, cases = [], self.counts["cases"]
        for k in next(iter(self._tallies.values())):
            for name, tallies in self._tallies.items():
                sums = tallies[k]
                means = {metric: sums[metric] / cases for metric in ("recall", "ndcg", "mrr")}
                shares = {
                    "exact_found": sums["found"] / sums["exact"] if sums["exact"] else None,
                    "proven": sums["proven"] / sums["hits"] if sums["hits"] else None,
                    "seconds_per_case": self._seconds[name] / cases,
                }
                rows.append({"k": k, "search": name} | means | shares)
        return rows
