"""The fallback for an engine that cannot run a tree: each node is a request for one token.

The state of the search or the score stays in the front end. For each node, the engine is asked for
the log-probabilities of the best of some tokens.
"""

import numpy as np

from gen_plugins.beam.cover import Cover
from gen_plugins.beam.hits import Found
from gen_plugins.beam.query import Query
from gen_plugins.beam.search import BeamSearch
from gen_plugins.rows.arrays import Array, Ragged, starts_of
from gen_plugins.trie.walk import EOS, Moves, Walk
from gen_plugins.vllm import wire
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.job import Ask, Interrupted, Job, finished
from gen_plugins.vllm.frontend.prompts import Rendered

MAX_STEPPED_BEAMS = 1024  # Also the most requests that a job yields at a time.


def search_as_steps(prompt: Rendered, thought: list[int], query: Query) -> Job[Found]:
    front_end, steps = prompt.front_end, _Steps(prompt, thought, query)
    search = BeamSearch([query], front_end.eos_token_ids, front_end.rounding)
    while not search.done:
        moves = search.moves(search.live)
        sure, onward = (
            np.add.reduceat(flags, starts_of(moves.counts)[:-1], dtype=np.int64)
            for flags in (moves.kinds == EOS, moves.onward)
        )
        # Only a beam's best children can make the shortlist, unless some of them end an item
        # while others go on.
        is_mixed = (onward > 0) & (sure + onward < moves.counts)
        best = np.minimum(moves.counts, sure + search.step().limits.max())
        keep = np.where(is_mixed | query.needs_every_move, moves.counts, best)
        search.advance_by((yield from steps.scores(search.live.nodes, moves, sure, keep)))
        if failure := search.failure(0):
            raise Interrupted("error", failure)
    metrics.count_work(steps.nodes, steps.passes)
    return search.found(0)


def score_as_steps(prompt: Rendered, query: Query, ends: Array) -> Job[Array]:
    """float64 [sequences]: the log-probability of the sequence that ends at each of `ends`."""
    steps = _Steps(prompt, [], query)
    cover = Cover(BeamSearch([query], prompt.front_end.eos_token_ids), [ends])
    counts = cover.moves.counts
    scores = yield from steps.scores(cover.nodes.nodes, cover.moves, 0 * counts, counts)
    metrics.count_work(steps.nodes, steps.passes)
    if query.options.over_allowed:
        totals = np.logaddexp.reduceat(scores, starts_of(counts)[:-1])
        scores -= np.where(totals == -np.inf, 0, totals).repeat(counts)
    tokens = cover.scored_tokens()
    return np.add.reduceat(scores[tokens.moves].max(1), starts_of(tokens.counts)[:-1])


class _Steps:
    """Asks the engine about a trie's nodes, after a prompt and any thought."""

    def __init__(self, prompt: Rendered, thought: list[int], query: Query) -> None:
        self._prompt, self._thought, self._walk = prompt, thought, Walk(query.trie, ())
        self._catalog, self.nodes, self.passes = b"", 0, 0
        if query.options.renormalize == "catalog":
            used = np.zeros(prompt.front_end.vocab_size, bool)
            used[query.softmax_tokens(prompt.front_end.eos_token_ids)] = True
            self._catalog = np.packbits(used).tobytes()
        metrics.STEPPED.inc()

    def scores(self, nodes: Array, moves: Moves, sure: Array, keep: Array) -> Job[Array]:
        """float64 [moves], as `BeamStep` describes. A move that is not kept gets -inf."""
        starts, scores = starts_of(moves.counts), np.full(len(moves.tokens), -np.inf)
        # The root goes alone, so that the other nodes find the prompt in the prefix cache.
        cuts = range(MAX_STEPPED_BEAMS if nodes[0] else 1, len(nodes), MAX_STEPPED_BEAMS)
        for rows in np.split(np.arange(len(nodes)), cuts):
            paths, asks = self._walk.paths(nodes[rows]), []
            tails = Ragged(self._walk.tokens_and_depths(paths.values)[0], paths.starts).tolist()
            for row, tail in zip(rows, tails, strict=True):
                tokens = moves.tokens[starts[row] : starts[row + 1]].tobytes()
                step = wire.BeamStep(tokens, int(sure[row]), int(keep[row]), self._catalog)
                asks.append(Ask(self._prompt, self._thought + tail, step))
            for row, completion in zip(rows, finished((yield asks)), strict=True):
                if not (table := completion.logprobs) or table.token_ids[0] != wire.ANSWERED:
                    raise Interrupted("error", "this model's sampler cannot score a trie's beams")
                scores[starts[row] + table.token_ids[1:]] = table.logprobs[1:]
            if tails[0]:
                self.nodes, self.passes = self.nodes + len(rows), self.passes + 1
        return scores
