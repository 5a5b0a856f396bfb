"""Makes a transformers model attend over a tree, without changing the model.

Each node is a row of one token. The cache's layers keep the nodes' keys and values in slots beside
one copy of each prompt, and hand the model an empty stand-in. While a pass runs, the model's
look-up of its attention function finds ours, which knows the layer by that stand-in.
"""

import threading
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from copy import copy
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.cache_utils import DynamicLayer

from gen_plugins.kernels.attention.choice import attend
from gen_plugins.kernels.attention.inputs import Layer, Tree
from gen_plugins.runtime.graphs import MOST_PROMPTS
from gen_plugins.runtime.self_check import Unsupported
from gen_plugins.runtime.state.attention import NodeCache

# The tensors among the options of an attention function: those that we apply, and those that can
# be ignored. Any other rules the tree out.
_APPLIED = ("position_bias", "s_aux", "sinks")
_IRRELEVANT = ("position_ids", "cache_position")


class TreePass:
    """One call of the model, which its cache layers and its attention function find by context.

    Args:
        tree_on: Gives the batch's tree on a device. With `True`, it is that of cross-attention.
        slot_count: How many slots each layer needs.
        seen_length: The length that the cache reports. A model that takes its positions from that
            can run only one level at a time.
        encoder_keys: The ids of the key tensors in the cross-attention cache.
    """

    def __init__(
        self,
        tree_on: Callable[[torch.device, bool], Tree],
        slot_count: int,
        seen_length: int,
        encoder_keys: Container[int] = (),
    ) -> None:
        self.tree_on, self.slot_count, self.seen_length = tree_on, slot_count, seen_length
        self._encoder_keys = encoder_keys
        self._layers: dict[int, tuple[Tensor, Layer]] = {}  # By the id of the stand-in.
        self._unread: set[int] = set()

    def stand_in(self, layer: Layer, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Tensors of the shape that the model expects from its cache, which take no memory."""
        keys, values = (new.expand(-1, -1, self.seen_length + 1, -1) for new in (keys, values))
        self._layers[id(keys)] = keys, layer
        self._unread.add(id(keys))
        return keys, values

    def attention(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """Has the signature of transformers' attention functions."""
        for name, option in options.items():
            if isinstance(option, Tensor) and name not in _APPLIED + _IRRELEVANT:
                raise Unsupported(f"its attention takes {name}")
        is_cross = id(key) in self._encoder_keys
        if is_cross:
            layer = Layer(key, value, key[0], value[0], 1.0)
        elif id(key) in self._layers:
            self._unread.discard(id(key))
            layer = self._layers[id(key)][1]
            if windows := [w for w in (layer.window, options.get("sliding_window")) if w]:
                layer = layer._replace(window=min(windows))
            if (bias := options.get("position_bias")) is not None:  # Take the last position's.
                layer = layer._replace(bias=bias[0, :, -1].flip(1))
        else:
            raise Unsupported("it changes its keys between the cache and attention")
        # Where transformers' sdpa takes a cap at all, it drops it.
        is_sdpa = getattr(getattr(module, "config", None), "_attn_implementation", None) == "sdpa"
        layer = layer._replace(
            scale=options.get("scaling") or query.shape[3] ** -0.5,
            softcap=None if is_sdpa else options.get("softcap"),
            sinks=options.get("s_aux", options.get("sinks")),
            dropout=options.get("dropout") or 0.0,
        )
        queries = _as_rows(query)
        out = queries.new_empty(*queries.shape[:2], layer.values.shape[3])
        attend(queries, layer, self.tree_on(query.device, is_cross), out)
        return out[:, None], None

    @contextmanager
    def current(self) -> Iterator[None]:
        token = _running.set(self)
        try:
            with _LOOK_UP.redirected():
                yield
        finally:
            _running.reset(token)

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.current():
            yield
        if self._unread or not self._layers:
            raise Unsupported("its attention is its own, not one of transformers' shared functions")


_running: ContextVar[TreePass | None] = ContextVar("tree_pass", default=None)


def reenter_pass() -> Callable[[], AbstractContextManager[None]]:
    """A function that enters the pass that is running now, for the later replay of a layer."""
    return ran.current if (ran := _running.get()) else nullcontext


class TreeLayer(DynamicLayer):
    """Takes over from a cache layer that holds the prompts, and keeps the nodes beside them."""

    keys: Tensor  # [prompts, key heads, positions, head size], as are the values.
    values: Tensor

    def __init__(self, filled: DynamicLayer) -> None:
        self.__dict__.update(filled.__dict__)
        self.is_sliding = filled.is_sliding
        self._dropped = filled.get_seq_length() - self.keys.shape[2]  # By a sliding window.
        self._nodes = self._node_cache(0)

    def _node_cache(self, slots: int) -> NodeCache:
        keys, sizes = self.keys, (self.keys.shape[3], self.values.shape[3])
        return NodeCache.empty(keys.shape[1], slots, sizes, dtype=keys.dtype, device=keys.device)

    def fixed(self, tokens: int, slots: int) -> "TreeLayer":
        """An empty layer of this kind for graphs, in which all prompts share one block."""
        layer = copy(self)
        layer.keys, layer.values = (
            part.new_empty(1, part.shape[1], tokens, part.shape[3]).expand(MOST_PROMPTS, -1, -1, -1)
            for part in (self.keys, self.values)
        )
        layer._dropped, layer._nodes = 0, self._node_cache(slots)
        return layer

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """keys, values: [nodes, key heads, 1, head size]."""
        ran, new = _current(), {}
        fresh = _as_rows(keys).to(self.keys.dtype), _as_rows(values).to(self.values.dtype)
        self._nodes = self._nodes.with_room(ran.slot_count)
        if torch.is_grad_enabled():
            self._nodes = self._nodes.after(ran.tree_on(keys.device, False), *fresh)
        else:
            new = {"new_keys": fresh[0], "new_values": fresh[1]}
        window = self.sliding_window if self.is_sliding else None
        layer = self._nodes.beside(
            self.keys, self.values, 1.0, dropped=self._dropped, window=window, **new
        )
        return ran.stand_in(layer, keys, values)

    def get_seq_length(self) -> int:
        return _current().seen_length

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        """The model's mask is not read, so it is kept to one column."""
        return 1, self.get_seq_length()


def _as_rows(tensor: Tensor) -> Tensor:
    """From [nodes, heads, 1, size] to [nodes, heads, size], with the last dimension packed."""
    return tensor[:, :, 0] if tensor.stride(3) == 1 else tensor[:, :, 0].contiguous()


def _current() -> TreePass:
    ran = _running.get()
    assert ran is not None, "a tree's cache is only used in a pass"
    return ran


class _LookUp:
    """Wraps `AttentionInterface.get_interface` only while some thread runs a pass.

    Other threads get the stock functions, and so does torch.compile afterwards.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._stock: Callable[..., Any]

    @contextmanager
    def redirected(self) -> Iterator[None]:
        def get_interface(*args: Any, **kwargs: Any) -> Any:
            return ran.attention if (ran := _running.get()) else self._stock(*args, **kwargs)

        with self._lock:
            if not self._users:
                self._stock = AttentionInterface.get_interface
                AttentionInterface.get_interface = get_interface
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    AttentionInterface.get_interface = self._stock


_LOOK_UP = _LookUp()
