"""The trie's beam search as a decoding method of `generate`."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateBeamEncoderDecoderOutput

from gen_plugins.beam.options import Options
from gen_plugins.errors import InputError
from gen_plugins.hf.common import as_tries, check_room
from gen_plugins.hf.decoder import Decoder
from gen_plugins.hf.driver import run_searches
from gen_plugins.hf.trace import Trace
from gen_plugins.trie.trie import Trie

# The search has these built in, or sets them aside because they would cut items off.
_NOT_CALLED = (
    transformers.ForcedBOSTokenLogitsProcessor,
    transformers.ForcedEOSTokenLogitsProcessor,
    transformers.LogitNormalization,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
)
_KNOWN_CRITERIA = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)
# Each refused option, with the values that leave it off.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "cache_implementation": (None, "dynamic"),
    "guidance_scale": (None, 1),
    "low_memory": (None, False),
    "max_time": (None,),
    "output_attentions": (None, False),
    "output_hidden_states": (None, False),
    "watermarking_config": (None,),
}
_REFUSED_WHEN_SAMPLING: dict[str, tuple[Any, ...]] = {
    "epsilon_cutoff": (None, 0),
    "eta_cutoff": (None, 0),
    "min_p": (None, 0),
    "top_h": (None,),
    "typical_p": (None, 1),
}


class TrieBeamSearch:
    """Pass as `generate(..., num_beams=128, custom_generate=TrieBeamSearch(trie))`.

    Rows for which the trie has no item left hold only padding, and score -inf.
    """

    def __init__(self, trie: Trie | Sequence[Trie]) -> None:
        self._tries = as_tries(trie)

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        config = generation_config
        _refuse_what_cannot_be_honoured(config, stopping_criteria)
        width = max(config.num_beams, config.num_return_sequences)
        decoder = Decoder(model, input_ids, width, config, model_kwargs)
        prompts = decoder.input_ids[::width]
        forced = prompts.shape[1] - input_ids.shape[1]
        options = Options(
            num_beams=width,
            max_new_tokens=stopping_criteria.max_length - prompts.shape[1],
            length_penalty=1.0 if config.length_penalty is None else config.length_penalty,
            renormalize=bool(config.renormalize_logits),
            do_sample=bool(config.do_sample),
            temperature=1.0 if config.temperature is None else config.temperature,
        )
        longest = max(trie.max_length for trie in self._tries) + 1
        check_room(model, "the prompt", prompts.shape[1], min(options.max_new_tokens or 0, longest))
        skipped = _NOT_CALLED + (transformers.TemperatureLogitsWarper,) * options.do_sample
        processors = [each for each in logits_processor if not isinstance(each, skipped)]
        trace = None
        if config.return_dict_in_generate:
            trace = Trace(width, keep_scores=config.output_scores, keep_logits=config.output_logits)
        found = run_searches(decoder, self._tries, config.eos_token_id, options, processors, trace)

        count = config.num_return_sequences
        found = [finishes[:count] for finishes in found]
        pad = -1 if config._pad_token_tensor is None else int(config._pad_token_tensor)
        tails = _table([[finish.tokens for finish in finishes] for finishes in found], count, pad)
        sequences = torch.cat([prompts.repeat_interleave(count, 0), tails.to(prompts.device)], 1)
        if trace is None:
            return sequences
        if forced:
            trace.prepend_forced(config.forced_bos_token_id)
        paths = [
            [path[:forced] + path for path in trace.beam_indices(prompt, finishes)]
            for prompt, finishes in enumerate(found)
        ]
        scores = [[[finish.hit.score] for finish in finishes] for finishes in found]
        seq2seq = model.config.is_encoder_decoder
        return (GenerateBeamEncoderDecoderOutput if seq2seq else GenerateBeamDecoderOnlyOutput)(
            sequences=sequences,
            sequences_scores=_table(scores, count, -torch.inf)[:, 0].to(sequences.device),
            scores=None if trace.scores is None else tuple(trace.scores),
            logits=None if trace.logits is None else tuple(trace.logits),
            beam_indices=_table(paths, count, -1).to(sequences.device),
        )


def _refuse_what_cannot_be_honoured(config: Any, stopping_criteria: Any) -> None:
    options = _REFUSED | (_REFUSED_WHEN_SAMPLING if config.do_sample else {})
    names = [name for name, off in options.items() if getattr(config, name, None) not in off]
    names = names or [type(c).__name__ for c in stopping_criteria if type(c) not in _KNOWN_CRITERIA]
    if names:
        raise InputError(
            f"TrieBeamSearch cannot honour {', '.join(names)}. Leave it out or set it to None, "
            "or use TrieLogitsProcessor"
        )


def _table(groups: Sequence[Sequence[Sequence[float]]], count: int, fill: float) -> Tensor:
    """`count` rows for each group, filled out with `fill`."""
    width = max((len(row) for group in groups for row in group), default=1)
    rows = [row for group in groups for row in (*group, *[()] * (count - len(group)))]
    return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows])
