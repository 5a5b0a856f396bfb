"""Makes a transformers model run latent attention over a tree.

Such a model caches latents, and expands them to every head's keys and values in `expand_kv`. In a
pass that method does nothing, and our attention folds its projection into the queries instead.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer

from gen_plugins.hf.layers.attention import Seams, TreeLayer, current_pass
from gen_plugins.kernels.attention.inputs import Tree
from gen_plugins.runtime.state.latent import LatentCache


def latent_seams(modules: list[nn.Module]) -> Seams:
    owners = (kind for own in set(map(type, modules)) for kind in own.__mro__)
    return {
        (kind, "expand_kv"): lambda _, latents, rotary_keys: (latents, rotary_keys)
        for kind in owners
        if "expand_kv" in vars(kind)
    }


class LatentLayer(TreeLayer):
    """Takes over from a cache layer whose keys are latents, and whose values are rotary keys."""

    def __init__(self, filled: DynamicLayer) -> None:
        super().__init__(filled)
        self._prompts = prompts = torch.cat([self.keys, self.values], 3)
        self.keys, self.values = prompts.split([self.keys.shape[3], self.values.shape[3]], 3)
        like = {"dtype": prompts.dtype, "device": prompts.device}
        self._latents = LatentCache.empty(prompts.shape[3], 0, **like)
        self._projection: Tensor | None = None

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """keys: [nodes, 1, 1, rank]. values: [nodes, 1, 1, rotary size]."""
        ran, latents = current_pass(), torch.cat([keys, values], 3).flatten(1)
        self._latents = self._latents.with_room(ran.slot_count)
        return ran.stand_in(partial(self._attend, latents), keys, values)

    def _attend(
        self, latents: Tensor, module: Any, queries: Tensor, tree: Tree, **options: Any
    ) -> Tensor:
        if self._projection is None:
            self._projection = _matrix_of(module.kv_b_proj, self.keys)
        by_head = self._projection.unflatten(0, (queries.shape[1], -1))
        size = queries.shape[2] - self.values.shape[3]
        up = by_head[:, :size], by_head[:, size:]
        out, self._latents = self._latents.attend(
            tree, queries, latents, self._prompts, up, **options | self._reach(options)
        )
        return out


def _matrix_of(layer: nn.Module, latents: Tensor) -> Tensor:
    """[outputs, rank]. An adapted, quantized or offloaded layer is run on the unit vectors."""
    is_bare = "forward" not in vars(layer) and not layer._forward_hooks | layer._forward_pre_hooks
    if is_bare and type(layer) is nn.Linear and type(layer.weight) is nn.Parameter:
        return layer.weight
    return layer(torch.eye(latents.shape[3], dtype=latents.dtype, device=latents.device)).T
