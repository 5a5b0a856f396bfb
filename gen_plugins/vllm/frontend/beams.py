"""One prompt's beam search, online and offline alike.

It is one request, which the worker searches after the prompt. Where the worker cannot, it is
rounds of one-token requests: see `beam_steps.py`.
"""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vllm import SamplingParams
from vllm.entrypoints.generate.beam_search.utils import BeamSearchSequence
from vllm.sampling_params import RequestOutputKind

from gen_plugins.beam.hits import Finish, Hit
from gen_plugins.beam.options import SearchOptions, check_count
from gen_plugins.beam.sampling import mixed_with_prompt
from gen_plugins.beam.search import Query
from gen_plugins.errors import GenPluginsError, InputError
from gen_plugins.patterns.pattern import NOT_FOR_BEAMS
from gen_plugins.serving.boosts import packed
from gen_plugins.serving.limits import MAX_BEAM_WIDTH
from gen_plugins.trie.bonuses import bonuses_of
from gen_plugins.trie.walk import Walk
from gen_plugins.vllm import obstacles, wire
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.beam_steps import BeamSteps
from gen_plugins.vllm.frontend.beam_text import text_after
from gen_plugins.vllm.frontend.front_end import FrontEnd


class Interrupted(GenPluginsError, RuntimeError):
    """The engine did not finish a search."""

    def __init__(self, finish_reason: str, cause: str = "") -> None:
        super().__init__(cause or finish_reason)
        self.finish_reason = finish_reason


class Beams:
    """Run its `requests()`, and give `advance` their outputs, until it is `done`."""

    def __init__(
        self,
        front_end: FrontEnd,
        constrained: wire.Constrained,
        prompt: Any,
        options: SearchOptions,
        boost: Any = None,
    ) -> None:
        check_searchable(front_end, options.num_beams)
        if constrained.constraint.matcher is not None:
            raise InputError(NOT_FOR_BEAMS)
        if prompt["type"] == "embeds":
            raise InputError("beam search cannot take prompt embeddings")
        self._front_end, self._constraint = front_end, constrained.constraint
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
        trie, options = self._constraint.trie, self._own(options)
        bonuses = bonuses_of(trie, boost, options.max_new_tokens)
        self.query = Query(trie, options, bonuses)
        self._bonuses = None if bonuses is None else packed(bonuses, boost, self._constraint)
        self.finishes: list[Finish] = []
        self.done = self.query.no_item_fits() is not None
        self._steps: BeamSteps | None = None
        # The most tokens that the worker runs for it at one go. As steps, it holds no one up.
        self.cost = self.query.most_nodes(front_end.eos_token_ids)
        if not front_end.searches_in_worker:
            self._take_steps("the workers do not run searches")
        elif self.cost > (most := front_end.settings.search_tokens):
            self._take_steps(f"it may run {self.cost:,} tokens, and search_tokens is {most:,}")
        elif bonuses is not None and self._bonuses is None:
            self._take_steps("its bonuses are too large to send")
        metrics.REQUESTS.labels(self._constraint.name, "beam").inc()

    def _own(self, options: SearchOptions) -> SearchOptions:
        left = self._front_end.config.model_config.max_model_len - len(self.prompt_ids)
        if left < 1:
            raise InputError("the prompt leaves no room for an item within max_model_len")
        options = replace(options, max_new_tokens=min(options.max_new_tokens or left, left))
        if options.do_sample and options.seed is None:  # Here, so that all ranks have the same.
            return replace(options, seed=secrets.randbits(63))
        source = self.prompt.get("encoder_prompt", self.prompt)
        media = [repr(hashes).encode()] if (hashes := source.get("mm_hashes")) else []
        return mixed_with_prompt(options, source.get("prompt_token_ids", []), media)

    def _take_steps(self, reason: str) -> None:
        front_end, width = self._front_end, self.query.options.num_beams
        if front_end.settings.beams == "worker":
            raise InputError(
                f'this search cannot run in the worker, as beams="worker" asks: {reason}'
            )
        queue = getattr(front_end.config.scheduler_config, "max_num_queued_reqs", None)
        if queue is not None and min(width, len(self.query.trie)) > queue:
            raise InputError(
                f"{width:,} beams would be as many requests, and --max-num-queued-reqs is {queue:,}"
            )
        vocab_size = front_end.config.model_config.get_vocab_size()
        self._steps, self.cost = BeamSteps(self.query, front_end.eos_token_ids, vocab_size), 0
        metrics.STEPPED.inc()

    @property
    def takes_steps(self) -> bool:
        return self._steps is not None

    def requests(self) -> list[tuple[Any, SamplingParams]]:
        if self._steps is not None:
            return [self._request(tail, step) for tail, step in self._steps.plan()]
        eos, options = self._front_end.eos_token_ids, self.query.options
        return [
            self._request([], wire.Search(self._constraint.recipe, eos, options, self._bonuses))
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
        if self._steps is None:
            self._take_result(wire.SearchResult.of(outputs[0]))
            return
        tables = [output.outputs[0].logprobs for output in outputs]
        if not all(table and table.token_ids[0] == wire.ANSWERED for table in tables):
            raise Interrupted("error", "this model's sampler cannot score a trie's beams")
        search = self._steps.take([(table.token_ids[1:], table.logprobs[1:]) for table in tables])
        if failure := search.failure(0):
            raise Interrupted("error", failure)
        if search.done:
            self.finishes, self.done = search.results(0), True

    def _take_result(self, result: wire.SearchResult | None) -> None:
        if result is None:
            self._front_end.searches_in_worker = False
            self._take_steps("the workers do not run searches")
        elif result.declined:
            self._take_steps(result.declined)
        elif result.failed:
            raise Interrupted("error", result.failed)
        else:
            items = Walk(self.query.trie, ()).items([each.node for each in result.finishes])
            for finish, own in zip(result.finishes, items, strict=True):
                finish.hit.items[:] = own
            self.finishes, self.done = result.finishes, True

    def text(self, hit: Hit, *, skip_special_tokens: bool) -> str:
        tokenizer = self._front_end.tokenizer
        return text_after(tokenizer, self.prompt_ids, hit.token_ids, skip=skip_special_tokens)


def options_of(params: Any, constrained: wire.Constrained) -> SearchOptions:
    """Of vLLM's `BeamSearchParams`."""
    return SearchOptions(
        num_beams=params.beam_width,
        max_new_tokens=constrained.limit(params.max_tokens),
        length_penalty=params.length_penalty,
    )


def check_searchable(front_end: FrontEnd, width: int) -> None:
    check_count("the beam width", width, high=MAX_BEAM_WIDTH)
    if obstacle := obstacles.to_any_search(front_end.config):
        raise InputError(f"beam search cannot be constrained on an engine with {obstacle}")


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
