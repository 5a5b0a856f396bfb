"""Picks on a device the few moves of a step that can matter, for the host's ranker to decide on.

One kernel scores every move from the trie's arrays there, a top-k picks the best of each pool, and
one copy brings those back. The kernel knows only the rules that are arrays over all nodes. An end,
or a child that a few exclusions or boosts touch, is *unusual*: it comes back whatever it scores.

Each beam has a *place* for each token that may end an item at its node, then one for each child.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.nodes import run_starts
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.query import Query
from gen_plugins.beam.ranking import Shortlist, Step
from gen_plugins.beam.search import BeamSearch
from gen_plugins.errors import require
from gen_plugins.kernels.device import UploadCache, fetch, kept_with, on_device, send, upload
from gen_plugins.kernels.fallback import warn_on_failure
from gen_plugins.kernels.totals import log_totals
from gen_plugins.rows.arrays import Array, spans, starts_of
from gen_plugins.trie.bonuses import Booster
from gen_plugins.trie.trie import Trie, contents_of

# Half precision makes ties common. A top-k takes half as many again as are needed, and this many.
SPARE = 32
# A picked move takes three numbers. Unless that saves bytes, the scores of all moves come back.
NUMBERS_FOR_A_PICK = 3


class DeviceRules:
    """What the kernel reads of each prompt's trie and bonuses. Making it uploads them.

    Large arrays stay on the device afterwards: in `uploads`, or else for as long as they live.
    """

    def __init__(
        self, search: BeamSearch, device: torch.device, uploads: UploadCache | None = None
    ) -> None:
        self.device, self._held = device, []  # The table has only the tensors' addresses.
        resident = partial(_resident, device=device) if uploads is None else uploads.get
        rows: dict[tuple[int, int], list[int]] = {}
        table = np.zeros((len(search.walks), 6 + max(len(w.eos) for w in search.walks)), np.int64)
        for row, (trie, _, bonuses), walk in zip(table, search.queries, search.walks, strict=True):
            nodes, layer = contents_of(trie).nodes.unchanged, bonuses and bonuses.shared
            dense = (layer.own, layer.below) if layer and not len(layer.nodes) else ()
            if (key := (id(nodes), id(layer))) not in rows:
                there = on_device(nodes, device) if uploads is None else uploads.nodes(nodes)
                own, below = [resident(each) for each in dense if len(each)] or [
                    there.reach[:0]
                ] * 2
                self._held.append(tensors := (there.tokens, there.reach, own, below))
                rows[key] = [*(each.data_ptr() for each in tensors), len(there.reach), len(below)]
            row[: 6 + len(walk.eos)] = *rows[key], *walk.eos
        self.table = send(table, device)


def _resident(array: Array, device: torch.device) -> Tensor:
    """The array on the device, uploaded once for as long as it lives."""
    # On a CPU the tensor would share the array's memory, and so keep it alive.
    copy = device.type == "cpu"
    return kept_with(array, device, lambda: upload(array, device).to(device, copy=copy))


class _Scored(NamedTuple):
    """The work of one launch, which the host has yet to read."""

    starts: Array  # int64 [beams]: each beam's first place in `scores`, flattened.
    counts: Array  # int64 [beams]
    scores: Tensor  # float64 [pools, width], or [places] if nothing is picked.
    picks: Tensor | None  # float64 [3, pools, k]: their keys, their columns and their scores.
    needed: Array  # int64 [pools]: how many usual moves must be sure to beat all that are left.


class BestMoves:
    """Ranks one step. Give `add_logits` the step's beams in order, then call `finish`.

    Args:
        room: The bytes that it may take. If the scores need more, it waits more than once.
    """

    def __init__(self, search: BeamSearch, step: Step, rules: DeviceRules, room: int) -> None:
        self._search, self._step, self._rules = search, step, rules
        self._ranker, self._row = search.ranker(step), 0
        self._most_places = max(room // (8 + 8 + 4), 1)  # Old scores, new ones, keys.
        self._waiting: list[_Scored] = []

    def add_logits(self, logits: Tensor, totals: Tensor | None, columns: Tensor | None) -> None:
        """Score the next beams' moves.

        Args:
            totals: float32 [rows], to subtract from each row. By default, the row's log-sum-exp.
            columns: The tokens of `logits`, sorted, unless it has all.
        """
        from gen_plugins.kernels.triton_backend import run_launches, score_launch

        step, device = self._step, self._rules.device
        first, self._row = self._row, self._row + len(logits)
        for rows in self._cut(first, self._row):
            if sum(each.scores.numel() for each in self._waiting) > self._most_places:
                self._hand_over()
            layout, is_unusual, needs_all = self._ranker.layout(rows.start, rows.stop)
            counts, left = layout[1] + layout[2], step.tokens_left[rows]
            edges, is_first = starts_of(counts), run_starts(step.pools[rows])
            pools, bounds = is_first.cumsum() - 1, np.append(edges[:-1][is_first], edges[-1])
            width, unusual = int(np.diff(bounds).max()), np.flatnonzero(is_unusual)
            needed = step.limits[step.pools[rows], (left == 1).astype(int)][is_first]
            k = int((needed * 3 // 2 + SPARE + np.diff(unusual.searchsorted(bounds))).max())
            shape, starts, keys = (len(needed), width), edges[:-1], None
            is_short = not needs_all and NUMBERS_FOR_A_PICK * k * len(needed) < edges[-1]
            if is_short := is_short and k < width and len(needed) * width <= self._most_places:
                shifts = width * np.arange(len(needed)) - bounds[:-1]
                starts = starts + shifts[pools]
                unusual += shifts[bounds.searchsorted(unusual, "right") - 1]
                keys = torch.full(shape, -torch.inf, dtype=torch.float32, device=device)
            size = shape if is_short else int(edges[-1])
            scores = torch.empty(size, dtype=torch.float64, device=device)
            bits, prompts = step.beams.logprobs[rows].view(np.int64), step.beams.at.prompts[rows]
            own = np.arange(rows.start, rows.stop) - first
            table = np.column_stack([own, prompts, starts, left, bits, *layout]).ravel()
            sent = send(np.append(table, unusual) if is_short else table, device)
            inputs = logits, totals, columns, sent, self._rules.table
            run_launches(device, [score_launch(len(own), *inputs, scores, keys)])
            picks = None
            if keys is not None:
                if len(unusual):
                    keys.view(-1).index_fill_(0, sent[len(table) :], torch.inf)
                best = keys.topk(k, sorted=False)
                picks = torch.stack([*best, scores.gather(1, best.indices)])
            self._waiting.append(_Scored(starts, counts, scores, picks, needed))

    def _cut(self, first: int, end: int) -> Iterator[slice]:
        """Runs of beams whose scores fit the room. Each has at least one."""
        sizes = self._search.fan_outs(self._step.beams.at.take(slice(first, end)))
        edges, at = starts_of(sizes + 1), 0
        while at < len(sizes):
            full = int(edges.searchsorted(edges[at] + self._most_places, "right")) - 1
            yield slice(first + at, first + (at := max(full, at + 1)))

    def _hand_over(self) -> None:
        """Give the host's ranker all that is waiting. It waits again only for a tie at an edge."""
        parts = [each.scores if each.picks is None else each.picks for each in self._waiting]
        whole = fetch(parts[0] if len(parts) == 1 else torch.cat([p.flatten() for p in parts]))
        fetched = np.split(
            whole.ravel(), np.cumsum([part.numel() for part in parts[:-1]], dtype=int)
        )
        for (starts, counts, scores, picks, needed), own in zip(
            self._waiting, fetched, strict=True
        ):
            if picks is not None:
                keys, columns, values = own.reshape(picks.shape)
                # No move that was left has a key above the edge. A usual move's key is its value.
                edges = keys.min(1, keepdims=True)
                ahead = ((edges < keys) & (keys < np.inf)).sum(1)
                if ((ahead >= needed) | (edges[:, 0] == -np.inf)).all():
                    places = columns.astype(int) + scores.shape[1] * np.arange(len(keys))[:, None]
                    order = np.argsort(places := places[keys > -np.inf])
                    self._ranker.add_places(
                        starts, places[order], values[keys > -np.inf][order], True
                    )
                    continue
                own = fetch(scores).ravel()
            places = spans(starts, counts)
            self._ranker.add_places(starts, places, own if picks is None else own[places], False)
        self._waiting.clear()

    def finish(self) -> tuple[Array, Array]:
        """What `BeamSearch.advance` takes. This is the step's wait for the device."""
        self._hand_over()
        return self._ranker.finish()


@cache
def kernel_passes(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether two steps on `device`, with a filter and boosts, give what the host alone gives."""
    instead = "copies all logits to the host, which is slower"
    with warn_on_failure("kernel for moves", device, instead):
        require("triton", "triton")
        rng = np.random.default_rng(0)
        items = np.column_stack([rng.permutation(5000)[:1500], rng.integers(0, 5000, 1500)])
        trie = Trie.from_sequences(items, attributes={"lift": rng.random(1500)})
        trie = trie.filter(where={"lift": {"$lt": 0.5}})
        options = (SearchOptions(num_beams=2, renormalize=own) for own in (False, True))
        queries = [Query(trie, own, Booster("lift").on(trie, None)) for own in options]
        rules = DeviceRules(search := BeamSearch(queries, (5000,)), device)
        for _ in range(2):
            step, logits = search.step(), rng.standard_normal((search.live.size, 5001), np.float32)
            host, ours = search.ranker(step), BestMoves(search, step, rules, 1 << 30)
            rounded = torch.from_numpy(logits).to(dtype)
            host.add_logits(rounded.float().numpy(), log_totals(rounded).numpy(), None)
            ours.add_logits(rounded.to(device), None, None)
            found, expected = ours.finish(), host.finish()
            tables = (Shortlist.of(own[0]) for own in (found, expected))
            np.testing.assert_allclose(*tables, atol=1e-4)  # type: ignore[call-overload]
            search.advance(step, *expected)
        return True
    return False
