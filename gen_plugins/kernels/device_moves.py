"""Lists the moves of beams on a device, from the trie's arrays there.

It does what `Walk.moves` does. Nothing here waits for the device: the host knows from the trie's
offsets how many children the nodes have, so every shape is known beforehand.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.search import BeamSearch
from gen_plugins.kernels.device import UploadCache, kept_with, on_device, upload
from gen_plugins.rows.arrays import Array, distinct
from gen_plugins.trie._walk import CLOSED
from gen_plugins.trie.nodes import Nodes
from gen_plugins.trie.trie import contents_of


class DeviceMoves(NamedTuple):
    """A place for each EOS id and child of some beams, open or not. Every field is [places]."""

    rows: Tensor  # int64: the beam, counted from the first of those given.
    tokens: Tensor  # int64
    targets: Tensor  # int64
    is_eos: Tensor
    ends: Tensor  # bool: whether the move ends an item.
    is_twin: Tensor  # bool: it ends an item, and the next place goes on with the same token.
    is_open: Tensor  # bool: the trie allows it.
    fits: Tensor  # bool: it is open, and leads to an item within the tokens left.
    bonuses: Tensor | None  # float64


class _Overrides(NamedTuple):
    """Values for a few keys, which are sorted."""

    keys: Tensor
    values: Tensor

    @staticmethod
    def of(parts: Sequence[tuple[Array, Array]], device: torch.device) -> "_Overrides | None":
        if not any(len(keys) for keys, _ in parts):
            return None
        columns = map(np.concatenate, zip(*parts, strict=True))
        return _Overrides(*(upload(column, device) for column in columns))


def _look_up(table: _Overrides | None, keys: Tensor, otherwise: Tensor) -> Tensor:
    if table is None:
        return otherwise
    at = torch.searchsorted(table.keys, keys).clip_(max=len(table.keys) - 1)
    return torch.where(table.keys[at] == keys, table.values[at], otherwise)


class Family:
    """Prompts that share a trie's arrays and their options, so that one call lists all their moves.

    Each may still have exclusions and boosts of its own. Those touch few nodes, and are kept in
    tables under the key `rule set << 32 | node`.

    Args:
        prompts: One prompt of each rule set in the family, in order.
    """

    def __init__(
        self,
        search: BeamSearch,
        prompts: Sequence[int],
        device: torch.device,
        uploads: UploadCache | None,
    ) -> None:
        (trie, self.options, bonuses), walk = search.queries[prompts[0]], search.walks[prompts[0]]
        shared = contents_of(trie).nodes.unchanged
        resident = partial(_resident, device=device) if uploads is None else uploads.get
        self._arrays = on_device(shared, device) if uploads is None else uploads.nodes(shared)
        self._eos = self._arrays.eos(walk.eos)
        tries = [search.queries[prompt].trie for prompt in prompts]
        own = [(n << 32, contents_of(t).nodes) for n, t in zip(prompts, tries, strict=True)]
        self._reach = _Overrides.of(
            [(n.changed.astype(np.int64) + key, n.changed_reach) for key, n in own], device
        )
        # Without EOS, a child may both end an item and lead to longer ones. It then has two places.
        self._places_per_child = 1
        ends = () if walk.eos else kept_with(shared.reach, "ends", lambda: _inner_ends(shared))
        if ends and len(ends[0]):
            self._places_per_child, self._reach_below = 2, _Overrides(*map(resident, ends))
            parents = [(key, n, distinct(n.parents(n.changed).clip(min=0))) for key, n in own]
            self._changed_below = _Overrides.of(
                [(key + at, n.walker.reach_by_children(at)) for key, n, at in parents], device
            )
        self._has_bonuses = bonuses is not None
        if bonuses is not None:
            tops = [(search.queries[prompt].bonuses or bonuses).top for prompt in prompts]
            keys = [
                top.nodes.astype(np.int64) + key for (key, _), top in zip(own, tops, strict=True)
            ]
            self._own = _Overrides.of(
                list(zip(keys, (top.own for top in tops), strict=True)), device
            )
            self._below = self._own and self._own._replace(
                values=upload(np.concatenate([top.below for top in tops]), device)
            )
            self._shared = [resident(array) for array in bonuses.shared if len(array)]

    @staticmethod
    def all_of(
        search: BeamSearch, device: torch.device, uploads: UploadCache | None = None
    ) -> list["Family"]:
        """The family of each prompt. Whatever they need is uploaded here, once.

        Large arrays stay on the device afterwards: in `uploads`, or else for as long as they live.
        """
        members: dict[object, dict[int, int]] = {}
        names: list[object] = []
        for prompt, (trie, options, bonuses) in enumerate(search.queries):
            layer = bonuses and (id(bonuses.shared.own) if len(bonuses.shared.own) else 0)
            arrays = id(contents_of(trie).nodes.unchanged)
            eos = search.walks[prompt].eos
            names.append((arrays, layer, eos, options.over_allowed, options.do_sample))
            members.setdefault(names[-1], {})[prompt] = prompt
        made = {
            name: Family(search, list(own.values()), device, uploads)
            for name, own in members.items()
        }
        return [made[name] for name in names]

    @property
    def eos_count(self) -> int:
        return len(self._eos)

    def places(self, fan_outs: Array) -> Array:
        """How many places nodes with these numbers of children get."""
        return len(self._eos) + self._places_per_child * fan_outs.astype(np.int64)

    def moves(
        self,
        nodes: Tensor,
        rule_sets: Tensor,
        tokens_left: Tensor,
        places: Tensor,
        total: int,
        ends: Tensor,
    ) -> DeviceMoves:
        """The tensors are int64 [beams], and `total` is the sum of `places`."""
        arrays, eos, per_child = self._arrays, self._eos, self._places_per_child
        rows = torch.repeat_interleave(places, output_size=total)
        starts = places.cumsum(0) - places + len(eos)
        offsets = torch.arange(total, device=rows.device) - starts[rows]  # Below 0 for EOS.
        is_eos, first_children = offsets < 0, arrays.children(nodes)[0]
        targets = torch.where(is_eos, nodes[rows], first_children[rows] + offsets // per_child)
        tokens = arrays.tokens[targets].long()
        if len(eos):
            tokens = torch.where(is_eos, ends[rows, offsets.clip(max=-1) + len(eos)], tokens)
        keys, left = (rule_sets << 32)[rows] + targets, tokens_left[rows]
        reach = _look_up(self._reach, keys, arrays.reach_of(targets))
        is_open = torch.where(is_eos, reach == 0, reach != CLOSED)
        ends = is_eos | (left == 1) if len(eos) else (reach == 0) | (left == 1)
        is_twin = torch.zeros_like(ends)
        if per_child == 2:
            below = _look_up(self._reach_below, targets, torch.full_like(targets, CLOSED))
            goes_on = (reach == 0) & (_look_up(self._changed_below, keys, below) < left)
            is_second = offsets % 2 == 1
            is_open, is_twin = is_open & (goes_on | ~is_second), goes_on & ~is_second
            ends &= ~is_second
        bonuses = self._bonuses(keys, targets, ends, reach) if self._has_bonuses else None
        fits = is_open & (reach < left)
        return DeviceMoves(rows, tokens, targets, is_eos, ends, is_twin, is_open, fits, bonuses)

    def _bonuses(self, keys: Tensor, targets: Tensor, ends: Tensor, reach: Tensor) -> Tensor:
        """The bonus of each move: its item's if the move ends one, else the largest beneath it."""
        own = below = torch.zeros_like(targets, dtype=torch.float64)
        match self._shared:
            case [every, inner]:
                own, last = every[targets], len(inner) - 1
                below = inner[targets.clip(max=last)].where(targets <= last, -torch.inf)
            case [nodes, *columns]:
                own, below = (_look_up(_Overrides(nodes, c), targets.int(), own) for c in columns)
        own, below = _look_up(self._own, keys, own), _look_up(self._below, keys, below)
        if len(self._eos):
            below = torch.where(reach == 0, own.maximum(below), below)
        return torch.where(ends, own, below)


def _inner_ends(nodes: Nodes) -> tuple[Array, ...]:
    """The nodes that end an item and have children, and the fewest tokens to a longer item."""
    ends = np.flatnonzero(nodes.reach[: len(nodes.offsets) - 1] == 0)
    ends = ends[nodes.offsets[ends + 1] > nodes.offsets[ends]]
    return ends, nodes.walker.reach_by_children(ends)


def _resident(array: Array, device: torch.device) -> Tensor:
    """The array on the device, uploaded once for as long as it lives."""
    # On a CPU the tensor would share the array's memory, and so keep it alive.
    copy = device.type == "cpu"
    return kept_with(array, device, lambda: upload(array, device).to(device, copy=copy))
