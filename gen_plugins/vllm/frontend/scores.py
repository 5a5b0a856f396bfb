"""A score on a served model: in the worker if it can be, and else as steps."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.per_prompt import items_of_each, named_lists
from gen_plugins.beam.query import Query
from gen_plugins.beam.search import NOT_A_NUMBER
from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.rows.arrays import Array, Ragged
from gen_plugins.rows.packed import unpack
from gen_plugins.trie.trie import item_count, view_of
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.recipes import Constraint
from gen_plugins.vllm.catalogs.requests import TrieRequest
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.front_end import FrontEnd
from gen_plugins.vllm.frontend.job import Ask, Interrupted, Job, in_worker
from gen_plugins.vllm.frontend.prompts import Rendered
from gen_plugins.vllm.frontend.steps import score_as_steps

MAX_CANDIDATES = 100_000  # For one prompt.


class _Candidates(NamedTuple):
    """What is to be scored after a prompt. Adjacent prompts with the same list share one."""

    constraint: Constraint
    parts: list[wire.Score]  # The distinct sequences, cut so that each part fits a turn in line.
    places: Ragged  # For each candidate, where its sequences are among those of all parts.


class ScoreBatch:
    """The scores of one call. Making it checks the arguments, and `job` gives a prompt's job.

    Args:
        given: The arguments of `gen_plugins.vllm.score`, by name.
    """

    def __init__(self, front_end: FrontEnd, given: Mapping[str, Any], prompts: int) -> None:
        if reason := front_end.why_no_search:
            raise InputError(f"items cannot be scored on an engine with {reason}")
        self._front_end, self.served = front_end, None
        self._options = SearchOptions(
            num_beams=1, score_eos=given["score_eos"], renormalize=given["renormalize"]
        )
        if given["choices"] is None:
            self.served = front_end.resolver.named(given["trie"])
            self.lists = items_of_each(given["items"], prompts)
        elif given["items"] is None and given["trie"] is None:
            self.lists = named_lists("choices", given["choices"], prompts)
        else:
            raise InputError("choices are texts of their own, so they take no trie and no items")
        self.counts = [self._count(*own) for own in self.lists]
        first_with = {id(own): number for number, (_, own) in enumerate(self.lists)}
        self._sharing = [first_with[id(own)] for _, own in self.lists]
        self._candidates = lru_cache(2)(self._prepare)
        self.written = 0  # The `completion_tokens` of its usage.

    def _count(self, name: str, listed: Any) -> int:
        if self.served is None and not isinstance(listed, list | tuple):
            raise InputTypeError(f"{name} must be a list of strings, not {listed!r:.60}")
        count = item_count(self.served.trie) if self.served and listed is None else len(listed)
        if count > MAX_CANDIDATES:
            raise InputError(
                f"{name}: a prompt may have {MAX_CANDIDATES:,} candidates, not {count:,}"
            )
        return count

    def _prepare(self, number: int) -> _Candidates:
        front_end, constraint, (name, ids) = self._front_end, self.served, self.lists[number]
        if constraint is None:
            constraint, ids = front_end.resolver.resolve(TrieRequest(choice=ids)), None
            if constraint is None:
                raise InputError(f"{name} cannot be scored: the tokenizer alters one of the texts")
        elif ids is not None:
            view_of(constraint.trie).check_known(ids, name)
        query, eos = Query(constraint.trie, self._options), front_end.eos_token_ids
        of_each, walk = query.scored_ends(ids), query.walk(eos)
        # In the order of their numbers, nodes of one depth that share a prefix are neighbours.
        ends, places = np.unique(of_each.values, return_inverse=True)
        paths = walk.paths(ends if walk.eos else walk.parents(ends))  # The nodes that must run.
        depth, turn = int(paths.lengths.max(initial=0)), front_end.settings.search_tokens
        fits = len(paths.values) <= turn or len(np.unique(paths.values)) <= turn
        turns = paths.starts[1:] // max(turn - depth + 1, 1)
        cuts = np.flatnonzero(np.diff(turns)) + 1
        part, parts = partial(wire.Score, constraint.recipe, eos, self._options, depth=depth), []
        for rows in np.split(np.arange(len(ends)), [] if fits else cuts):
            nodes = len(np.unique(paths.take(rows).values))
            parts.append(part(ends=ends[rows].astype(np.int32).tobytes(), nodes=nodes))
        return _Candidates(constraint, parts, Ragged(places, of_each.starts))

    def job(self, number: int, prompt: Rendered) -> Job[Array]:
        """float64 [candidates]: log-probabilities, each summed over its id's sequences."""
        constraint, parts, places = self._candidates(self._sharing[number])
        metrics.REQUESTS.labels(constraint.name, "score").inc()
        if not len(places):
            return np.empty(0)
        prompt.check_room("the longest candidate", parts[0].depth + 1)
        front_end, logprobs, why_steps = self._front_end, [], self._front_end.why_steps
        if parts[0].depth > (most := front_end.settings.search_tokens):
            why_steps = why_steps or f"one item has more tokens than search_tokens, {most}"
        for part in parts:
            self.written += part.nodes
            if not why_steps:
                result = yield from in_worker(Ask(prompt, [], part, tokens=part.nodes))
                if not (why_steps := result.declined):
                    logprobs += unpack(result.arrays)
                    continue
            front_end.check_steps("score", why_steps)
            ends = np.frombuffer(part.ends, np.int32).astype(np.int64)
            query = Query(constraint.trie, self._options)
            logprobs.append((yield from score_as_steps(prompt, query, ends)))
        joined = np.concatenate(logprobs, dtype=np.float64)
        if np.isnan(joined).any():
            raise Interrupted("error", NOT_A_NUMBER)
        return np.logaddexp.reduceat(joined[places.values], places.starts[:-1])
