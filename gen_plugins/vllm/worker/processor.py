"""The device route: masks from vLLM's own token history, with no bitmask on the host."""

import logging
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from gen_plugins.errors import GenPluginsError
from gen_plugins.kernels.api import mask_rows
from gen_plugins.kernels.backends import automatic
from gen_plugins.kernels.device import send, upload_trie
from gen_plugins.serving.constraint import Tries
from gen_plugins.trie.trie import Trie
from gen_plugins.vllm.settings import KEY

logger = logging.getLogger("vllm.gen_plugins")


class TrieProcessor(LogitsProcessor):
    """A slot holds only which trie is meant. So recycling, preemption and drafts change nothing."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._states, self._tries = req_states, Tries()
        self._slots: dict[int, tuple[bytes, tuple[int, ...]]] = {}
        self._most_rows = 1 + vllm_config.num_speculative_tokens
        self._backend = self._choose_backend(torch.device(req_states.device))

    @staticmethod
    def _choose_backend(device: torch.device) -> str:
        """At start-up, so that the kernels are checked before the first request."""
        if device.type == "cpu":  # The route was forced, so run what a GPU would where we can.
            from gen_plugins.kernels.triton_backend import INTERPRETED

            return "triton" if INTERPRETED else "cpu"
        return automatic(torch.empty(0, device=device).device)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        ours = (sampling_params.extra_args or {}).get(KEY, {})
        self._slots.pop(req_idx, None)
        if "device" in ours:
            self._slots[req_idx] = ours["device"], tuple(ours["eos"])
        return req_idx in self._slots

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        groups = defaultdict(list)
        for place, slot in enumerate(ctx.idx_mapping_np.tolist()):
            if slot in self._slots:
                groups[self._slots[slot]].append(place)
        if not groups:
            return logits
        tries = [self._trie(recipe, eos, logits.device) for recipe, eos in groups]
        places = send(np.concatenate(list(groups.values())), logits.device)
        rows = self._rows(ctx, places, len(logits))
        width = max(trie.max_length for trie, _ in tries) + 1
        tokens, lengths = self._generated(ctx, rows.clip(min=0).flatten(), width)
        sizes = [len(group) * rows.shape[1] for group in groups.values()]
        parts = (values.split(sizes) for values in (tokens, lengths, rows.flatten()))
        for (trie, found), (_, eos), own, counts, at in zip(tries, groups, *parts, strict=True):
            counts = counts if found else torch.full_like(counts, -1)
            mask_rows(logits, trie, own, counts, eos, rows=at, backend=self._backend)
        return logits

    def _trie(self, recipe: bytes, eos: tuple[int, ...], device: torch.device) -> tuple[Trie, bool]:
        """Rows without their trie get EOS at once, which the front end reports as an error."""
        try:
            trie = self._tries.get(recipe)
            upload_trie(trie, device)
            return trie, True
        except (GenPluginsError, torch.OutOfMemoryError) as error:
            logger.error("A request's trie is not at hand: %s", error)
            return Trie.from_sequences([[min(set(range(len(eos) + 1)) - set(eos))]]), False

    def _rows(self, ctx: Any, places: Tensor, count: int) -> Tensor:
        """[places, drafts + 1]: the rows of each request, filled out with -1."""
        most = min(self._most_rows, count - len(ctx.idx_mapping_np) + 1)
        if most == 1:
            return places[:, None]
        owners = (ctx.expanded_local_pos == 0).cumsum(0) - 1
        rows = torch.searchsorted(owners, places)[:, None] + torch.arange(
            most, device=places.device
        )
        is_own = (rows < count) & (owners[rows.clip(max=count - 1)] == places[:, None])
        return torch.where(is_own, rows, -1)

    def _generated(self, ctx: Any, rows: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """What each row has after its prompt: committed tokens, then this step's drafts."""
        history = self._states.all_token_ids.gpu
        slots, last = ctx.expanded_idx_mapping[rows].long(), ctx.pos[rows].long()
        first = self._states.prompt_len.gpu[slots].long()
        positions = first[:, None] + torch.arange(width, device=rows.device)
        committed = history[slots[:, None], positions.clip(max=history.shape[1] - 1)]
        back = last[:, None] - positions
        drafts = ctx.input_ids[(rows[:, None] - back).clip(0, len(ctx.input_ids) - 1)]
        is_draft = back < ctx.expanded_local_pos[rows][:, None]
        return torch.where(is_draft, drafts, committed).long(), (last + 1 - first).clip(max=width)
