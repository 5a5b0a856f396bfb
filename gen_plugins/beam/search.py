"""The state of a beam search: the live beams of a batch of prompts, and the items reached."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gen_plugins.beam._ranking import Ranker, Rules
from gen_plugins.beam.bounds import Frontier, Scoring
from gen_plugins.beam.history import History
from gen_plugins.beam.hits import Found, Hit
from gen_plugins.beam.nodes import Beams, NodeBatch, ranks_within, run_starts
from gen_plugins.beam.query import Query
from gen_plugins.beam.ranking import Shortlist, Step
from gen_plugins.beam.sampling import as_int64, seeded
from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array
from gen_plugins.rows.limits import MAX_ITEM_TOKENS, MAX_NODES
from gen_plugins.trie._aliases import lead_to_new_ids
from gen_plugins.trie._walk import fan_outs_of, moves_of
from gen_plugins.trie.trie import catalog_tokens, view_of
from gen_plugins.trie.walk import ROOT, Moves, Walk

NOT_A_NUMBER = (
    "the model gave a logit that is NaN or infinite, so no item can be ranked. Check its weights "
    "and inputs, or try a wider dtype"
)
_NO_CAP = (2 * MAX_ITEM_TOKENS, 0)  # A depth that no item reaches.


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
        self.queries = [
            query._replace(options=seeded(query.options)) if query.options.do_sample else query
            for query in queries
        ]
        self.eos_token_ids = eos_token_ids
        # Prompts that have the same trie, options and bonuses share all that is made from those.
        numbers: dict[tuple[int, ...], int] = {}
        each = [numbers.setdefault(tuple(map(id, query)), len(numbers)) for query in self.queries]
        distinct = list(dict(zip(each, self.queries, strict=True)).values())
        walks = [query.walk(eos_token_ids) for query in distinct]
        ends = [np.array(walk.eos, np.int32) for walk in walks]
        rules = list(map(_rules, distinct, walks, ends))
        self.walks, self._rules = [walks[n] for n in each], [rules[n] for n in each]
        self._walkers, self._ends = [walk.walker for walk in self.walks], [ends[n] for n in each]
        self._aliases = [view_of(query.trie).aliases for query in queries]

        # These arrays have a row for each prompt.
        levels = max(len(query.options.widths) for query in distinct)
        table = [_numbers(*own, levels) for own in zip(distinct, walks, strict=True)]
        columns = np.array(table, np.int64)[each].T.copy()
        self._hit_counts, self._sequences, self._max_tokens, shortest, budgets = columns[:5]
        self._has_end, self._samples, self._over_allowed = columns[5:8].astype(bool)
        self._cap_depths, self._cap_counts, self._widths = *columns[8:10], columns[10:].T
        self.is_exact, self._has_aliases = budgets > 0, self._sequences > 1
        # How many of a step's finished items can matter. Several may turn out to be the same id.
        self._end_counts = self._hit_counts * self._sequences
        self._end_counts[self.is_exact & self._has_aliases] = MAX_NODES
        penalties = np.array([query.options.length_penalty for query in distinct])[each]
        self.scoring = Scoring(penalties, shortest + self._has_end, self._max_tokens, rounding)
        self._best_pruned = np.full(len(queries), -np.inf)  # The highest bound of a pruned move.
        self._has_failed = np.zeros(len(queries), bool)

        prompts = np.flatnonzero(shortest <= self._max_tokens)
        roots, zeros = np.full(len(prompts), ROOT), np.zeros(len(prompts))
        at = NodeBatch(prompts, roots, parents=roots, tokens=0 * roots, depths=0 * roots)
        no_entry = np.full(len(prompts), -1)
        self._beams = Beams(at, zeros, zeros, zeros, zeros, prefixes=roots, entries=no_entry)
        self._finished, self._history = [none := self._beams.take(slice(0))], History()
        self._frontier = Frontier(self.scoring, self._hit_counts, budgets, self._has_aliases, none)

    @property
    def live(self) -> NodeBatch:
        """The nodes that the live beams stand on, which the model must run next."""
        return self._beams.at

    @property
    def done(self) -> bool:
        return not self.live.size

    def widths(self, prompts: Array, depths: Array) -> Array:
        """The beam width of `prompts[i]` at `depths[i]`, for each i. Depths start at 1."""
        return self._widths[prompts, np.minimum(depths, self._widths.shape[1]) - 1]

    def moves(self, nodes: NodeBatch, *, only_ends: bool = False) -> Moves:
        """The moves open at each of `nodes`, or just those that end an item at the node itself."""
        tokens_left = (self._max_tokens[nodes.prompts] - nodes.depths) * (not only_ends)
        rules = self._walkers, self._ends, (self._over_allowed & (not only_ends)).view(np.uint8)
        return Moves(*moves_of(*rules, nodes.prompts, nodes.nodes, tokens_left))

    def fan_outs(self, nodes: NodeBatch) -> Array:
        """int64 [nodes]: how many children each has, before any filter. It lists none of them."""
        return fan_outs_of(self._walkers, nodes.prompts, nodes.nodes)

    def open_parents(self) -> Array:
        """The keys of the nodes whose children may yet be run, in any order and with repeats."""
        return np.concatenate([self.live.parent_keys(), self._frontier.parent_keys()])

    def step(self, rows: Array | None = None) -> Step:
        """The next step of the live beams, or of those at `rows`: all the beams of some prompts."""
        beams = self._beams if rows is None else self._beams.take(rows)
        prompts, depths = beams.at.prompts, beams.at.depths
        starts_pool = run_starts(prompts << 32 | depths)
        owners, levels = prompts[starts_pool], depths[starts_pool]
        onward = self.widths(owners, levels + 1) * self._sequences[owners]
        onward += self._frontier.nodes_left[owners].clip(min=0)
        limits = np.column_stack([onward, self._end_counts[owners]])
        # Exact searches and aliases can make the limits far larger than the number of moves.
        if self.is_exact.any() or self._has_aliases.any():
            moves = np.add.reduceat(self.fan_outs(beams.at) + 1, np.flatnonzero(starts_pool))
            limits = np.minimum(limits, moves[:, None])
        groups = group_limits = None
        if (is_capped := depths >= self._cap_depths[prompts]).any():
            starts_group = starts_pool | run_starts(np.where(is_capped, beams.prefixes, 0))
            groups = starts_group.cumsum() - 1
            caps = np.where(is_capped, self._cap_counts[prompts], 0)[starts_group]
            group_limits = np.column_stack([caps, caps * self._sequences[prompts[starts_group]]])
        tokens_left, pools = self._max_tokens[prompts] - depths, starts_pool.cumsum() - 1
        # One more than is kept: the best of the pruned moves decides which hits are proven.
        return Step(beams, tokens_left, pools, limits + 1, groups, group_limits)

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
        ends, ranks = moves.ends == 1, moves.ranked(step)
        keep_counts = np.where(ends, self._end_counts[prompts], self.widths(prompts, depths))
        if self._has_aliases.any():
            self._put_new_ids_first(step, moves, ranks, keep_counts)
        is_kept = ranks < keep_counts
        rest = np.flatnonzero(~is_kept)
        totals, owners = moves.merits[rest] + moves.bonuses[rest], prompts[rest]
        bounds = self.scoring.bounds(owners, totals, depths[rest], ends[rest])
        is_deferred = (
            ~ends[rest] & self.is_exact[owners] & (bounds >= self._frontier.floors[owners])
        )
        np.fmax.at(self._best_pruned, owners[~is_deferred], bounds[~is_deferred])

        if len(finishing := np.flatnonzero(is_kept & ends)):
            self._finished.append(self._moved(step.beams, moves.take(finishing)))
        beams = [self._moved(step.beams, moves.take(np.flatnonzero(is_kept & ~ends)))]
        if old.size < self.live.size:
            beams.append(self._beams.take(np.flatnonzero(~np.isin(self.live.prompts, old.prompts))))
        if self.is_exact.any():
            self._frontier.add(self._moved(step.beams, moves.take(rest[is_deferred])))
            beams += self._explore(old, still_live=beams[0].at.prompts)
        self._beams = beams[0] if len(beams) == 1 else Beams.join(beams).in_order()
        if is_broken.any():
            self._has_failed |= is_broken
            self._beams = self._beams.take(np.flatnonzero(~is_broken[self.live.prompts]))

    def _put_new_ids_first(self, step: Step, moves: Shortlist, ranks: Array, widths: Array) -> None:
        """Change the `ranks` of the moves onward, so that the kept ones lead to distinct ids.

        Otherwise an id's other spellings would take the beams, and leave the list short.
        """
        prompts, pools = step.beams.at.prompts[moves.rows], step.pools[moves.rows]
        rows = np.flatnonzero((moves.ends == 0) & (self._has_aliases & ~self._samples)[prompts])
        rows = rows[np.lexsort((ranks[rows], pools[rows]))]
        # Where no end is scored, an item that ends at the move's target belongs to the move's
        # twin. So the move onward counts only items that are at least one token deeper.
        nearest, farthest = ~self._has_end[prompts], step.tokens_left[moves.rows] - 1
        table = np.array([prompts, pools, moves.targets, nearest, farthest, widths])
        ranks[rows] = ranks_within(pools[rows], ~lead_to_new_ids(self._aliases, table[:, rows]))

    def _explore(self, ran: NodeBatch, still_live: Array) -> list[Beams]:
        """Charge the nodes that `ran` to their prompts' budgets, and return the beams to resume.

        An exact search that has no live beam left takes its next beams from the frontier.
        """
        count = len(self.queries)
        self._frontier.nodes_left -= np.bincount(ran.prompts[ran.depths > 0], minlength=count)
        is_idle = np.zeros(count, bool)
        is_idle[ran.prompts], is_idle[still_live] = self.is_exact[ran.prompts], False
        if not is_idle.any():
            return []
        self._widths[is_idle] = 0  # The plain search is over: now every move goes to the frontier.
        ends, scores, rows, places = self._ranking(is_idle)
        lasts, bars = (
            rows[places == self._hit_counts[ends.at.prompts[rows]] - 1],
            np.full(count, -np.inf),
        )
        bars[ends.at.prompts[lasts]] = scores[lasts]
        return [self._frontier.take_next(is_idle, bars)]

    def _moved(self, beams: Beams, moves: Shortlist) -> Beams:
        """The beam that each of `moves` makes. The moves go into the history."""
        rows, old = moves.rows, beams.at
        prompts, depths = old.prompts[rows], old.depths[rows]
        ranks = rows - old.prompts.searchsorted(prompts)
        return Beams(
            NodeBatch(prompts, moves.targets, old.nodes[rows], moves.tokens, depths + 1),
            beams.logprobs[rows] + moves.logprobs,
            moves.chances,
            moves.merits,
            moves.bonuses,
            np.where(depths < self._cap_depths[prompts], moves.targets, beams.prefixes[rows]),
            self._history.add(beams.entries[rows], moves.tokens, moves.logprobs, ranks),
        )

    def _ranking(self, is_wanted: Array) -> tuple[Beams, Array, Array, Array]:
        """Rank the finished beams of the prompts that are wanted.

        Returns:
            All finished beams; their scores; the rows that may be hits, grouped by prompt and best
            first; and the rank of each such row within its prompt, from 0.
        """
        (ends,) = self._finished = [Beams.join(self._finished)]
        prompts, scores = ends.at.prompts, self.scoring.scores(ends)
        merits = np.where(self._samples[prompts], ends.merits + ends.bonuses, scores)
        rows = self._history.best_first(ends, np.flatnonzero(is_wanted[prompts]), merits)
        if (
            self._has_aliases.any()
        ):  # Keep the best sequence of each id, however many ids there are.
            owners, nodes = prompts[rows], ends.at.nodes[rows]
            table = np.array([owners, owners, nodes, 0 * rows, 0 * rows, 0 * rows + len(rows)])
            rows = rows[lead_to_new_ids(self._aliases, table)]
        if self._cap_counts.any():
            caps = self._cap_counts[prompts[rows]]
            rows = rows[
                (ranks_within(prompts[rows] << 32 | ends.prefixes[rows]) < caps) | (caps == 0)
            ]
        return ends, scores, rows, np.arange(len(rows)) - prompts[rows].searchsorted(prompts[rows])

    @cached_property
    def _results(self) -> tuple[Found, Array]:
        """The best items of all prompts, and where each prompt's rows start."""
        ends, scores, rows, places = self._ranking(~self._has_failed)
        prompts, frontier = ends.at.prompts, self._frontier
        is_listed = places < self._hit_counts[prompts[rows]]
        rows, left_out = rows[is_listed], ends.take(rows[~is_listed])
        if self._samples.any():  # They were drawn by their keys, and are listed by their scores.
            rows = self._history.best_first(ends, rows, scores)
        best_left_out = np.maximum(self._best_pruned, frontier.best_bounds)
        np.fmax.at(best_left_out, left_out.at.prompts, self.scoring.bounds_of(left_out, ends=1))
        best_left_out[self._samples | (self._cap_counts > 0)] = np.inf
        best, scores = ends.take(rows), scores[rows]
        found = Found(
            best.at.nodes,
            best.logprobs,
            scores,
            self.scoring.lowest_scores(best) > best_left_out[best.at.prompts],
            best.at.depths,
            best.at.ended_with_eos(),
            *self._history.of(best),
            frontier.ran_out_of_nodes,  # type: ignore[call-arg]
        )
        return found, best.at.prompts.searchsorted(np.arange(len(self.queries) + 1))

    @property
    def ran_out_of_nodes(self) -> Array:
        """bool [prompts]: whether `max_nodes` ended its exact search."""
        return self._frontier.ran_out_of_nodes

    def failure(self, prompt: int) -> str | None:
        """Why the prompt has no result, or None."""
        return NOT_A_NUMBER if self._has_failed[prompt] else None

    def found(self, prompt: int) -> Found:
        """One prompt's best items, once the search is done. It raises if the prompt has failed."""
        if reason := self.failure(prompt):
            raise InputError(reason)
        found, starts = self._results
        return found.part(slice(*starts[prompt : prompt + 2]), self.ran_out_of_nodes[prompt, ...])

    def hits(self) -> list[list[Hit]]:
        """Every prompt's hits, once the search is done. It raises if one has failed."""
        if self._has_failed.any():
            raise InputError(NOT_A_NUMBER)
        found, starts = self._results
        return found.hits_of_each([query.trie for query in self.queries], starts)


def _numbers(query: Query, walk: Walk, levels: int) -> tuple[int, ...]:
    """A query's row of the table from which `BeamSearch` takes its arrays."""
    options, widths = query.options, query.widths
    return (
        *(options.num_beams, query.most_sequences, query.limit(walk.eos), walk.shortest),
        *(options.node_budget, bool(walk.eos), options.do_sample, options.over_allowed),
        *(options.max_per_prefix or _NO_CAP),
        *widths,
        *widths[-1:] * (levels - len(widths)),
    )


def _rules(query: Query, walk: Walk, ends: Array) -> Rules:
    trie, options, bonuses = query
    return Rules(
        walk.walker,
        ends,
        None if bonuses is None else bonuses.table(trie),
        highest_token=max((int(catalog_tokens(trie)[-1]), *walk.eos)),
        shortest=walk.shortest,
        over_allowed=options.over_allowed,
        samples=options.do_sample,
        temperature=options.temperature,
        seed=as_int64(options.seed or 0),
    )
