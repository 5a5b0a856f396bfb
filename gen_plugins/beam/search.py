"""The state of a beam search: the live beams of a batch of prompts, and the items reached."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gen_plugins.beam._ranking import Ranker, Rules
from gen_plugins.beam.bounds import Frontier, Scoring
from gen_plugins.beam.hits import Found
from gen_plugins.beam.nodes import Beams, NodeBatch, ranks_within, run_starts
from gen_plugins.beam.query import Query
from gen_plugins.beam.ranking import Shortlist, Step
from gen_plugins.beam.sampling import as_int64, seeded
from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array
from gen_plugins.rows.limits import MAX_ITEM_TOKENS
from gen_plugins.trie.trie import catalog_tokens
from gen_plugins.trie.walk import ROOT, Moves, Walk

NOT_A_NUMBER = (
    "the model gave a logit that is NaN or infinite, so no item can be ranked. Check its weights "
    "and inputs, or try a wider dtype"
)
_NO_CAP = (2 * MAX_ITEM_TOKENS, 0)  # A depth that no item reaches.


class _History(NamedTuple):
    """The moves that were kept, a row for each. A beam's tokens are read backwards from here."""

    previous: Array  # The row of the move before, or -1.
    tokens: Array
    logprobs: Array
    beam_ranks: Array


class BeamSearch:
    """Searches for a batch of prompts, each of which advances by itself.

    It runs no model. Its driver scores the live beams and hands the result back:

        while not search.done:
            step = search.step()
            ranker = search.ranker(step)
            ranker.add_logits(logits_of(search.live), log_totals, None)
            search.advance(step, *ranker.finish())

    Args:
        queries: One for each prompt.
        eos_token_ids: The model's.
        rounding: How far the model's arithmetic may move the log-probability of one token. A hit
            is proven only by a wider margin than that.
    """

    def __init__(
        self, queries: Sequence[Query], eos_token_ids: tuple[int, ...], rounding: float = 0.0
    ) -> None:
        self.queries = [query._replace(options=seeded(query.options)) for query in queries]
        self.eos_token_ids, options = eos_token_ids, [query.options for query in self.queries]
        self.walks = [self._walk(query) for query in queries]
        self._rules = list(map(_rules, self.queries, self.walks))
        rule_keys = [(id(t), id(b), o.score_eos, o.renormalize, o.do_sample) for t, o, b in queries]
        # A number for each prompt. Adjacent prompts that follow the same rules share theirs.
        self.rule_sets = np.cumsum([0, *(one != other for one, other in pairwise(rule_keys))])

        # These arrays have a row for each prompt.
        self._hit_counts = np.array([each.num_beams for each in options])
        levels = np.arange(max(len(each.widths) for each in options))
        self._widths = np.array([np.take(each.widths, levels, mode="clip") for each in options])
        caps = np.array([each.max_per_prefix or _NO_CAP for each in options])
        self._cap_depths, self._cap_counts = caps.T
        self._max_tokens = np.array([query.limit(eos_token_ids) for query in queries])
        shortest = np.array([walk.shortest for walk in self.walks])
        self._scoring = Scoring(
            np.array([each.length_penalty for each in options]),
            shortest + [bool(walk.eos) for walk in self.walks],
            self._max_tokens,
            rounding,
        )
        self._best_pruned = np.full(len(queries), -np.inf)  # The highest bound of a pruned move.
        self.is_exact = np.array([each.exact for each in options])
        self._frontiers = {
            prompt: Frontier(self._scoring, each.num_beams, each.node_budget)
            for prompt, each in enumerate(options)
            if each.exact
        }

        prompts = np.flatnonzero(shortest <= self._max_tokens)
        roots, zeros = np.full(len(prompts), ROOT), np.zeros(len(prompts))
        at = NodeBatch(prompts, roots, parents=roots, tokens=0 * roots, depths=0 * roots)
        no_entry = np.full(len(prompts), -1)
        self._beams = Beams(at, zeros, zeros, zeros, zeros, prefixes=roots, entries=no_entry)
        self._finished = [self._beams.take(slice(0))]
        self._history = [_History(roots[:0], roots[:0], zeros[:0], roots[:0])]
        self._history_size = 0
        self._failures: dict[int, str] = {}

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
    def live(self) -> NodeBatch:
        """The nodes that the live beams stand on, which the model must run next."""
        return self._beams.at

    @property
    def done(self) -> bool:
        return not self.live.size

    def widths(self, prompts: Array, depths: Array) -> Array:
        """How many beams of each of `prompts` stay live at its entry of `depths`, from 1 up."""
        return self._widths[prompts, np.minimum(depths, self._widths.shape[1]) - 1]

    def runs(self, nodes: NodeBatch) -> Iterator[tuple[int, slice]]:
        """For each run of `nodes` that share a trie and rules, yield one prompt, and the rows."""
        sets = self.rule_sets[nodes.prompts]
        firsts = [0] if sets[0] == sets[-1] else np.flatnonzero(run_starts(sets)).tolist()
        for first, end in pairwise([*firsts, nodes.size]):
            yield int(nodes.prompts[first]), slice(first, end)

    def moves(self, nodes: NodeBatch) -> Moves:
        """The moves open at each of `nodes`, of which there must be at least one."""
        tokens_left, parts = self._max_tokens[nodes.prompts] - nodes.depths, []
        for prompt, rows in self.runs(nodes):
            walk, counted = self.walks[prompt], self.queries[prompt].options.over_allowed
            parts.append(walk.moves(nodes.nodes[rows], tokens_left[rows], with_too_long=counted))
        return Moves.join(parts)

    def fan_outs(self, nodes: NodeBatch) -> Array:
        """int [nodes]: how many children each has, before any filter. It lists none of them."""
        parts = [self.walks[n].fan_outs(nodes.nodes[rows]) for n, rows in self.runs(nodes)]
        return np.concatenate(parts)

    def step(self, rows: Array | None = None) -> Step:
        """The next step of the live beams, or of those at `rows`: all the beams of some prompts."""
        beams = self._beams if rows is None else self._beams.take(rows)
        prompts, depths = beams.at.prompts, beams.at.depths
        starts_pool = run_starts(prompts << 32 | depths)
        owners, levels = prompts[starts_pool], depths[starts_pool]
        # One more than is kept: the best of the pruned moves decides which hits are proven.
        limits = np.array([self.widths(owners, levels + 1), self._hit_counts[owners]]).T + 1
        for prompt, frontier in self._frontiers.items():
            limits[owners == prompt, 0] += max(frontier.nodes_left, 0)
        groups = group_limits = None
        if (is_capped := depths >= self._cap_depths[prompts]).any():
            starts_group = starts_pool | run_starts(np.where(is_capped, beams.prefixes, 0))
            groups = starts_group.cumsum() - 1
            group_limits = np.where(is_capped, self._cap_counts[prompts], 0)[starts_group]
        if self._frontiers:  # An exact search's shortlist needs no more than the moves that exist.
            moves = np.add.reduceat(self.fan_outs(beams.at), np.flatnonzero(starts_pool))
            limits[:, 0] = np.minimum(limits[:, 0], moves + 1)
        tokens_left, pools = self._max_tokens[prompts] - depths, starts_pool.cumsum() - 1
        return Step(beams, tokens_left, pools, np.ascontiguousarray(limits), groups, group_limits)

    def ranker(self, step: Step) -> Ranker:
        """The host's ranker. Give it the step's scores, and hand `finish()` to `advance`."""
        return Ranker(self._rules, step)

    def advance_by(self, scores: Array, rows: Array | None = None) -> None:
        """Take a step, given a log-probability for each of the `moves` of its beams."""
        ranker = self.ranker(step := self.step(rows))
        ranker.add_scores(np.ascontiguousarray(scores, np.float64))
        self.advance(step, *ranker.finish())

    def advance(self, step: Step, shortlist: Array, is_broken: Array) -> None:
        """Replace the step's beams by the best of their moves.

        Args:
            shortlist: float64 [fields, moves], as a ranker gives it.
            is_broken: bool [prompts], whether a score was NaN. Such a prompt fails alone.
        """
        moves, old = Shortlist.of(shortlist), step.beams.at
        prompts, depths = old.prompts[moves.rows], old.depths[moves.rows] + 1
        ends = moves.ends == 1
        keep_counts = np.where(ends, self._hit_counts[prompts], self.widths(prompts, depths))
        is_kept = moves.ranked(step) < keep_counts
        is_deferred = ~is_kept & ~ends & self.is_exact[prompts]
        if len(pruned := np.flatnonzero(~is_kept & ~is_deferred)):
            totals = moves.merits[pruned] + moves.bonuses[pruned]
            bounds = self._scoring.bounds(prompts[pruned], totals, depths[pruned], ends[pruned])
            np.fmax.at(self._best_pruned, prompts[pruned], bounds)

        if len(finishing := np.flatnonzero(is_kept & ends)):
            self._finished.append(self._moved(step.beams, moves.take(finishing)))
        beams = [self._moved(step.beams, moves.take(np.flatnonzero(is_kept & ~ends)))]
        if old.size < self.live.size:
            beams.append(self._beams.take(np.flatnonzero(~np.isin(self.live.prompts, old.prompts))))
        for prompt in self._frontiers.keys() & set(old.prompts.tolist()) if self._frontiers else ():
            deferred = moves.take(np.flatnonzero(is_deferred & (prompts == prompt)))
            beams += self._explore(
                prompt, step, deferred, is_idle=prompt not in beams[0].at.prompts
            )
        self._beams = beams[0] if len(beams) == 1 else Beams.join(beams).in_order()
        for prompt in np.flatnonzero(is_broken).tolist():
            self._failures[prompt] = NOT_A_NUMBER
            self._beams = self._beams.take(np.flatnonzero(self.live.prompts != prompt))

    def _explore(self, prompt: int, step: Step, moves: Shortlist, *, is_idle: bool) -> list[Beams]:
        """Add `moves` to an exact search's frontier. If it is idle, return the beams to run."""
        frontier, ran = self._frontiers[prompt], step.beams.at
        frontier.nodes_left -= int(np.sum((ran.prompts == prompt) & (ran.depths > 0)))
        frontier.add(self._moved(step.beams, moves))
        if not is_idle:
            return []
        self._widths[prompt] = 0  # The plain search is over: now every move goes to the frontier.
        beams = frontier.take_next(self._scoring.scores(self._finished_of(prompt)))
        return [] if beams is None else [beams]

    def _moved(self, beams: Beams, moves: Shortlist) -> Beams:
        """The beam that each of `moves` makes. The moves go into the history."""
        rows, old = moves.rows, beams.at
        prompts, depths = old.prompts[rows], old.depths[rows]
        ranks = rows - old.prompts.searchsorted(prompts)
        self._history.append(_History(beams.entries[rows], moves.tokens, moves.logprobs, ranks))
        entries = np.arange(self._history_size, self._history_size + len(rows))
        self._history_size += len(rows)
        return Beams(
            NodeBatch(prompts, moves.targets, old.nodes[rows], moves.tokens, depths + 1),
            beams.logprobs[rows] + moves.logprobs,
            moves.chances,
            moves.merits,
            moves.bonuses,
            np.where(depths < self._cap_depths[prompts], moves.targets, beams.prefixes[rows]),
            entries,
        )

    def _finished_of(self, prompt: int) -> Beams:
        (finished,) = self._finished = [Beams.join(self._finished)]
        if len(self.queries) == 1:
            return finished
        return finished.take(np.flatnonzero(finished.at.prompts == prompt))

    def failure(self, prompt: int) -> str | None:
        """Why the prompt has no result, or None."""
        return self._failures.get(prompt)

    def found(self, prompt: int) -> Found:
        """The best items that the prompt reached. It raises if the prompt has failed."""
        if reason := self.failure(prompt):
            raise InputError(reason)
        options, ends = self.queries[prompt].options, self._finished_of(prompt)
        scores = self._scoring.scores(ends)
        merits = ends.merits + ends.bonuses if options.do_sample else scores
        rows = np.arange(len(scores))
        if options.max_per_prefix is not None:
            rows = rows[ranks_within(ends.prefixes, -merits) < options.max_per_prefix[1]]
        if len(rows) > options.num_beams:  # Those that tie with the last stay for now.
            rows = rows[merits[rows] >= np.sort(merits[rows])[-options.num_beams]]
        rows = self._best_first(ends, rows, scores)[: options.num_beams]

        frontier, best_left_out = self._frontiers.get(prompt), self._best_pruned[prompt]
        if len(rows) < len(scores):
            left_out = np.delete(self._scoring.bounds_of(ends, ends=1), rows)
            best_left_out = max(best_left_out, left_out.max())
        if frontier is not None:
            best_left_out = max(best_left_out, frontier.best_bound)
        if options.do_sample or options.max_per_prefix is not None:
            best_left_out = np.inf
        nodes, lengths = ends.at.nodes[rows], ends.at.depths[rows]
        entries = self._entries(ends.entries[rows], lengths)
        (history,) = self._history
        return Found(
            nodes,
            ends.logprobs[rows],
            scores[rows],
            scores[rows] > best_left_out,
            lengths,
            ends.at.ended_with_eos()[rows],
            history.tokens[entries],
            history.logprobs[entries],
            history.beam_ranks[entries],
            np.array(frontier is not None and frontier.ran_out_of_nodes),
        )

    def _best_first(self, ends: Beams, rows: Array, scores: Array) -> Array:
        """Sort `rows` of the finished beams by their scores, and ties by their tokens."""
        rows = rows[np.argsort(-scores[rows])]
        if run_starts(scores[rows]).all():
            return rows
        at = ends.at.take(rows)
        entries, lengths = self._entries(ends.entries[rows], at.depths), at.depths
        tokens = self._history[0].tokens[entries]
        tokens[np.arange(tokens.shape[1]) >= (lengths - at.ended_with_eos())[:, None]] = -1
        return rows[np.lexsort((*tokens.T[::-1], -scores[rows]))]

    def _entries(self, lasts: Array, lengths: Array) -> Array:
        """int64 [beams, greatest length]: the rows of the history that spell each beam."""
        if len(self._history) > 1:
            self._history = [_History(*map(np.concatenate, zip(*self._history, strict=True)))]
        entries = np.empty((len(lasts), lengths.max(initial=0)), np.int64)
        for column in reversed(range(entries.shape[1])):
            entries[:, column] = lasts
            lasts = np.where(lengths > column, self._history[0].previous[lasts], lasts)
        return entries


def _rules(query: Query, walk: Walk) -> Rules:
    trie, options, bonuses = query
    return Rules(
        walk.walker,
        np.array(walk.eos, np.int32),
        None if bonuses is None else bonuses.table(trie),
        highest_token=max((int(catalog_tokens(trie)[-1]), *walk.eos)),
        shortest=walk.shortest,
        over_allowed=options.over_allowed,
        samples=options.do_sample,
        temperature=options.temperature,
        seed=as_int64(options.seed or 0),
    )
