"""Makes vLLM's attention layers attend over a tree when they are handed one.

A layer looks its implementation up at each call, so this works in compiled models too. The nodes'
keys and values go into slots of our own: vLLM's cache is only read.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gen_plugins.kernels.attention.choice import Attend, Variant
from gen_plugins.kernels.attention.inputs import Layer, Tree
from gen_plugins.runtime.state.attention import NodeCache


@dataclass(eq=False)
class TreeMetadata:
    """Stands where a layer expects its backend's metadata."""

    tree: Tree
    table: Tensor  # int32 [requests, blocks]: the blocks of every request.
    attend: Attend
    errors: list[Exception] = field(default_factory=list)


class TreeAttention:
    """Stands in for the `forward` of one layer's implementation, and holds its nodes."""

    def __init__(self, layer: Any, dtype: torch.dtype, device: torch.device) -> None:
        self._layer = layer
        self._like: dict[str, Any] = {"dtype": dtype, "device": device}
        self._stock: Callable[..., Any] = layer.impl.forward
        self.slot_bytes = 2 * layer.num_kv_heads * layer.head_size * dtype.itemsize
        self.resize(0)
        layer.impl.forward = self

    def resize(self, slots: int) -> None:
        """Hold memory for this many nodes, and forget those that it has."""
        sizes = self._layer.head_size, self._layer.head_size
        self._nodes = NodeCache.empty(self._layer.num_kv_heads, slots, sizes, **self._like)

    def uninstall(self) -> None:
        self._layer.impl.forward = self._stock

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
        output, tree = args[0] if args else kwargs["output"], attn_metadata.tree
        rows = tree.shape.rows
        try:
            inputs = self._inputs(
                kv_cache, table=attn_metadata.table, new_keys=key, new_values=value
            )
            attn_metadata.attend(query, inputs, tree, output)
        except Exception as error:  # The pass must go on, or the other ranks would wait for ever.
            attn_metadata.errors.append(error)
            rows = 0
        if rows < len(output):
            output[rows:] = 0  # The padding of one of vLLM's graphs.
        return output

    def _inputs(self, cache: Tensor, **options: Any) -> Layer:
        """cache: [blocks, key heads, block size, keys beside values]."""
        layer = self._layer
        if layer.attn_backend.get_name() == "CPU_ATTN":  # Each block has its keys, then its values.
            keys, values = cache.view(*cache.shape[:2], -1, layer.head_size).chunk(2, 2)
        else:
            keys, values = cache.split(layer.head_size, 3)
        return self._nodes.beside(
            keys, values, layer.impl.scale, window=layer.sliding_window, **options
        )
