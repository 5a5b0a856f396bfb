"""Drives one beam search per prompt from the batched steps of a model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from gen_plugins.beam.options import Options
from gen_plugins.beam.search import BeamSearch, Finish
from gen_plugins.hf.common import OverruleWarning, per_prompt
from gen_plugins.hf.decoder import Decoder
from gen_plugins.hf.trace import Trace
from gen_plugins.kernels.device import ops_for, scorer
from gen_plugins.trie.fit import as_eos_ids, check_model
from gen_plugins.trie.trie import Trie

Processor = Callable[[Tensor, Tensor], Tensor]


def run_searches(
    decoder: Decoder,
    tries: list[Trie],
    eos_token_id: Any,
    options: Options,
    processors: Sequence[Processor] = (),
    trace: Trace | None = None,
) -> list[list[Finish]]:
    eos = () if eos_token_id is None else as_eos_ids(eos_token_id)
    tries = per_prompt(tries, len(decoder.widths))
    logits = decoder.start()
    ops, warn, searches = ops_for(logits.device), OverruleWarning(), []
    for trie in tries:
        check_model(trie, eos, logits.shape[1])
        own = options
        if options.do_sample and options.seed is None:  # From torch, so that set_seed holds.
            own = replace(options, seed=int(torch.randint(2**62, ())))
        searches.append(BeamSearch(trie, eos, own, ops))
    while True:
        firsts = [0, *accumulate(decoder.widths)]
        if processors or trace:
            slots = _slots(decoder.widths, options.num_beams, logits.device)
        if trace:
            trace.start_step(logits[slots])
        logprobs = _log_softmax(logits)
        if processors:
            adjusted = logprobs[slots]
            for processor in processors:
                adjusted = processor(decoder.input_ids.to(slots.device)[slots], adjusted)
        parents, tokens = [], []
        for prompt, search in enumerate(searches):
            if not search.width:
                continue
            moves = search.step.score(
                scorer(logprobs[firsts[prompt] :]),
                scorer(adjusted[prompt * options.num_beams :]) if processors else None,
                warn,
            )
            if trace:
                trace.record(prompt, search.step, moves)
            rows, chosen = search.advance(moves)
            parents.append(torch.as_tensor(rows) + firsts[prompt])
            tokens.append(torch.as_tensor(chosen))
        widths = [search.width for search in searches]
        if not any(widths):
            return [search.results() for search in searches]
        del logits, logprobs
        logits = decoder.step(torch.cat(parents), torch.cat(tokens), widths)


def _slots(widths: list[int], num_beams: int, device: torch.device) -> Tensor:
    """The live row behind each of the `num_beams` rows per prompt that `generate` promises.

    Processors rely on that layout. A spare slot repeats a row, and what comes of it is not read.
    """
    counts = torch.tensor(widths)[:, None]
    slots = counts.cumsum(0) - counts + torch.minimum(torch.arange(num_beams), counts - 1)
    return slots.flatten().clip(min=0).to(device)


def _log_softmax(logits: Tensor) -> Tensor:
    if logits.is_cpu and logits.dtype == torch.float32 and logits.is_contiguous():
        return torch.log_softmax(logits, 1, out=logits)  # A fresh tensor costs more than the sums.
    return torch.log_softmax(logits, 1, dtype=torch.float32)
