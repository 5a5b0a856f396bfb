"""The trie's beam search as a decoding method of `generate`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateBeamEncoderDecoderOutput

from gen_plugins.beam.hits import Found, warn_if_out_of_nodes
from gen_plugins.beam.options import Renormalize
from gen_plugins.beam.query import Query, warn_if_nothing_fits
from gen_plugins.beam.request import Request
from gen_plugins.errors import InputError
from gen_plugins.hf.inputs.adapters import adapters_taken_over, using_adapters
from gen_plugins.hf.inputs.generate import GenerateCall
from gen_plugins.hf.inputs.generation_fields import processors_to_call, refuse_unsupported
from gen_plugins.hf.inputs.prompts import PromptBatch, is_padded_on, with_padding_on
from gen_plugins.hf.inputs.texts import as_tokenizer
from gen_plugins.hf.model import (
    check_lengths,
    check_searchable,
    check_tries,
    in_eval_mode,
    uncompiled,
)
from gen_plugins.hf.plan import choose_plan, remembered, self_check
from gen_plugins.hf.runners.tree import why_inputs_miss_the_tree
from gen_plugins.hf.runners.whole_rows import WholeRows
from gen_plugins.hf.search import run_searches
from gen_plugins.runtime.calls import as_bytes, seeds_of, tries_of, with_seeds
from gen_plugins.runtime.search import run_search
from gen_plugins.trie.bonuses import Boost
from gen_plugins.trie.trie import Trie


class TrieBeamSearch:
    """The trie's beam search as `generate`'s decoding method, given as `custom_generate`.

    `generate` supplies the width, the lengths, sampling and any logits processors. Unless they are
    set, the length covers the longest item and `length_penalty` is 0. `max_new_tokens` counts a
    forced BOS. A row ends with EOS, unless `score_eos=False` or the length is reached. Rows for
    which the trie has no item left hold only padding, and score -inf.

    The other arguments are the options of `search` that `generate` has no name for.

    Args:
        trie: The catalog, or a list with one for each prompt.
        tokenizer: The model's, or its name. The trie is checked against it.

    Raises:
        GenPluginsError: For a bad option and, within `generate`, for one of its own that the
            search cannot honour, or a trie that does not fit the model.

    Examples:
        >>> from transformers import AutoModelForCausalLM, AutoTokenizer
        >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> method = TrieBeamSearch(Trie.from_strings(["Paris", "Rome"], tokenizer, prefix=" "))
        >>> inputs = tokenizer("The capital of France is", return_tensors="pt")
        >>> rows = model.generate(**inputs, num_beams=2, max_new_tokens=2, custom_generate=method)
        >>> tokenizer.decode(rows[0], skip_special_tokens=True)
        'The capital of France is Paris'
    """

    def __init__(
        self,
        trie: Trie | Sequence[Trie],
        *,
        score_eos: bool | None = None,
        renormalize: Renormalize = False,
        seed: int | Sequence[int] | None = None,
        boost: Boost | Sequence[Boost | None] | None = None,
        max_per_prefix: tuple[int, int] | None = None,
        beam_widths: Sequence[int] | None = None,
        exact: bool = False,
        max_nodes: int | None = None,
        tokenizer: Any = None,
    ) -> None:
        self._request = Request.of(locals() | {"num_beams": 1})
        self._tries = tries_of(trie, len(trie) if isinstance(trie, list | tuple) else 1)
        self._tokenizer = as_tokenizer(tokenizer)

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        *,
        inputs_tensor: Tensor | None = None,
        **model_kwargs: Any,
    ) -> Any:
        with adapters_taken_over(model) as adapters:
            refuse_unsupported(generation_config, stopping_criteria)
            check_searchable(model)
            check_tries(model, self._tries, self._tokenizer)
            prompts = PromptBatch.of(model, input_ids, generation_config, model_kwargs, adapters)
            if (call := GenerateCall.running()) is None:
                raise InputError("TrieBeamSearch must be given to generate, as custom_generate")
            queries = self._queries(prompts, inputs_tensor, stopping_criteria.max_length, call)
            steps = _whole_rows(prompts, queries, logits_processor)
            with in_eval_mode(model), uncompiled(model), using_adapters(prompts.adapters):
                if call.keywords.get("encoder_outputs") is None:
                    prompts = _with_encoder_checked(model, prompts, inputs_tensor)
                found = _search(model, prompts, queries, steps)
        return _output(prompts, input_ids.shape[1], queries, found, steps)

    def _queries(
        self, prompts: PromptBatch, inputs: Tensor | None, max_length: int, call: GenerateCall
    ) -> list[Query]:
        config, options = prompts.config, self._request.options
        is_unlimited = call.has_default_length and max_length == config.max_length
        options = replace(
            options,
            num_beams=max(config.num_beams, config.num_return_sequences),
            max_new_tokens=None if is_unlimited else max_length - prompts.input_ids.shape[1],
            length_penalty=call.length_penalty() or 0.0,
            renormalize=options.renormalize or bool(config.renormalize_logits),
            do_sample=bool(config.do_sample),
            temperature=1.0 if config.temperature is None else config.temperature,
        )
        tries = tries_of(self._tries, len(prompts))
        queries = replace(self._request, options=options).queries(tries)
        rows = prompts.input_ids[:: prompts.copies] if inputs is None else inputs
        mask = prompts.kwargs.get("attention_mask")

        def content(number: int) -> tuple[list[int], list[bytes]]:
            row = rows[number]
            if mask is not None and mask.shape[1] == len(row):
                row = row[mask[number * prompts.copies].to(row.device) != 0]
            return ([], [as_bytes(row)]) if row.is_floating_point() else (row.tolist(), [])

        return with_seeds(queries, seeds_of(queries), content) if options.do_sample else queries


def _search(
    model: Any, prompts: PromptBatch, queries: list[Query], steps: WholeRows | None
) -> list[Found]:
    answers = np.array([query.longest_answer for query in queries])
    check_lengths(model, prompts.lengths(), answers)
    warn_if_nothing_fits(queries)
    no_tree = why_inputs_miss_the_tree(prompts)
    kind = frozenset(prompts.kwargs), no_tree, prompts.has_history, prompts.copies
    plan = remembered(model, kind, lambda: self_check(model, prompts))
    positions = prompts.mask.shape[1] + int(answers.max())
    plan = choose_plan(model, plan, queries, positions, sees_every_logit=steps is not None)
    done = run_searches(model, prompts, queries, plan, steps.run_search if steps else run_search)
    warn_if_out_of_nodes(found := list(map(done.found, range(len(prompts)))))
    return found


def _whole_rows(prompts: PromptBatch, queries: list[Query], given: Any) -> WholeRows | None:
    """What runs the search if it has logits processors or per-step outputs."""
    config, options = prompts.config, queries[0].options
    keep = {"keep_scores": config.output_scores, "keep_logits": config.output_logits}
    keep = {name: bool(config.return_dict_in_generate and wanted) for name, wanted in keep.items()}
    if not (processors := processors_to_call(config, given)) and not any(keep.values()):
        return None
    if options.exact or any(max(query.widths) > options.num_beams for query in queries):
        wider = "beam_widths over num_beams, or sampling ids that have several sequences,"
        raise InputError(
            f"{'exact' if options.exact else wider} cannot be combined with logits processors, "
            "output_scores or output_logits, which need num_beams rows of one length"
        )
    # Processors expect what is generated to follow each prompt's last token.
    ids, mask = prompts.input_ids[:: prompts.copies], prompts.mask[:: prompts.copies]
    if ids.shape == mask.shape:
        ids = ids.gather(1, (mask != 0).int().argsort(dim=1, stable=True).to(ids.device))
    return WholeRows(ids, options.num_beams, config.min_length or 0, processors, **keep)


def _with_encoder_checked(model: Any, prompts: PromptBatch, inputs: Any) -> PromptBatch:
    """Run the encoder again if the padding was on the left, since it counted that as positions."""
    if model.config.model_type == "whisper" and len(inputs) > 1 and inputs[0].equal(inputs[1]):
        raise InputError(
            "for num_return_sequences, Whisper's generate repeats the audio, so every row would "
            "get the best item. Use search"
        )
    mask = prompts.kwargs.get("attention_mask")
    if not prompts.seq2seq or mask is None or inputs is None or is_padded_on("right", mask):
        return prompts
    if inputs.shape[:2] != mask.shape or model.main_input_name != "input_ids":
        return prompts
    inputs, mask = (with_padding_on("right", batch, mask) for batch in (inputs, mask))
    name = "inputs_embeds" if inputs.is_floating_point() else "input_ids"
    encoded = model.get_encoder()(**{name: inputs}, attention_mask=mask, return_dict=True)
    changes = {"encoder_outputs": encoded, "attention_mask": mask}
    return replace(prompts, kwargs=prompts.kwargs | changes)


def _output(
    batch: PromptBatch,
    length: int,
    queries: list[Query],
    found: list[Found],
    steps: WholeRows | None,
) -> Any:
    """Lay the hits out as `generate` does. `length` is the prompts', without a forced BOS."""
    config, eos, prompts = batch.config, batch.eos_token_ids, batch.input_ids[:: batch.copies]
    count, width = config.num_return_sequences, queries[0].options.num_beams
    pad = -1 if config._pad_token_tensor is None else int(config._pad_token_tensor)
    rows = [own.generated(query, eos)[:count] for own, query in zip(found, queries, strict=True)]
    tails = _table(rows, count, pad).to(prompts.device)
    sequences = torch.cat([prompts.repeat_interleave(count, 0), tails], 1)
    if not config.return_dict_in_generate:
        return sequences
    paths = [own.rows(n * width + own.beam_ranks)[:count] for n, own in enumerate(found)]
    # `compute_transition_scores` needs a step for each token, even for one that was not scored.
    scored = max((len(path) for own in paths for path in own), default=tails.shape[1])
    if scored < tails.shape[1]:
        paths = [[path + path[-1:] * (len(path) == scored) for path in own] for own in paths]
        if steps is not None:
            steps.insert_certain(scored, eos[0])
    if length < prompts.shape[1]:
        paths = [[[n * width, *path] for path in own] for n, own in enumerate(paths)]
        if steps is not None:
            steps.insert_certain(0, int(prompts[0, -1]))
    scores = [own.scores[:count, np.newaxis].tolist() for own in found]
    return (GenerateBeamEncoderDecoderOutput if batch.seq2seq else GenerateBeamDecoderOnlyOutput)(
        sequences=sequences,
        sequences_scores=_table(scores, count, -torch.inf)[:, 0].to(sequences.device),
        scores=None if steps is None or steps.scores is None else tuple(steps.scores),
        logits=None if steps is None or steps.logits is None else tuple(steps.logits),
        beam_indices=_table(paths, count, -1).to(sequences.device),
    )


def _table(groups: Sequence[Sequence[Sequence[float]]], count: int, fill: float) -> Tensor:
    """`count` rows for each group, filled out with `fill`."""
    width = max((len(row) for group in groups for row in group), default=1)
    rows = [row for group in groups for row in (*group, *[()] * (count - len(group)))]
    return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows])
