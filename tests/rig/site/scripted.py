"""Makes any model say given tokens: `--logits-processors scripted:Scripted`.

A request lists them in `vllm_xargs` as `script`. Its logprobs stay the model's own.
"""

import torch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


class Scripted(LogitsProcessor):
    def __init__(self, vllm_config, req_states):
        self.scripts = {}

    def add_request(self, req_idx, sampling_params):
        script = (sampling_params.extra_args or {}).get("script", [])
        self.scripts[req_idx] = iter(script)
        return bool(script)

    def apply(self, logits, ctx):
        for row, slot in zip(logits, ctx.expanded_idx_mapping.tolist(), strict=True):
            if (token_id := next(self.scripts.get(slot, iter(())), None)) is not None:
                row.fill_(-torch.inf)[int(token_id)] = 0
        return logits
