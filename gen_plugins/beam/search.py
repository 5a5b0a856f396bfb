"""The books of a beam search: the live beams of a batch of prompts, and the items reached."""

import secrets
import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gen_plugins.beam import caps
from gen_plugins.beam.hits import Finish, Hit
from gen_plugins.beam.ops import HOST, Ops, Vector
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.ranking import Kept, Step
from gen_plugins.beam.state import Beams, Places, Settings
from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array, starts_of
from gen_plugins.trie.bonuses import Bonuses
from gen_plugins.trie.trie import Trie
from gen_plugins.trie.walk import ONWARD, ROOT, Moves, Walk

NOT_A_NUMBER = (
    "the model gave a logit that is NaN or infinite, so no item can be ranked. Check its weights "
    "and inputs, or try a wider dtype"
)


class Query(NamedTuple):
    """What one prompt is searched with."""

    trie: Trie
    options: SearchOptions
    bonuses: Bonuses | None = None

    def eos(self, eos_token_ids: tuple[int, ...]) -> tuple[int, ...]:
        """Those of the model's EOS ids that this search scores."""
        return eos_token_ids if self.options.score_eos else ()

    def limit(self, eos_token_ids: tuple[int, ...]) -> int:
        """The most tokens that a beam can write."""
        longest = self.trie.max_length + bool(self.eos(eos_token_ids))
        return min(self.options.max_new_tokens or longest, longest)

    def most_nodes(self, eos_token_ids: tuple[int, ...]) -> int:
        """The most that the model must run, without looking ahead."""
        return Walk(self.trie, ()).most_beams(self.options.num_beams, self.limit(eos_token_ids) - 1)

    def no_item_fits(self) -> str | None:
        """If every item is longer than the limit, a message that says so."""
        limit, shortest = self.options.max_new_tokens, Walk(self.trie, ()).shortest
        if limit is None or shortest <= limit:
            return None
        return f"no item fits within {limit:,} new tokens: the shortest has {shortest:,}"


def warn_if_nothing_fits(queries: Sequence[Query]) -> None:
    for number, query in enumerate(queries):
        if reason := query.no_item_fits():
            warnings.warn(f"Prompt {number} gets no hits, as {reason}", UserWarning, stacklevel=3)
            return


class _History(NamedTuple):
    """The moves that were kept. A beam's tokens are read backwards from its entry."""

    previous: Array
    tokens: Array
    logprobs: Array
    ranks: Array


class BeamSearch:
    """Each prompt advances by itself, so some may be several tokens ahead of others.

    The plain way to drive it, which `passes.py` improves on:

        while not search.done:
            moves = search.moves(search.live)
            search.advance(search.step(moves, scores_of(moves)))
    """

    def __init__(self, queries: Sequence[Query], eos_token_ids: tuple[int, ...]) -> None:
        self.queries, self.eos_token_ids = queries, eos_token_ids
        self.settings = Settings.of([_seeded(query.options) for query in queries])
        self.overruled = False  # Whether penalties ever banned every move of a beam.
        self._failures: dict[int, str] = {}
        self._limits = np.array([query.limit(eos_token_ids) for query in queries], np.int64)
        # Neighbours that follow the same rules have their moves listed in one call.
        rules = [(id(q.trie), q.options.score_eos, q.options.over_allowed) for q in queries]
        self._groups = np.cumsum([0, *(one != other for one, other in pairwise(rules))])
        self._is_boosted = any(query.bonuses is not None for query in queries)
        self._walks = [self._walk(query) for query in queries]
        prompts = np.flatnonzero([walk.shortest for walk in self._walks] <= self._limits)
        roots, zeros = np.full(len(prompts), ROOT), np.zeros(len(prompts))
        places = Places(prompts, roots, roots, roots, roots)
        self._beams = Beams(places, zeros, zeros, zeros, zeros, roots, np.full(len(prompts), -1))
        self._history: list[_History] = []
        self._entries = 0
        self._finished: list[Beams] = []

    def _walk(self, query: Query) -> Walk:
        walk = Walk(query.trie, query.eos(self.eos_token_ids))
        needs_eos = query.options.score_eos and walk.shortest < query.trie.max_length
        if needs_eos and not self.eos_token_ids:
            raise InputError(
                "items of different lengths need an EOS token, and the model has none. "
                "Set score_eos=False to end each item at its last token"
            )
        return walk

    @property
    def live(self) -> Places:
        return self._beams.places

    @property
    def done(self) -> bool:
        return not len(self.live.nodes)

    def moves(self, places: Places) -> Moves:
        """The moves open at each of `places`, of which there must be at least one."""
        groups, parts = self._groups[places.prompts], []
        tokens_left = self._limits[places.prompts] - places.depths
        cuts = [] if groups[0] == groups[-1] else (np.flatnonzero(np.diff(groups)) + 1).tolist()
        for first, end in pairwise([0, *cuts, len(groups)]):
            prompt, rows = places.prompts[first], slice(first, end)
            walk, counted = self._walks[prompt], bool(self.settings.over_allowed[prompt])
            parts.append(walk.moves(places.nodes[rows], tokens_left[rows], with_too_long=counted))
        return Moves.join(parts)

    def step(
        self,
        moves: Moves,
        scores: Vector,
        *,
        adjusted: Vector | None = None,
        ops: Ops = HOST,
        rows: Array | None = None,
    ) -> Step:
        """Rank the moves of the live beams, or of those at `rows`: all of some prompts' beams."""
        beams = self._beams if rows is None else self._beams.take(rows)
        bonuses = self._bonuses(beams.places.prompts, moves) if self._is_boosted else None
        return Step(ops, self.settings, beams, moves, scores, adjusted, bonuses)

    def _bonuses(self, prompts: Array, moves: Moves) -> Array:
        present, rows = np.unique(prompts, return_index=True)
        bounds, onward = starts_of(moves.counts)[[*rows, -1]].tolist(), moves.onward
        parts = [
            self._walks[prompt].bonuses(
                self.queries[prompt].bonuses, moves.targets[first:end], onward[first:end]
            )
            for prompt, (first, end) in zip(present.tolist(), pairwise(bounds), strict=True)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def advance(self, step: Step) -> None:
        """Replace the step's beams by the best of their moves."""
        kept, before = step.choose(), step.beams.places.prompts
        self.overruled |= kept.overruled
        beams, kinds = self._moved(step, kept), step.moves.kinds[kept.places]
        if (ends := kinds != ONWARD).any():
            self._finished.append(beams.take(np.flatnonzero(ends)))
            beams = beams.take(np.flatnonzero(~ends))
        if len(before) < len(self.live.prompts):
            waiting = self._beams.take(np.flatnonzero(~np.isin(self.live.prompts, before)))
            beams = Beams.join([beams, waiting])
            beams = beams.take(np.argsort(beams.places.prompts, kind="stable"))
        self._beams = beams
        for prompt in kept.broken.tolist():
            self.fail(prompt, NOT_A_NUMBER)

    def fail(self, prompt: int, reason: str) -> None:
        """End one prompt's search. The others go on."""
        self._failures[prompt] = reason
        self._beams = self._beams.take(np.flatnonzero(self.live.prompts != prompt))

    def _moved(self, step: Step, kept: Kept) -> Beams:
        """The beam that each kept move makes. The moves go into the history."""
        beams, moves = step.beams, step.moves
        rows = np.searchsorted(moves.counts.cumsum(), kept.places, "right")
        old, tokens = beams.places.take(rows), moves.tokens[kept.places].astype(np.int64)
        ranks = rows - np.searchsorted(beams.places.prompts, old.prompts)
        self._history.append(_History(beams.entries[rows], tokens, kept.logprobs, ranks))
        entries = self._entries + np.arange(len(rows))
        self._entries += len(rows)
        nodes = moves.targets[kept.places].astype(np.int64)
        places = Places(old.prompts, nodes, old.nodes, tokens, old.depths + 1)
        logprobs = beams.logprobs[rows] + kept.logprobs
        bonuses = np.zeros(len(rows)) if step.bonuses is None else step.bonuses[kept.places]
        is_above_cap = old.depths < self.settings.cap_depths[old.prompts]
        prefixes = np.where(is_above_cap, nodes, beams.prefixes[rows])
        return Beams(places, logprobs, kept.chances, kept.keys, bonuses, prefixes, entries)

    def failure(self, prompt: int) -> str | None:
        return self._failures.get(prompt)

    def results(self, prompt: int) -> list[Finish]:
        """The best items that the prompt reached, best first."""
        if reason := self.failure(prompt):
            raise InputError(reason)
        if not self._finished:
            return []
        if len(self._finished) > 1:
            self._finished = [Beams.join(self._finished)]
        if len(self._history) > 1:
            self._history = [_History(*map(np.concatenate, zip(*self._history, strict=True)))]
        options, (ends,) = self.queries[prompt].options, self._finished
        ends = ends.take(np.flatnonzero(ends.places.prompts == prompt))
        scores = (ends.logprobs + ends.bonuses) / ends.places.depths**options.length_penalty
        keys = ends.keys + ends.bonuses if options.do_sample else scores
        chosen = np.arange(len(keys))
        if options.max_per_prefix is not None:
            chosen = caps.greedy(keys, ends.prefixes, options.max_per_prefix[1])
        chosen = chosen[keys[chosen] >= np.sort(keys[chosen])[-options.num_beams :][:1]]
        found = self._finishes(self._walks[prompt], ends.take(chosen), scores[chosen])
        found.sort(key=lambda finish: (-finish.hit.score, finish.hit.token_ids))
        return found[: options.num_beams]

    def _finishes(self, walk: Walk, ends: Beams, scores: Array) -> list[Finish]:
        (history,), starts = self._history, starts_of(ends.places.depths)
        entries, at, places = np.empty(starts[-1], np.int64), ends.entries, starts[1:]
        while len(at):
            entries[places - 1] = at
            earlier = history.previous[at] >= 0
            at, places = history.previous[at][earlier], places[earlier] - 1
        tokens, logprobs, ranks = (column[entries].tolist() for column in history[1:])
        with_eos = (ends.places.nodes == ends.places.parents).tolist()
        nodes = ends.places.nodes.tolist()
        items, totals = walk.items(ends.places.nodes), ends.logprobs.tolist()
        return [
            Finish(
                Hit(items[row], tokens[first : end - with_eos[row]], totals[row], score),
                tokens[first:end],
                logprobs[first:end],
                ranks[first:end],
                nodes[row],
            )
            for row, ((first, end), score) in enumerate(
                zip(pairwise(starts.tolist()), scores.tolist(), strict=True)
            )
        ]


def _seeded(options: SearchOptions) -> SearchOptions:
    if options.do_sample and options.seed is None:
        return replace(options, seed=secrets.randbits(63))
    return options
