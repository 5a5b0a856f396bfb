"""One step's arithmetic: from the scores of all moves to the few that are kept.

It runs where the scores are, and waits for a device once, to fetch its result.
"""

import math
from typing import NamedTuple

import numpy as np

from gen_plugins.beam import caps
from gen_plugins.beam.ops import Ops, Vector
from gen_plugins.beam.sampling import gumbel_noise
from gen_plugins.beam.state import Beams, Settings
from gen_plugins.rows.arrays import Array
from gen_plugins.trie.walk import EOS, ONWARD, TOO_LONG, TWIN, Moves

_FLOOR = -1e30  # Stands in for -inf where a difference is taken.


class Kept(NamedTuple):
    """Each prompt's best moves onward and its best finishing moves, `num_beams` of each."""

    places: Array  # Among the step's moves, sorted.
    logprobs: Array  # Of the move alone.
    chances: Array
    keys: Array
    broken: Array  # The prompts that had a score of NaN.
    overruled: bool  # Whether the caller's penalties banned every move of some beam.


class Step:
    """The moves of some beams, with their scores.

    `scores` holds a log-probability for each move. `adjusted` holds them after the caller's
    penalties: a move that it bans is dropped, unless that would leave its beam with none.
    `bonuses` count for the ranking alone.
    """

    def __init__(
        self,
        ops: Ops,
        settings: Settings,
        beams: Beams,
        moves: Moves,
        scores: Vector,
        adjusted: Vector | None = None,
        bonuses: Array | None = None,
    ) -> None:
        self._ops, self._settings, self.beams, self.moves = ops, settings, beams, moves
        self.bonuses = bonuses
        self._rows, self._kinds = ops.rows(moves.counts), ops.send(moves.kinds)
        self._owners = self._each(beams.places.prompts)
        self.logprobs, self.usable = ops.floats(scores), self._kinds != TOO_LONG
        self._stuck = self.usable[:0]
        if adjusted is not None:
            self._adjust(ops.floats(adjusted))
        is_number = self.logprobs < math.inf
        self._broken = ops.row_sum(ops.floats(~is_number), self._owners, len(settings.widths))
        self.logprobs = ops.xp.where(is_number, self.logprobs, -math.inf)
        if settings.over_allowed.any():
            normalized = self._normalized(self.logprobs, self._kinds != TWIN)
            self.logprobs = self._where(settings.over_allowed, normalized, self.logprobs)
        self._keep_the_best_eos()

    def choose(self) -> Kept:
        ops, xp, widths = self._ops, self._ops.xp, self._settings.widths
        keys = chances = self._each(self.beams.logprobs) + self.logprobs
        if self._settings.samples.any():
            chances, drawn = self._draw()
            keys = self._where(self._settings.samples, drawn, keys)
        ranked = keys if self.bonuses is None else keys + ops.send(self.bonuses)
        parts = [ops.best(ranked, self._owners, wanted, widths) for wanted in self._classes(ranked)]
        places = xp.concatenate(parts)
        columns = (column[places] for column in (self.logprobs, chances, keys))
        places, *values, broken, stuck = ops.fetch(places, *columns, self._broken, self._stuck)
        places = places.astype(np.int64)
        if len(parts) > 2:
            self._drop_needless_spares(places, values[2], len(parts[0]), len(parts[2]))
        order = np.argsort(places)[np.count_nonzero(places < 0) :]
        logprobs, chances, keys = (column[order] for column in values)
        return Kept(
            places[order], logprobs, chances, keys, np.flatnonzero(broken), bool(stuck.any())
        )

    def _classes(self, ranked: Vector) -> list[Vector]:
        """The moves onward and those that finish. Under a cap, a third are those onward over it."""
        onward = self._kinds == ONWARD
        classes = [self.usable & onward, self.usable & ~onward]
        if (grouped := caps.groups_of(self._settings, self.beams, self.moves.counts)) is None:
            return classes
        groups, limits = self._each(grouped[0]), grouped[1]
        capped = [caps.within(self._ops, ranked, groups, wanted, limits) for wanted in classes]
        return [*capped, classes[0] & ~capped[0]]

    def _drop_needless_spares(self, places: Array, keys: Array, onward: int, spares: int) -> None:
        """Sets to -1 those of the last `spares` that the first `onward` leave no beam for."""
        rows = np.searchsorted(self.moves.counts.cumsum(), places, "right")
        owners, at = self.beams.places.prompts[rows], np.arange(len(places) - spares, len(places))
        at = at[np.argsort(places[at])][np.count_nonzero(places[at] < 0) :]
        ranked = keys[at] if self.bonuses is None else keys[at] + self.bonuses[places[at]]
        taken = owners[:onward][places[:onward] >= 0]
        needed = caps.needed_spares(ranked, owners[at], taken, self._settings.widths)
        places[np.delete(at, needed)] = -1

    def _adjust(self, adjusted: Vector) -> None:
        ops, xp = self._ops, self._ops.xp
        spared = self.usable & ~(adjusted <= _FLOOR)
        self._stuck = ops.row_sum(ops.floats(spared), self._rows, len(self.moves.counts)) == 0
        stuck = self._stuck[self._rows]
        self.usable = xp.where(stuck, self.usable, spared)
        self.logprobs = xp.where(stuck, self.logprobs, adjusted)

    def _keep_the_best_eos(self) -> None:
        """Several EOS ids end the same item, which must be counted once."""
        ops, ends = self._ops, np.flatnonzero(self.moves.kinds == EOS)
        if not len(ends) or (ids := len(np.unique(self.moves.tokens[ends]))) == 1:
            return
        places = ops.send(ends.reshape(-1, ids))
        values = ops.xp.where(self.usable[places], self.logprobs[places].clip(_FLOOR), -math.inf)
        self.usable[places] &= values.argmax(1)[:, None] == ops.send(np.arange(ids))

    def _draw(self) -> tuple[Vector, Vector]:
        """Each move's chance, and a Gumbel key such that a row's best equals its beam's key.

        The top keys are then a sample of whole items without replacement (Kool, van Hoof and
        Welling, "Stochastic Beams and Where to Find Them", 2019).
        """
        ops, xp, beams = self._ops, self._ops.xp, self.beams
        prompts = beams.places.prompts
        tempered = self.logprobs / self._each(self._settings.temperatures[prompts])
        chances = self._each(beams.chances) + self._normalized(tempered, self.usable)
        # A move is named by its target. EOS and a twin share theirs with a move onward.
        is_second = (self._kinds == EOS) | (self._kinds == TWIN)
        names = 2 * ops.integers(ops.send(self.moves.targets)) + is_second
        draws = chances + gumbel_noise(ops, self._each(self._settings.seeds[prompts]), names)
        gaps = (draws - self._row_max(draws, self.usable)).clip(max=0)
        with np.errstate(divide="ignore"):
            rest = xp.log(-xp.expm1(gaps)) - draws
        return chances, -xp.logaddexp(-self._each(beams.keys), rest)

    def _normalized(self, values: Vector, counted: Vector) -> Vector:
        """A log-softmax in each row, over the moves that are `counted`."""
        ops, xp = self._ops, self._ops.xp
        values = values.clip(_FLOOR)
        values = values - self._row_max(values, counted)
        weights = xp.exp(xp.where(counted, values, -math.inf))
        return values - xp.log(ops.row_sum(weights, self._rows, len(self.moves.counts)))[self._rows]

    def _row_max(self, values: Vector, counted: Vector) -> Vector:
        values = self._ops.xp.where(counted, values, -math.inf)
        return self._ops.row_max(values, self._rows, len(self.moves.counts))[self._rows]

    def _each(self, of_beams: Array) -> Vector:
        """A value of each beam, repeated for each of its moves."""
        return self._ops.send(of_beams)[self._rows]

    def _where(self, of_prompts: Array, values: Vector, otherwise: Vector) -> Vector:
        if of_prompts.all():
            return values
        return self._ops.xp.where(self._ops.send(of_prompts)[self._owners], values, otherwise)
