"""One prompt's score on a served model: in the worker if it can be, and else as steps."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.per_prompt import each_once, items_of_each, named_lists
from gen_plugins.beam.query import Query
from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.rows.arrays import Array, Ragged
from gen_plugins.rows.ids import Ids
from gen_plugins.trie.trie import view_of
from gen_plugins.trie.walk import Walk
from gen_plugins.vllm.catalogs.recipes import Constraint
from gen_plugins.vllm.catalogs.requests import TrieRequest, checked_name
from gen_plugins.vllm.catalogs.resolver import Resolver
from gen_plugins.vllm.frontend.served_search import MAX_STEPPED_BEAMS, Engine
from gen_plugins.vllm.frontend.steps import ScoreSteps

MAX_CANDIDATES = 100_000  # For one prompt.


class Part(NamedTuple):
    """The sequences that one request scores."""

    ends: Array  # int64 [sequences]: the node where each ends.
    nodes: int  # How many tokens the model must run for them.


class Candidates(NamedTuple):
    """What is to be scored after a prompt. Prompts that have the same list share one."""

    constraint: Constraint
    options: SearchOptions
    parts: list[Part]
    places: Ragged  # For each candidate, where its sequences are among those of all parts.
    longest: int  # How many tokens the longest sequence scores, EOS included.


def candidates_of_each(
    resolver: Resolver, engine: Engine, given: Mapping[str, Any], prompts: int
) -> list[Candidates]:
    """Check a score's arguments, and find each prompt's candidates.

    Args:
        given: It has `trie`, `items`, `choices`, `score_eos` and `renormalize`.
    """
    options = SearchOptions(
        num_beams=1, score_eos=given["score_eos"], renormalize=given["renormalize"]
    )

    def of_texts(name: str, texts: Any) -> Candidates:
        if not isinstance(texts, list | tuple):
            raise InputTypeError(f"{name} must be a list of strings, not {texts!r:.60}")
        _check_count(name, len(texts))
        if (constraint := resolver.resolve(TrieRequest(choice=texts))) is None:
            raise InputError(f"{name} cannot be scored: the tokenizer alters one of the texts")
        return _candidates(constraint, None, options, engine)

    def of_ids(name: str, ids: Ids | None) -> Candidates:
        view = view_of(served.trie)
        _check_count(name, view.count if ids is None else len(ids))
        if ids is not None:
            view.check_known(ids, name)
        # In a trie of these items alone no other moves are listed, but `renormalize` needs them.
        own = resolver.narrowed(served, ids) if ids and not options.over_allowed else served
        return _candidates(own, ids, options, engine)

    if given["choices"] is not None:
        if given["items"] is not None or given["trie"] is not None:
            raise InputError("choices are texts of their own, so they take no trie and no items")
        return each_once(of_texts, named_lists("choices", given["choices"], prompts))
    (served,) = resolver.resolve_each([TrieRequest(checked_name(given["trie"]))])
    return each_once(of_ids, items_of_each(given["items"], prompts))


def _check_count(name: str, count: int) -> None:
    if count > MAX_CANDIDATES:
        raise InputError(
            f"{name}: a prompt may have {MAX_CANDIDATES:,} candidates, and this would be {count:,}"
        )


def _candidates(
    constraint: Constraint, ids: Ids | None, options: SearchOptions, engine: Engine
) -> Candidates:
    walk = Walk(constraint.trie, engine.eos_token_ids if options.score_eos else ())
    of_each = view_of(constraint.trie).ends(ids)
    ends, unique = np.unique(of_each.values, return_inverse=True)
    # The node where a sequence ends is run only for the sake of EOS.
    paths = walk.paths(ends if walk.eos else walk.parents(ends))
    order, cuts = _cut(paths, engine.search_tokens)
    parts = [
        Part(ends[own], len(np.unique(paths.take(own).values)))
        for own in (order[first:end] for first, end in pairwise(cuts))
        if len(own)
    ]
    places = Ragged(np.argsort(order)[unique], of_each.starts)
    return Candidates(constraint, options, parts, places, int(paths.lengths.max(initial=0)) + 1)


def _cut(paths: Ragged, most_nodes: int) -> tuple[Array, list[int]]:
    """An order of the paths, and where to cut it so that no run has more than `most_nodes` nodes.

    In the order of their tokens, two runs share at most one path.
    """
    if len(paths.values) <= most_nodes or len(np.unique(paths.values)) <= most_nodes:
        return np.arange(len(paths)), [0, len(paths)]
    data = paths.values.astype(">u4").tobytes()  # As bytes, paths sort with no list for each.
    keys = [data[first:end] for first, end in pairwise((4 * paths.starts).tolist())]
    order = np.array(sorted(range(len(paths)), key=keys.__getitem__))
    paths = paths.take(order)
    firsts = np.sort(np.unique(paths.values, return_index=True)[1])
    reached = firsts.searchsorted(paths.starts[1:])  # The distinct nodes up to each path's end.
    runs = reached // max(most_nodes - paths.lengths.max() + 1, 1)
    return order, [0, *(np.flatnonzero(np.diff(runs)) + 1).tolist(), len(paths)]


class ServedScore:
    """Its owner sends requests and hands back their answers, until it is `done`.

    The parts run one after another. While `steps` is None, the current `part` is one request.
    Otherwise there is one for each of `steps.questions()`.
    """

    def __init__(self, engine: Engine, candidates: Candidates) -> None:
        self.engine, self.candidates = engine, candidates
        self.query = Query(candidates.constraint.trie, candidates.options)
        self._logprobs: list[Array] = []  # For each part that is done.
        self._why_steps = engine.why_steps
        self._steps: ScoreSteps | None = None
        if max((part.nodes for part in candidates.parts), default=0) > engine.search_tokens:
            self.take_steps(f"one item has more tokens than search_tokens, {engine.search_tokens}")

    @property
    def done(self) -> bool:
        return len(self._logprobs) == len(self.candidates.parts)

    @property
    def part(self) -> Part:
        return self.candidates.parts[len(self._logprobs)]

    @property
    def cost(self) -> int:
        """The most tokens that the worker runs for it at one go. As steps, it holds no one up."""
        return 0 if self._why_steps else self.part.nodes

    @property
    def steps(self) -> ScoreSteps | None:
        if self._why_steps and self._steps is None:
            engine = self.engine
            width = min(engine.most_requests or MAX_STEPPED_BEAMS, MAX_STEPPED_BEAMS)
            self._steps = ScoreSteps(
                self.query, self.part.ends, engine.eos_token_ids, engine.vocab_size, width
            )
        return self._steps

    def take_steps(self, reason: str) -> None:
        """Go on as steps, or raise if that is ruled out. `reason` is why the worker cannot."""
        self.engine.check_steps("score", reason)
        self._why_steps = reason

    def take_part(self, logprobs: Array) -> None:
        """float [sequences]: the log-probabilities of the current part."""
        self._logprobs.append(logprobs)
        self._steps = None

    def scores(self) -> Array:
        """float64 [candidates]: log-probabilities, each summed over its sequences."""
        places = self.candidates.places
        if not len(places):
            return np.empty(0)
        logprobs = np.concatenate(self._logprobs, dtype=np.float64)[places.values]
        return np.logaddexp.reduceat(logprobs, places.starts[:-1])
