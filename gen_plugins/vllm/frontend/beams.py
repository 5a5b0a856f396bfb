"""One prompt's beam search as vLLM's requests and outputs, online and offline alike."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from gen_plugins.beam.hits import Hit
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.sampling import mixed_with_prompt, seeded
from gen_plugins.errors import GenPluginsError, InputError
from gen_plugins.serving.boosts import checked_boosts
from gen_plugins.serving.searches import ServedSearch, check_widths, with_arguments
from gen_plugins.vllm import wire
from gen_plugins.vllm.compat import BeamSearchSequence, RequestOutputKind, SamplingParams
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.beam_text import text_after
from gen_plugins.vllm.frontend.front_end import FrontEnd
from gen_plugins.vllm.log import logger


class Interrupted(GenPluginsError, RuntimeError):
    """The engine did not finish a search."""

    def __init__(self, finish_reason: str, cause: str = "") -> None:
        super().__init__(cause or finish_reason)
        self.finish_reason = finish_reason


class Beams(ServedSearch):
    """Run its `requests()`, and give `advance` their outputs, until it is `done`.

    Args:
        prompt: As vLLM's renderer gives it.
    """

    def __init__(
        self,
        front_end: FrontEnd,
        constrained: wire.Constrained,
        prompt: Any,
        options: SearchOptions,
        boost: Any = None,
    ) -> None:
        check_searchable(front_end, options)
        if prompt["type"] == "embeds":
            raise InputError("beam search cannot take prompt embeddings")
        self._front_end = front_end
        self.prompt, self.decoder_prompt = prompt, prompt.get("decoder_prompt", prompt)
        self.prompt_ids = list(self.decoder_prompt["prompt_token_ids"])
        if front_end.reasoning.open_block(self.prompt_ids, constrained.chat_template_kwargs):
            raise InputError(
                "beam search cannot be constrained inside an open reasoning block. "
                "Turn thinking off, or close the block in the prompt"
            )
        forced = front_end.generation_config.get("forced_bos_token_id")
        if prompt["type"] == "enc_dec" and len(self.prompt_ids) == 1 and forced is not None:
            self.prompt_ids.append(forced)
        super().__init__(front_end.engine, constrained.constraint, self._fitted(options), boost)
        metrics.REQUESTS.labels(self.constraint.name, "beam").inc()

    def _fitted(self, options: SearchOptions) -> SearchOptions:
        """With a limit that fits the model, and a seed of this prompt's own."""
        left = self._front_end.config.model_config.max_model_len - len(self.prompt_ids)
        if left < 1:
            raise InputError("the prompt leaves no room for an item within max_model_len")
        options = replace(options, max_new_tokens=min(options.max_new_tokens or left, left))
        source = self.prompt.get("encoder_prompt", self.prompt)
        media = [repr(hashes).encode()] if (hashes := source.get("mm_hashes")) else []
        # A missing seed is drawn here, so that all ranks have the same.
        return seeded(mixed_with_prompt(options, source.get("prompt_token_ids", []), media))

    def take_steps(self, reason: str) -> None:
        super().take_steps(reason)
        metrics.STEPPED.inc()

    def requests(self) -> list[tuple[Any, SamplingParams]]:
        if self.steps is not None:
            return [
                self._request(tail, wire.BeamStep(*own)) for tail, own in self.steps.questions()
            ]
        recipe, eos = self.constraint.recipe, self.engine.eos_token_ids
        return [
            self._request([], wire.Search(recipe, eos, self.query.options, self.packed_bonuses))
        ]

    def _request(
        self, tail: list[int], ours: wire.Search | wire.BeamStep
    ) -> tuple[Any, SamplingParams]:
        params = SamplingParams(
            max_tokens=1,
            temperature=0.0,
            detokenize=False,
            flat_logprobs=True,
            output_kind=RequestOutputKind.FINAL_ONLY,
            skip_clone=True,
        )
        wire.attach(params, ours)
        # vLLM's class carries the cache salt, media and the encoder's input over.
        return BeamSearchSequence(self.prompt, self.prompt_ids + tail, []).get_prompt(), params

    def advance(self, outputs: Sequence[Any]) -> None:
        """Take the `RequestOutput` of each request, in order."""
        for output in outputs:
            if (reason := output.outputs[0].finish_reason) in ("abort", "error"):
                raise Interrupted(reason)
        if self.steps is None:
            self._take_result(wire.SearchResult.of(outputs[0]))
            return
        tables, search = [output.outputs[0].logprobs for output in outputs], self.steps.search
        if not all(table and table.token_ids[0] == wire.ANSWERED for table in tables):
            raise Interrupted("error", "this model's sampler cannot score a trie's beams")
        self.steps.take([(table.token_ids[1:], table.logprobs[1:]) for table in tables])
        if failure := search.failure(0):
            raise Interrupted("error", failure)
        if search.done:
            self.found, self.done = search.found(0), True

    def _take_result(self, result: wire.SearchResult | None) -> None:
        """Whatever one worker answers, the next search is offered to the workers again."""
        if result is None:
            _warn_once(
                "A search came back without a result, so it runs as steps. See the worker's log"
            )
            self.take_steps("the worker does not run searches")
        elif result.declined:
            self.take_steps(result.declined)
        elif result.failed:
            raise Interrupted("error", result.failed)
        else:
            self.found, self.done = result.found(), True

    def generated(self) -> list[tuple[Hit, list[int]]]:
        """Each hit, with its tokens and any EOS."""
        tokens = [] if self.found is None else self.found.rows(self.found.tokens)
        return list(zip(self.hits(), tokens, strict=True))

    def text(self, hit: Hit, *, skip_special_tokens: bool) -> str:
        tokenizer = self._front_end.tokenizer
        return text_after(tokenizer, self.prompt_ids, hit.token_ids, skip=skip_special_tokens)


@lru_cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def rules_of(params: Any, constrained: wire.Constrained) -> tuple[SearchOptions, Any]:
    """The options and the boost of vLLM's `BeamSearchParams`, and of its extra arguments."""
    options = SearchOptions(
        num_beams=params.beam_width,
        max_new_tokens=constrained.limit(params.max_tokens),
        length_penalty=params.length_penalty,
    )
    options, boost = with_arguments(options, constrained.search_arguments or {})
    return options, checked_boosts(boost, [constrained.constraint], strict=False)[0]


def check_searchable(front_end: FrontEnd, options: SearchOptions) -> None:
    check_widths(options)
    if reason := front_end.why_no_search:
        raise InputError(f"beam search cannot be constrained on an engine with {reason}")


def refuse_other_constraints(structured_outputs: Any) -> None:
    """For beams that no trie constrains. vLLM would ignore or approximate the constraint."""
    if structured_outputs is None:
        return
    if structured_outputs.choice is not None:
        raise InputError("beam search cannot keep to these choices: the tokenizer alters one")
    raise InputError(
        "beam search can keep to a trie or a choice, not to JSON, a regex or a grammar. "
        "Sample instead"
    )
