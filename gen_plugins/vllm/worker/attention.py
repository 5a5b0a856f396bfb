"""Makes vLLM's attention layers, plain and latent, attend over a tree."""

from typing import Any

import torch
from torch import Tensor

from gen_plugins.kernels.attention.choice import Variant
from gen_plugins.kernels.attention.inputs import Layer
from gen_plugins.runtime.self_check import Unsupported
from gen_plugins.runtime.state.attention import NodeCache
from gen_plugins.runtime.state.latent import LatentCache
from gen_plugins.vllm.worker.layers import FP8_CACHES
from gen_plugins.vllm.worker.tree_layer import StandIn, TreeMetadata


class TreeAttention(StandIn):
    """Stands in for the `forward` of an attention layer's implementation."""

    # The stand-in of the earlier layer whose keys and values this one reads, if it has none.
    source: "TreeAttention | None" = None

    def __init__(self, layer: Any, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(layer, dtype, device)
        self._fp8 = FP8_CACHES.get(layer.kv_cache_dtype)
        self.chunk: int | None = getattr(layer, "attention_chunk_size", None)

    def _seam(self) -> tuple[Any, str]:
        return self._layer.impl, "forward"

    @property
    def slot_bytes(self) -> int:
        numbers = 0 if self.source else 2 * self._layer.num_kv_heads * self._layer.head_size
        return numbers * self._nodes.keys.itemsize

    def resize(self, slots: int) -> None:
        heads, size = self._layer.num_kv_heads, self._layer.head_size
        slots = 0 if self.source else slots
        self._nodes = NodeCache.empty(heads, slots, (size, size), **self._like)

    def check_cache(self) -> None:
        layer, cache = self._layer, self._layer.kv_cache
        if cache.shape[1::2] != (layer.num_kv_heads, 2 * layer.head_size) or cache.stride(3) != 1:
            raise Unsupported(f"its blocks have the shape {tuple(cache.shape[1:])}")

    def variant(self) -> Variant:
        """The variant of the Triton kernel that this layer needs, once vLLM has made its cache."""
        queries = torch.empty(0, self._layer.num_heads, self._layer.head_size, **self._like)
        return Variant.of(queries, self._inputs(self._layer.kv_cache, table=queries))

    def __call__(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """query: [tokens, heads, head size]. key, value: [tokens, key heads, head size]."""
        if type(attn_metadata) is not TreeMetadata:
            return self._stock(layer, query, key, value, kv_cache, attn_metadata, *args, **kwargs)
        output = args[0] if args else kwargs["output"]
        return attn_metadata.fill(
            output, lambda: self._attend(query, key, value, kv_cache, attn_metadata, output)
        )

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        of: TreeMetadata,
        out: Tensor,
    ) -> None:
        layer, new = self._layer, {}
        if self.source is None:
            new["new_keys"] = self._as_cached(key, layer._k_scale)
            new["new_values"] = self._as_cached(value, layer._v_scale)
        if query.itemsize == 1:  # Some backends are handed their queries in FP8.
            grouped = query.float().unflatten(1, (layer.num_kv_heads, -1))
            query = (grouped * layer._q_scale.view(-1, 1, 1)).flatten(1, 2).to(out.dtype)
        of.attend(query, self._inputs(cache, table=of.table, **new), of.tree, out)

    def _as_cached(self, vectors: Tensor, scale: Tensor) -> Tensor:
        """Round keys or values as an FP8 cache would, so that a node scores as a request does."""
        if self._fp8 is None:
            return vectors
        scale, most = scale.view(-1, 1), torch.finfo(self._fp8).max
        return ((vectors / scale).clip(-most, most).to(self._fp8).float() * scale).to(vectors.dtype)

    def _inputs(self, cache: Tensor, **options: Any) -> Layer:
        """cache: [blocks, key heads, block size, keys beside values]."""
        layer, impl = self._layer, self._layer.impl
        if self._fp8 is not None:
            cache = cache.view(self._fp8)
            options |= {"key_scale": layer._k_scale, "value_scale": layer._v_scale}
        if layer.attn_backend.get_name() == "CPU_ATTN":  # Each block has its keys, then its values.
            keys, values = cache.view(*cache.shape[:2], -1, layer.head_size).chunk(2, 2)
        else:
            keys, values = cache.split(layer.head_size, 3)
        return (self.source or self)._nodes.beside(
            keys,
            values,
            impl.scale,
            window=layer.sliding_window,
            chunk=self.chunk,
            softcap=impl.logits_soft_cap or None,
            sinks=impl.sinks,
            **options,
        )


class TreeLatentAttention(StandIn):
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
