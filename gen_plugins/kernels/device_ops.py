"""The operations of a search's ranking, on a torch device."""

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.ops import Ops
from gen_plugins.kernels.device import send
from gen_plugins.rows.arrays import Array


class DeviceOps(Ops):
    xp = torch

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def send(self, values: Array) -> Tensor:
        return send(np.ascontiguousarray(values), self.device)

    def fetch(self, *vectors: Tensor) -> list[Array]:
        joined = vectors[0] if len(vectors) == 1 else torch.cat([v.double() for v in vectors])
        return np.split(joined.cpu().numpy(), np.cumsum([len(v) for v in vectors[:-1]], dtype=int))

    def floats(self, values: Tensor) -> Tensor:
        return values.double()

    def integers(self, values: Tensor) -> Tensor:
        return values.long()

    def rows(self, counts: Array) -> Tensor:
        return torch.repeat_interleave(self.send(counts), output_size=int(counts.sum()))

    def row_max(self, values: Tensor, rows: Tensor, count: int) -> Tensor:
        return values.new_full((count,), -torch.inf).scatter_reduce_(0, rows, values, "amax")

    def row_sum(self, values: Tensor, rows: Tensor, count: int) -> Tensor:
        return values.new_zeros(count).index_add_(0, rows, values)

    def best(self, keys: Tensor, owners: Tensor, wanted: Tensor, limits: Array) -> Tensor:
        """Two stable sorts, by key and then by owner, put each owner's best at its start."""
        order = keys.argsort(descending=True, stable=True)
        owners, by_owner = torch.where(wanted, owners, len(limits))[order].int().sort(stable=True)
        numbers = torch.arange(len(limits) + 1, dtype=torch.int32, device=self.device)
        bounds, whose = torch.searchsorted(owners, numbers), self.rows(limits)
        ranks = self.send(np.concatenate([np.arange(limit) for limit in limits.tolist()]))
        at = bounds[whose] + ranks
        return torch.where(at < bounds[whose + 1], order[by_owner[at.clip(max=len(keys) - 1)]], -1)
