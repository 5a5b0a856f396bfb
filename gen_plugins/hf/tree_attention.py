"""Makes a transformers model attend over a tree, without changing the model.

Each node is a row of one token. The cache's layers keep the nodes' keys and values in slots beside
one copy of each prompt, and hand the model an empty stand-in. While a pass runs, the model's
look-up of its attention function finds ours, which knows the layer by that stand-in.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.cache_utils import DynamicLayer

from gen_plugins.beam.state import Places
from gen_plugins.kernels.attention.choice import attend
from gen_plugins.kernels.attention.inputs import Layer, Tree
from gen_plugins.kernels.device import send
from gen_plugins.rows.arrays import Array

_READ = ("position_bias", "s_aux", "sinks")
_IRRELEVANT = ("position_ids", "cache_position")


class NotATree(Exception):
    """The model does something that attention over a tree cannot. The message says what."""


class TreePass:
    """One call of the model. The ranges give each prompt's first and end positions."""

    def __init__(
        self, places: Places, paths: Array, slot_count: int, ranges: Array, encoder: Array | None
    ) -> None:
        self.slot_count, self.prompt_length = slot_count, int(ranges[0, 1])
        # What the cache reports. A model that takes its positions from that needs a single level.
        self.seen_length = self.prompt_length + int(places.depths.max()) - 1
        self.layers: dict[int, tuple[Tensor, TreeLayer]] = {}  # By the id of the stand-in.
        self.encoder_keys: set[int] = set()
        self._unread: set[int] = set()
        self._places, self._ranges, self._encoder = places, ranges, encoder
        self._paths = paths[:, : places.depths.max()]
        self._sent: dict[tuple[str, torch.device], Any] = {}

    def slots(self, device: torch.device) -> Tensor:
        if ("slots", device) not in self._sent:
            self._sent["slots", device] = send(self._paths[:, -1].astype(np.int64), device)
        return self._sent["slots", device]

    def _tree(self, kind: str, device: torch.device) -> Tree:
        if (kind, device) not in self._sent:
            ranges, paths = self._ranges, self._paths
            if kind == "cross" and self._encoder is not None:
                ranges, paths = self._encoder, paths[:, :0]
            prompts, depths = self._places.prompts, self._places.depths
            self._sent[kind, device] = Tree.of(prompts, ranges, paths, depths, device)
        return self._sent[kind, device]

    def stand_in(self, layer: "TreeLayer", keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Tensors of the shape that the model expects, which take no memory."""
        keys, values = (new.expand(-1, -1, self.seen_length + 1, -1) for new in (keys, values))
        self.layers[id(keys)] = keys, layer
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
            if isinstance(option, Tensor) and name not in _READ + _IRRELEVANT:
                raise NotATree(f"its attention takes {name}")
        scale = options.get("scaling") or query.shape[3] ** -0.5
        if id(key) in self.layers:
            self._unread.discard(id(key))
            kind, layer = "self", self.layers[id(key)][1].inputs(self.prompt_length, scale)
            if windows := [w for w in (layer.window, options.get("sliding_window")) if w]:
                layer = layer._replace(window=min(windows))
            if (bias := options.get("position_bias")) is not None:  # Of the last position.
                layer = layer._replace(bias=bias[0, :, -1].flip(1))
        elif id(key) in self.encoder_keys:
            kind, layer = "cross", Layer(key, value, key[0], value[0], scale)
        else:
            raise NotATree("it changes its keys between the cache and attention")
        # Where transformers' sdpa takes a cap at all, it drops it.
        if getattr(getattr(module, "config", None), "_attn_implementation", None) != "sdpa":
            layer = layer._replace(softcap=options.get("softcap"))
        layer = layer._replace(sinks=options.get("s_aux", options.get("sinks")))
        layer = layer._replace(dropout=options.get("dropout") or 0.0)
        queries = query[:, :, 0] if query.stride(3) == 1 else query[:, :, 0].contiguous()
        out = queries.new_empty(*queries.shape[:2], layer.values.shape[3])
        attend(queries, layer, self._tree(kind, query.device), out)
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
        if self._unread or not self.layers:
            raise NotATree("its attention is its own, not one of transformers' shared functions")


_running: ContextVar[TreePass | None] = ContextVar("tree_pass", default=None)


def as_now() -> Callable[[], AbstractContextManager[None]]:
    """Returns the way back into the pass that is running, for the replay of a layer."""
    return ran.current if (ran := _running.get()) else nullcontext


class TreeLayer(DynamicLayer):
    """Takes over from a cache layer that holds the prompts."""

    keys: Tensor  # [prompts, key heads, positions, head size], as are the values.
    values: Tensor

    def __init__(self, filled: DynamicLayer) -> None:
        self.__dict__.update(filled.__dict__)
        self.is_sliding = filled.is_sliding
        # [key heads, slots, head size]
        self._nodes = [part[0, :, :0].clone() for part in (self.keys, self.values)]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        ran = _current()
        self._nodes = [
            _stored(old, new, ran) for old, new in zip(self._nodes, (keys, values), strict=True)
        ]
        return ran.stand_in(self, keys, values)

    def inputs(self, prompt_length: int, scale: float) -> Layer:
        return Layer(
            self.keys,
            self.values,
            self._nodes[0],
            self._nodes[1],
            scale,
            dropped=prompt_length - self.keys.shape[2],
            window=self.sliding_window if self.is_sliding else None,
        )

    def get_seq_length(self) -> int:
        return _current().seen_length

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        """The model's mask is not read, so it is kept to one column."""
        return 1, self.get_seq_length()


def _stored(slots: Tensor, new: Tensor, ran: TreePass) -> Tensor:
    """With gradients, `slots` is left as it is: the backward pass may replay an earlier call."""
    heads, held, size = (old := slots).shape
    if held < ran.slot_count:
        slots = old.new_empty(heads, max(ran.slot_count, held * 3 // 2), size)
        slots[:, :held] = old
    store = slots.index_copy if torch.is_grad_enabled() else slots.index_copy_
    return store(1, ran.slots(new.device), new.squeeze(2).transpose(0, 1).to(old.dtype))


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
