"""Makes a transformers model attend over a tree, without changing the model.

Each node is a row of one token. The cache's layers keep the nodes' keys and values in slots beside
one copy of each prompt, and hand the model an empty stand-in. While a pass runs, the model's
look-up of its attention function finds ours, which knows the layer by that stand-in.
"""

import threading
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from copy import copy
from functools import partial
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

# A cache layer's attention. It takes the model's attention module, the queries as [nodes, heads,
# size], the tree, and options of `Layer`. It returns [nodes, heads, value size].
Attention = Callable[..., Tensor]
# A seam is a function of transformers that a pass replaces: a class or a Python module, and a name
# in it. This maps each seam to our function.
Seams = Mapping[tuple[Any, str], Callable[..., Any]]


class TreePass:
    """One call of the model, which its cache layers and its attention function find by context.

    Args:
        tree_on: Gives the batch's tree on a device. With `True`, it is that of cross-attention.
        slot_count: How many slots each layer needs.
        seen_length: The length that the cache reports. A model that takes its positions from that
            can run only one level at a time.
        encoder_keys: The ids of the key tensors in the cross-attention cache.
        seams: Those of the layers that are not plain attention.
    """

    def __init__(
        self,
        tree_on: Callable[[torch.device, bool], Tree],
        slot_count: int,
        seen_length: int,
        encoder_keys: Container[int] = (),
        seams: Seams | None = None,
    ) -> None:
        self.tree_on, self.slot_count, self.seen_length = tree_on, slot_count, seen_length
        self._encoder_keys = encoder_keys
        self._has_other_layers = bool(seams)
        look_up = {(AttentionInterface, "get_interface"): lambda *_, **__: self.attention}
        self.seams: Seams = {**look_up, **(seams or {})}
        self._layers: dict[int, tuple[Tensor, Attention]] = {}  # By the id of the stand-in.
        self._unread: set[int] = set()

    def stand_in(self, layer: Attention, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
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
        # transformers' sdpa ignores a cap, so the tree must ignore it too.
        is_sdpa = getattr(getattr(module, "config", None), "_attn_implementation", None) == "sdpa"
        ours = {
            "scale": options.get("scaling") or query.shape[3] ** -0.5,
            "softcap": None if is_sdpa else options.get("softcap"),
            "sinks": options.get("s_aux", options.get("sinks")),
            "dropout": options.get("dropout") or 0.0,
        }
        queries, is_cross = _as_rows(query), id(key) in self._encoder_keys
        tree = self.tree_on(query.device, is_cross)
        if is_cross:
            encoder = Layer(key, value, key[0], value[0], **ours)
            return _attended(queries, encoder, tree)[:, None], None
        if id(key) not in self._layers:
            raise Unsupported("it changes its keys between the cache and attention")
        self._unread.discard(id(key))
        if (bias := options.get("position_bias")) is not None:  # Take the last position's.
            ours["bias"] = bias[0, :, -1].flip(1)
        ours["window"] = options.get("sliding_window")
        return self._layers[id(key)][1](module, queries, tree, **ours)[:, None], None

    @contextmanager
    def current(self) -> Iterator[None]:
        """Replace the seams for a while. Other threads still get the stock functions."""
        with _lock:
            for seam in self.seams:
                if not _users[seam]:
                    _stock[seam] = getattr(*seam)
                    setattr(*seam, _switch(seam, _stock[seam]))
                _users[seam] += 1
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)
            with _lock:
                for seam in self.seams:
                    _users[seam] -= 1
                    if not _users[seam]:
                        setattr(*seam, _stock.pop(seam))

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.current():
            yield
        if self._unread or not (self._layers or self._has_other_layers):
            raise Unsupported("its attention is its own, not one of transformers' shared functions")


_running: ContextVar[TreePass | None] = ContextVar("tree_pass", default=None)
_lock = threading.Lock()
_users: Counter[tuple[Any, str]] = Counter()  # How many passes, in all threads, need each seam.
_stock: dict[tuple[Any, str], Callable[..., Any]] = {}


def _switch(seam: tuple[Any, str], stock: Callable[..., Any]) -> Callable[..., Any]:
    def switch(*args: Any, **kwargs: Any) -> Any:
        return (ran.seams.get(seam, stock) if (ran := _running.get()) else stock)(*args, **kwargs)

    return switch


def reenter_pass() -> Callable[[], AbstractContextManager[None]]:
    """A function that enters the pass that is running now, for the later replay of a layer."""
    return ran.current if (ran := _running.get()) else nullcontext


class TreeLayer(DynamicLayer):
    """Takes over from a cache layer that holds the prompts, and keeps the nodes beside them."""

    keys: Tensor  # [prompts, key heads, positions, head size], as are the values.
    values: Tensor
    is_chunked = False  # transformers caches a chunk as it does a window.

    def __init__(self, filled: DynamicLayer) -> None:
        self.__dict__.update(filled.__dict__)
        self.is_sliding = filled.is_sliding
        self.prompt_length = filled.get_seq_length()
        self._dropped = self.prompt_length - self.keys.shape[2]  # By a sliding window.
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
        ran, new = current_pass(), {}
        fresh = _as_rows(keys).to(self.keys.dtype), _as_rows(values).to(self.values.dtype)
        self._nodes = self._nodes.with_room(ran.slot_count)
        if torch.is_grad_enabled():
            self._nodes = self._nodes.after(ran.tree_on(keys.device, False), *fresh)
        else:
            new = {"new_keys": fresh[0], "new_values": fresh[1]}
        return ran.stand_in(partial(self._attend_to, new), keys, values)

    def _attend_to(
        self, new: dict[str, Tensor], module: Any, queries: Tensor, tree: Tree, **options: Any
    ) -> Tensor:
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            queries = _tempered(module, queries, tree.depths + self.prompt_length)
        options |= new | self._reach(options)
        return _attended(queries, self._nodes.beside(self.keys, self.values, **options), tree)

    def _reach(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options of `Layer` that say how far back a node sees."""
        own = self.sliding_window if self.is_sliding else None
        chunk, own = (own, None) if self.is_chunked else (None, own)
        window = min(filter(None, (own, options["window"])), default=None)
        return {"dropped": self._dropped, "window": window, "chunk": chunk}

    def get_seq_length(self) -> int:
        return current_pass().seen_length

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        """The model's mask is not read, so it is kept to one column."""
        return 1, self.get_seq_length()


def _tempered(module: Any, queries: Tensor, lengths: Tensor) -> Tensor:
    """Llama 4 scales all queries by the cache's length. Scale each by its own row's instead."""
    counts = torch.nn.functional.pad(lengths, (0, 1), value=current_pass().seen_length + 1)
    scales = (counts / module.floor_scale).floor().log1p() * module.attn_scale + 1
    return (queries * (scales[:-1] / scales[-1])[:, None, None]).to(queries.dtype)


def _as_rows(tensor: Tensor) -> Tensor:
    """From [nodes, heads, 1, size] to [nodes, heads, size], with the last dimension packed."""
    return tensor[:, :, 0] if tensor.stride(3) == 1 else tensor[:, :, 0].contiguous()


def _attended(queries: Tensor, layer: Layer, tree: Tree) -> Tensor:
    out = queries.new_empty(*queries.shape[:2], layer.values.shape[3])
    attend(queries, layer, tree, out)
    return out


def current_pass() -> TreePass:
    ran = _running.get()
    assert ran is not None, "a tree's cache is only used in a pass"
    return ran
