"""Makes vLLM's latent attention attend over a tree."""

from typing import Any

import torch
from torch import Tensor

from gen_plugins.runtime.self_check import Unsupported
from gen_plugins.runtime.state.latent import LatentCache
from gen_plugins.vllm.worker.tree_layer import TreeLayer, TreeMetadata


class TreeLatentAttention(TreeLayer):
    """Stands in for the `forward_impl` of an `MLAAttention`."""

    def _seam(self) -> tuple[Any, str]:
        return self._layer, "forward_impl"

    @property
    def slot_bytes(self) -> int:
        return self._nodes.slot_bytes

    def resize(self, slots: int) -> None:
        self._nodes = LatentCache.empty(self._layer.head_size, slots, **self._like)

    def check_cache(self) -> None:
        cache = self._layer.kv_cache
        if cache.shape[2:] != (self._layer.head_size,) or cache.stride(2) != 1:
            raise Unsupported(f"its blocks have the shape {tuple(cache.shape[1:])}")

    def __call__(
        self,
        q: Tensor,
        k_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """q: [tokens, heads, size]. k_c_normed: [tokens, rank]. k_pe: [tokens, 1, rotary size]."""
        if type(attn_metadata) is not TreeMetadata:
            return self._stock(q, k_c_normed, k_pe, kv_cache, attn_metadata, *args, **kwargs)
        layer, output = self._layer, args[0] if args else kwargs["output"]

        def work() -> None:
            mixed, _ = self._nodes.attend(
                attn_metadata.tree,
                q,
                torch.cat([k_c_normed, k_pe.flatten(1)], 1),
                kv_cache[:, None],
                (layer.W_UK_T, layer.W_UV.mT),
                layer.scale,
                attn_metadata.attend,
                table=attn_metadata.table,
            )
            output[: len(mixed)] = mixed.flatten(1)

        return attn_metadata.fill(output, work)
