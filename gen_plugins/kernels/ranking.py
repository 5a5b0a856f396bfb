"""Ranking on a device: what `beam/_ranking.pyx` does, in plain torch.

The children are read from the trie's arrays on the device, and the best are selected there. So a
step sends a few numbers for each beam, and fetches a few for each beam that it keeps.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.ranking import Step
from gen_plugins.beam.sampling import as_int64
from gen_plugins.beam.search import BeamSearch
from gen_plugins.kernels.device import fetch, send
from gen_plugins.kernels.device_moves import DeviceMoves, Family
from gen_plugins.rows.arrays import Array, starts_of

BYTES_FOR_EACH_MOVE = 200  # Of working memory, at its peak.
_FLOOR = -1e30  # Stands in for -inf where a difference is taken.


class Scored(NamedTuple):
    """Moves with their scores. Every field is [moves], and `Shortlist` describes them."""

    rows: Tensor
    tokens: Tensor
    targets: Tensor
    ends: Tensor
    is_usable: Tensor  # bool. The other entries only keep the shapes fixed.
    logprobs: Tensor
    chances: Tensor
    merits: Tensor
    bonuses: Tensor

    @staticmethod
    def join(parts: Sequence["Scored"]) -> "Scored":
        return parts[0] if len(parts) == 1 else Scored(*map(torch.cat, zip(*parts, strict=True)))


class DeviceRanker:
    """Ranks one step. Give it the logits of the step's beams in order, then call `finish`.

    Args:
        families: One for each prompt, from `Family.all_of`.
        most_moves: About how many moves it holds at once. Past that, it keeps only the best.
    """

    def __init__(
        self,
        search: BeamSearch,
        step: Step,
        families: Sequence[Family],
        device: torch.device,
        most_moves: int,
    ) -> None:
        self._step, self._most_moves, self._next_row = step, most_moves, 0
        beams, prompts = step.beams, step.beams.at.prompts
        places, self._runs = search.fan_outs(beams.at).astype(np.int64), []
        for family, own in groupby(range(len(prompts)), lambda row: families[int(prompts[row])]):
            listed = list(own)
            rows = slice(listed[0], listed[-1] + 1)
            places[rows] = family.places(places[rows])
            self._runs.append((family, rows))
        self._starts = starts_of(places)
        ending = search.moves(beams.at, only_ends=True)
        ends = np.zeros((len(prompts), max(len(walk.eos) for walk in search.walks)), np.int64)
        ends[np.arange(ends.shape[1]) < ending.counts[:, None]] = ending.tokens
        self._ends = send(ends, device)

        # All that the step needs of each beam goes to the device in one copy.
        options = [query.options for query in search.queries]
        seeds = np.array([as_int64(each.seed or 0) for each in options])[prompts]
        temperatures = np.array([each.temperature for each in options])[prompts]
        groups = step.pools if step.groups is None else step.groups
        caps = 0 * groups if step.group_limits is None else step.group_limits[groups, 1]
        integers = beams.at.nodes, prompts, step.tokens_left, places
        integers += prompts, step.pools, groups, caps, seeds  # type: ignore[assignment]
        floats = np.array([beams.logprobs, beams.chances, beams.merits, temperatures])
        sent = send(
            np.concatenate([*integers, *floats.view(np.int64), step.limits.ravel()]), device
        )
        table, self._limits = sent.split([13 * len(prompts), step.limits.size])
        table = table.view(13, -1)
        self._to_list, self._prompts, self._pools = table[:4], table[4], table[5]
        self._groups, self._caps, self._seeds = table[6:9]
        floats_sent = table[9:].view(torch.float64)
        self._logprobs, self._chances, self._merits, self._temperatures = floats_sent

        # For each prompt, whether it had a NaN. Then whether a ban was overruled, and a spare.
        self._flags = torch.zeros(len(options) + 2, dtype=torch.float64, device=device)
        self.was_overruled = False
        self._waiting: list[Scored] = []
        self._best: list[Scored] = []  # Each pool's best and, under a cap, its best within that.

    def add_logits(self, logits: Tensor, totals: Tensor, columns: Tensor | None) -> None:
        """Rank the next rows. `columns` lists the tokens of `logits`, sorted, unless it has all."""
        for scored in self.scored(logits, totals, columns):
            self.add(scored)

    def scored(
        self, logits: Tensor, totals: Tensor, columns: Tensor | None, adjusted: Tensor | None = None
    ) -> Iterator[Scored]:
        """The moves of the next rows, in parts.

        `adjusted` holds log-probabilities after the caller's penalties, in the layout of `logits`.
        A move that it bans is dropped, unless that would leave its beam with none.
        """
        first, self._next_row = self._next_row, self._next_row + len(logits)
        for family, rows in self._parts(first, self._next_row):
            total = int(self._starts[rows.stop] - self._starts[rows.start])
            moves = family.moves(*self._to_list[:, rows], total, self._ends[rows])  # type: ignore[call-arg]
            places = moves.tokens if columns is None else torch.searchsorted(columns, moves.tokens)
            # A move that is not open may have no column.
            at = moves.rows + (rows.start - first), places.clip(max=logits.shape[1] - 1)
            logprobs, is_usable = (logits[at].float() - totals[at[0]]).double(), moves.fits
            if adjusted is not None:
                logprobs, is_usable = self._adjusted(moves, rows, logprobs, adjusted[at].double())
            yield self._scores(family, moves, rows, logprobs, is_usable)

    def _parts(self, first: int, end: int) -> Iterator[tuple[Family, slice]]:
        """Cut these rows where the family changes, and wherever they have `most_moves`."""
        for family, rows in self._runs:
            at, stop = max(rows.start, first), min(rows.stop, end)
            while at < stop:
                full = self._starts.searchsorted(self._starts[at] + self._most_moves)
                yield family, slice(at, at := min(int(full), stop))

    def _adjusted(
        self, moves: DeviceMoves, rows: slice, logprobs: Tensor, adjusted: Tensor
    ) -> tuple[Tensor, Tensor]:
        is_spared = moves.fits & ~(adjusted <= _FLOOR)
        spared = logprobs.new_zeros(rows.stop - rows.start)
        is_stuck = spared.index_add_(0, moves.rows, is_spared.double()) == 0
        self._flags[-2] += is_stuck.any()
        is_stuck = is_stuck[moves.rows]
        return logprobs.where(is_stuck, adjusted), moves.fits.where(is_stuck, is_spared)

    def _scores(
        self, family: Family, moves: DeviceMoves, rows: slice, logprobs: Tensor, is_usable: Tensor
    ) -> Scored:
        places, beams = self._to_list[3, rows], moves.rows + rows.start
        is_listed = moves.is_open if family.options.over_allowed else moves.fits
        is_number = logprobs < torch.inf
        spare = len(self._flags) - 1
        self._flags.index_fill_(0, self._prompts[beams].where(is_listed & ~is_number, spare), 1)
        logprobs = logprobs.where(is_number, -torch.inf)
        if family.options.over_allowed:
            logprobs = _log_softmax(logprobs, moves.rows, places, is_listed & ~moves.is_twin)
        if family.eos_count > 1:  # Several EOS ids end the same item. The likeliest stands for all.
            ids = torch.arange(family.eos_count, device=places.device)
            at = (places.cumsum(0) - places)[:, None] + ids
            best = logprobs[at].clip(_FLOOR).where(is_usable[at], -torch.inf).argmax(1)
            is_usable = is_usable.index_put((at,), is_usable[at] & (best[:, None] == ids))
        chances = merits = self._logprobs[beams] + logprobs
        if family.options.do_sample:
            chances, merits = self._draw(moves, beams, places, logprobs, is_usable)
        bonuses = torch.zeros_like(merits) if moves.bonuses is None else moves.bonuses
        named = beams, moves.tokens, moves.targets, moves.ends
        return Scored(*named, is_usable, logprobs, chances, merits, bonuses)

    def _draw(
        self, moves: DeviceMoves, beams: Tensor, places: Tensor, logprobs: Tensor, is_usable: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each move's chance and its Gumbel key, as `draw` in `_ranking.pyx` makes them."""
        tempered = logprobs / self._temperatures[beams]
        chances = self._chances[beams] + _log_softmax(tempered, moves.rows, places, is_usable)
        state = _split_mix(2 * moves.targets + (moves.is_eos | moves.is_twin)) + self._seeds[beams]
        uniform = ((_split_mix(state) & (2**52 - 1)).double() + 0.5) / 2**52
        draws = chances - (-uniform.log()).log()
        gaps = (draws - _row_max(draws, moves.rows, places, is_usable)).clip(max=0)
        return chances, -torch.logaddexp(-self._merits[beams], (-gaps.expm1()).log() - draws)

    def add(self, scored: Scored) -> None:
        self._waiting.append(scored)
        if sum(len(part.rows) for part in self._waiting) >= self._most_moves:
            self._keep_the_best()

    def _keep_the_best(self) -> None:
        """Reduce what is waiting, and the best so far, to the new best."""
        kinds = range(1 if self._step.groups is None else 2)
        parts = [[*self._best[kind : kind + 1], *self._waiting] for kind in kinds]
        self._best = [self._select(Scored.join(parts[kind]), bool(kind)) for kind in kinds]
        self._waiting = []

    def _select(self, moves: Scored, within_cap: bool) -> Scored:
        """Each pool's best moves onward and best that end, best first. Ties keep their order."""
        order = (moves.merits + moves.bonuses).argsort(descending=True, stable=True)
        rows, ends, is_usable = moves.rows[order], moves.ends[order], moves.is_usable[order]
        if within_cap:
            groups = (2 * self._groups[rows] + ends).where(is_usable, -1)
            groups, by_group = groups.int().sort(stable=True)
            ranks = torch.arange(len(rows), device=rows.device) - torch.searchsorted(groups, groups)
            is_usable = is_usable & (ranks.scatter(0, by_group, ranks) < self._caps[rows])
        # A stable sort by pool now puts the best of each at its start.
        count, size = len(self._limits), int(self._step.limits.sum())
        pools, by_pool = (
            (2 * self._pools[rows] + ends).where(is_usable, count).int().sort(stable=True)
        )
        firsts = torch.searchsorted(pools, torch.arange(count + 1, device=rows.device).int())
        whose = torch.repeat_interleave(self._limits, output_size=size)
        shifts = firsts[:-1] - (self._limits.cumsum(0) - self._limits)
        at = torch.arange(size, device=rows.device) + shifts[whose]
        chosen = order[by_pool[at.clip(max=len(rows) - 1)]]
        best = Scored(*(column[chosen] for column in moves))
        return best._replace(is_usable=at < firsts[whose + 1])

    def finish(self) -> tuple[Array, Array]:
        """What `BeamSearch.advance` takes. This is the step's one wait for the device."""
        if self._waiting:
            self._keep_the_best()
        columns = (column.double() for column in Scored.join(self._best))
        table, flags = np.split(fetch(torch.cat([*columns, self._flags])), [-len(self._flags)])
        table, self.was_overruled = table.reshape(len(Scored._fields), -1), bool(flags[-2])
        is_usable = table[4] == 1
        table[4] = np.arange(table.shape[1]) >= self._step.limits.sum()  # Now `within_cap`.
        return table[:, is_usable], flags[:-2] == 1


def _row_max(values: Tensor, rows: Tensor, lengths: Tensor, is_counted: Tensor) -> Tensor:
    """For each value, the largest of those in its row that are counted. Rows have `lengths`."""
    counted = values.where(is_counted, -torch.inf)
    return torch.segment_reduce(counted, "max", lengths=lengths, unsafe=True)[rows]


def _log_softmax(values: Tensor, rows: Tensor, lengths: Tensor, is_counted: Tensor) -> Tensor:
    """The sums use no atomics, so tensor-parallel ranks get the very same bits."""
    values = values.clip(_FLOOR)
    values = values - _row_max(values, rows, lengths, is_counted)
    weights = values.where(is_counted, -torch.inf).exp()
    return values - torch.segment_reduce(weights, "sum", lengths=lengths, unsafe=True).log()[rows]


def _split_mix(state: Tensor) -> Tensor:
    """SplitMix64 in signed arithmetic, as torch has little for unsigned integers."""
    state = state + as_int64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ ((state >> shift) & (2 ** (64 - shift) - 1))) * as_int64(factor)
    return state
