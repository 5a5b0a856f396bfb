"""`max_per_prefix`: at most `count` hits share their first `depth` tokens.

Beams that share them form a group. Each group's best go first, and the others only fill beams that
would stay empty. So the list fills, and with enough beams nothing is pruned.
"""

import numpy as np

from gen_plugins.beam.ops import HOST, Ops, Vector
from gen_plugins.beam.state import Beams, Settings
from gen_plugins.rows.arrays import Array


def groups_of(settings: Settings, beams: Beams, counts: Array) -> tuple[Array, Array] | None:
    """The number of each beam's group, and how many moves each group may keep. None if all."""
    prompts = beams.places.prompts
    is_capped = beams.places.depths >= settings.cap_depths[prompts]
    if not is_capped.any():
        return None
    names = prompts << 32 | np.where(is_capped, beams.prefixes, 0)
    is_first = np.concatenate([[True], names[1:] != names[:-1]])
    firsts = np.flatnonzero(is_first)
    most = np.where(is_capped, settings.cap_counts[prompts], settings.widths[prompts])[firsts]
    return is_first.cumsum() - 1, np.minimum(most, np.add.reduceat(counts, firsts))


def within(ops: Ops, keys: Vector, groups: Vector, wanted: Vector, limits: Array) -> Vector:
    """Which of the `wanted` moves are among the best of their group."""
    places = ops.best(keys, groups, wanted, limits)
    flags = ops.xp.zeros_like(ops.xp.concatenate([wanted, wanted[:1]]))  # The last takes any -1.
    flags[places] = places >= 0
    return flags[:-1]


def needed_spares(keys: Array, owners: Array, taken: Array, widths: Array) -> Array:
    """Of moves over their cap, the best that fit beside those `taken`, given as their owners."""
    room = widths - np.bincount(taken, minlength=len(widths))
    return HOST.best(keys, owners, room[owners] > 0, room)


def greedy(keys: Array, prefixes: Array, count: int) -> Array:
    """The places of each prefix's `count` best."""
    order = np.lexsort((-keys, prefixes))
    ranks = np.arange(len(order)) - np.searchsorted(prefixes[order], prefixes[order])
    return order[ranks < count]
