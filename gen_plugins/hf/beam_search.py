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
from gen_plugins.hf.inputs.generation_fields import processors_to_call, refuse_unsupported
from gen_plugins.hf.inputs.model_inputs import as_bytes
from gen_plugins.hf.inputs.prompts import PromptBatch, is_padded_on, with_padding_on
from gen_plugins.hf.model import check_lengths, check_searchable, in_eval_mode, tries_of
from gen_plugins.hf.plan import choose_plan, remembered, self_check
from gen_plugins.hf.runners.tree import why_inputs_miss_the_tree
from gen_plugins.hf.runners.whole_rows import WholeRows
from gen_plugins.hf.search import run_searches, seeds_of, with_seeds
from gen_plugins.runtime.search import run_search
from gen_plugins.trie.bonuses import Boost
from gen_plugins.trie.trie import Trie


class TrieBeamSearch:
    """The trie's beam search as `generate`'s decoding method, given as `custom_generate`.

    `generate` supplies the width, the lengths, sampling and any logits processors. Rows for which
    the trie has no item left hold only padding, and score -inf.

    Args:
        trie: The catalog, or a list with one for each prompt.
        score_eos, renormalize, seed, boost, max_per_prefix, beam_widths, exact, max_nodes: The
            options of `search` that `generate` has no name for.

    Raises:
        GenPluginsError: For a bad option and, within `generate`, for one of its own that the
            search cannot honour, or a trie that does not fit the model.

    Example:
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
        score_eos: bool = True,
        renormalize: Renormalize = False,
        seed: int | Sequence[int] | None = None,
        boost: Boost | Sequence[Boost | None] | None = None,
        max_per_prefix: tuple[int, int] | None = None,
        beam_widths: Sequence[int] | None = None,
        exact: bool = False,
        max_nodes: int | None = None,
    ) -> None:
        self._request = Request.of(locals() | {"num_beams": 1})
        self._tries = tries_of(trie, len(trie) if isinstance(trie, list | tuple) else 1)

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
        config = generation_config
        refuse_unsupported(config, stopping_criteria)
        check_searchable(model)
        width = max(config.num_beams, config.num_return_sequences)
        prompts = PromptBatch.of(model, input_ids, width, config, model_kwargs)
        given = prompts.input_ids[:: prompts.copies]
        queries = self._queries(
            prompts, inputs_tensor, stopping_criteria.max_length - given.shape[1]
        )
        prompts = _with_encoder_padded_on_the_right(model, prompts, inputs_tensor)
        answers = np.array([query.limit((0,)) for query in queries])
        check_lengths(model, prompts.lengths(), answers)
        warn_if_nothing_fits(queries)

        whole_rows, detailed = None, config.return_dict_in_generate
        keep = {"keep_scores": config.output_scores, "keep_logits": config.output_logits}
        keep = {name: bool(detailed and wanted) for name, wanted in keep.items()}
        if (processors := processors_to_call(config, logits_processor)) or any(keep.values()):
            self._check_rows(width)
            whole_rows = WholeRows(_padding_first(prompts), width, processors, **keep)
        no_tree = why_inputs_miss_the_tree(prompts)
        kind = frozenset(prompts.kwargs), no_tree, prompts.has_history, prompts.copies
        plan = choose_plan(
            model,
            remembered(model, kind, lambda: self_check(model, prompts)),
            queries,
            prompts.mask.shape[1] + int(answers.max()),
            can_split=prompts.can_split,
            sees_every_logit=whole_rows is not None,
        )
        with in_eval_mode(model):
            run = run_search if whole_rows is None else whole_rows.run_search
            found = list(
                map(run_searches(model, prompts, queries, plan, run).found, range(len(prompts)))
            )
        warn_if_out_of_nodes(found)
        return _output(model, config, given, given.shape[1] - input_ids.shape[1], found, whole_rows)

    def _check_rows(self, rows: int) -> None:
        """Processors and per-step outputs have `num_beams` rows a prompt, all of one length."""
        options = self._request.options
        if options.exact or max(options.widths) > rows:
            option = "exact" if options.exact else "beam_widths over num_beams"
            raise InputError(
                f"{option} cannot be combined with logits processors, output_scores or "
                "output_logits"
            )

    def _queries(self, prompts: PromptBatch, inputs: Tensor | None, limit: int) -> list[Query]:
        config, options = prompts.config, self._request.options
        options = replace(
            options,
            num_beams=max(config.num_beams, config.num_return_sequences),
            max_new_tokens=limit,
            length_penalty=1.0 if config.length_penalty is None else config.length_penalty,
            renormalize=options.renormalize or bool(config.renormalize_logits),
            do_sample=bool(config.do_sample),
            temperature=1.0 if config.temperature is None else config.temperature,
        )
        queries = replace(self._request, options=options).queries(
            tries_of(self._tries, len(prompts))
        )
        rows = prompts.input_ids[:: prompts.copies] if inputs is None else inputs
        mask = prompts.kwargs.get("attention_mask")

        def content(number: int) -> tuple[list[int], list[bytes]]:
            row = rows[number]
            if mask is not None and mask.shape[1] == len(row):
                row = row[mask[number * prompts.copies].to(row.device) != 0]
            return ([], [as_bytes(row)]) if row.is_floating_point() else (row.tolist(), [])

        return with_seeds(queries, seeds_of(queries), content) if options.do_sample else queries


def _with_encoder_padded_on_the_right(model: Any, prompts: PromptBatch, inputs: Any) -> PromptBatch:
    """Run the encoder again if the padding was on the left, since it counted that as positions."""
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


def _padding_first(prompts: PromptBatch) -> Tensor:
    """The prompts as processors should see them: what is generated follows their last token."""
    ids, mask = prompts.input_ids[:: prompts.copies], prompts.mask[:: prompts.copies]
    if ids.shape != mask.shape:
        return ids
    return ids.gather(1, (mask != 0).int().argsort(dim=1, stable=True).to(ids.device))


def _output(
    model: Any,
    config: Any,
    prompts: Tensor,
    forced: int,
    found: list[Found],
    steps: WholeRows | None,
) -> Any:
    """Lay the hits out as `generate` does. `forced` is 1 if the prompts end with a forced BOS."""
    count, width = config.num_return_sequences, max(config.num_beams, config.num_return_sequences)
    pad = -1 if config._pad_token_tensor is None else int(config._pad_token_tensor)
    tails = _table([own.rows(own.tokens)[:count] for own in found], count, pad)
    sequences = torch.cat([prompts.repeat_interleave(count, 0), tails.to(prompts.device)], 1)
    if not config.return_dict_in_generate:
        return sequences
    if forced and steps is not None:
        steps.prepend_forced(int(prompts[0, -1]))
    paths = [
        [
            [prompt * width] * forced + row
            for row in own.rows(prompt * width + own.beam_ranks)[:count]
        ]
        for prompt, own in enumerate(found)
    ]
    scores = [own.scores[:count, np.newaxis].tolist() for own in found]
    seq2seq = model.config.is_encoder_decoder
    return (GenerateBeamEncoderDecoderOutput if seq2seq else GenerateBeamDecoderOnlyOutput)(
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
