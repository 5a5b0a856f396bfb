"""The device route: masks from vLLM's own token history, with no bitmask on the host."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gen_plugins.kernels.api import mask_rows
from gen_plugins.kernels.backends import MaskShape, automatic
from gen_plugins.kernels.device import send
from gen_plugins.trie.trie import Trie
from gen_plugins.vllm import wire
from gen_plugins.vllm.compat import LogitsProcessor
from gen_plugins.vllm.worker.device_tries import DeviceTries


class TrieProcessor(LogitsProcessor):
    """Masks each request by its trie. It keeps no node, but walks the request's own tokens.

    So recycled rows, preemption and drafts need no care.
    """

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        """vLLM calls this as it loads the model, and so before it forbids compiling."""
        device = torch.empty(0, device=req_states.device).device
        self._states, self._tries = req_states, DeviceTries.of(vllm_config, device)
        self._tries.serves_masks = True
        self._slots: dict[int, wire.Mask] = {}
        self._most_rows = 1 + vllm_config.num_speculative_tokens
        self._backend = _backend(device, vllm_config.model_config.get_vocab_size())

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        """Any upload happens here, before the forward pass is queued, and not in the sampler."""
        self._slots.pop(req_idx, None)
        if isinstance(mask := wire.received(sampling_params), wire.Mask) and mask.on_device:
            self._slots[req_idx] = mask
            self._tries.get(mask)
        return req_idx in self._slots

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        groups = defaultdict(list)
        for place, slot in enumerate(ctx.idx_mapping_np.tolist()):
            if slot in self._slots:
                groups[self._slots[slot]].append(place)
        if not groups:
            return logits
        found = [self._tries.get(mask) for mask in groups]
        places = send(np.concatenate(list(groups.values())), logits.device)
        rows = self._rows(ctx, places, len(logits))
        width = max(trie.max_length if trie else 0 for trie in found) + 1
        tokens, lengths = self._generated(ctx, rows.clip(min=0).flatten(), width)
        sizes = [len(group) * rows.shape[1] for group in groups.values()]
        parts = (values.split(sizes) for values in (tokens, lengths, rows.flatten()))
        for trie, mask, own, counts, at in zip(found, groups, *parts, strict=True):
            eos = mask.eos_token_ids
            if trie is None:  # Off any trie, so they get EOS, which the front end makes an error.
                trie = Trie.from_sequences([[min(set(range(len(eos) + 1)) - set(eos))]])
                counts = torch.full_like(counts, -1)
            mask_rows(logits, trie, own, counts, eos, rows=at, backend=self._backend)
        return logits

    def _rows(self, ctx: Any, places: Tensor, count: int) -> Tensor:
        """[places, drafts + 1]: the rows of each request, filled out with -1."""
        most = min(self._most_rows, count - len(ctx.idx_mapping_np) + 1)
        if most == 1:
            return places[:, None]
        owners = (ctx.expanded_local_pos == 0).cumsum(0) - 1
        firsts = torch.searchsorted(owners, places)
        rows = firsts[:, None] + torch.arange(most, device=places.device)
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


def _backend(device: torch.device, vocab_size: int) -> str:
    """Checks, and so compiles, the kernels for the sampler's float32 copy of the logits."""
    if device.type == "cpu":  # The route was forced, so run what a GPU would where we can.
        from gen_plugins.kernels.triton_backend import INTERPRETED

        return "triton" if INTERPRETED else "cpu"
    shape = MaskShape.of("trie", torch.float32, vocab_size, vocab_size, by_index=True)
    return automatic(device, shape)
