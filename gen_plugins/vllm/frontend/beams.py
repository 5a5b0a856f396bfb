"""The beam search as rounds of one-token requests, one per live beam, online and offline alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from vllm import SamplingParams
from vllm.entrypoints.generate.beam_search.utils import BeamSearchSequence
from vllm.logprobs import Logprob
from vllm.sampling_params import RequestOutputKind

from gen_plugins.beam.hits import Finish, Hit
from gen_plugins.beam.options import SearchOptions, check_count
from gen_plugins.beam.sampling import mixed_with_prompt
from gen_plugins.beam.search import BeamSearch, Query
from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array, starts_of
from gen_plugins.serving.constraint import Constraint
from gen_plugins.trie.trie import catalog_tokens
from gen_plugins.trie.walk import EOS, ONWARD, ROOT
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.beam_text import text_after, token_texts
from gen_plugins.vllm.frontend.mask_route import has_v2_runner
from gen_plugins.vllm.frontend.state import Front
from gen_plugins.vllm.settings import ANSWERED, KEY, MAX_BEAM_WIDTH


class Interrupted(RuntimeError):
    """The engine did not answer a step. The first argument is vLLM's finish reason."""


@dataclass(frozen=True, eq=False)
class BeamStep:
    """What one beam asks of the sampler. It brings its candidates, so workers need no trie."""

    tokens: Array  # Each EOS if an item ends here, then the children's.
    sure: int
    keep: int
    catalog: bytes  # As packed bits, the tokens that the softmax is over. Empty for all.

    def __deepcopy__(self, _: Any) -> "BeamStep":
        return self

    def wire(self) -> tuple[bytes, int, int, bytes]:
        return self.tokens.tobytes(), self.sure, self.keep, self.catalog


class Beams:
    """One prompt's search. Run its `requests()`, give `advance` their outputs, until `done`."""

    def __init__(
        self, front: Front, constraint: Constraint, prompt: Any, options: SearchOptions
    ) -> None:
        check_searchable(front.config, options.num_beams)
        if prompt["type"] == "embeds":
            raise InputError("beam search cannot take prompt embeddings")
        self.prompt, self.decoder_prompt = prompt, prompt.get("decoder_prompt", prompt)
        self.prompt_ids = list(self.decoder_prompt["prompt_token_ids"])
        if front.reasoning.open_thought(self.prompt_ids, constraint.chat_template_kwargs):
            raise InputError(
                "beam search cannot be constrained inside an open reasoning block. "
                "Turn thinking off, or close the block in the prompt"
            )
        forced = front.generation_config.get("forced_bos_token_id")
        if prompt["type"] == "enc_dec" and len(self.prompt_ids) == 1 and forced is not None:
            self.prompt_ids.append(forced)
        room = front.config.model_config.max_model_len - len(self.prompt_ids)
        if room < 1:
            raise InputError("the prompt leaves no room for an item within max_model_len")
        options = replace(options, max_new_tokens=min(options.max_new_tokens or room, room))
        self._tokenizer = front.tokenizer
        media = prompt.get("encoder_prompt", prompt).get("mm_hashes") or ()
        source = prompt.get("encoder_prompt", prompt).get("prompt_token_ids", [])
        options = mixed_with_prompt(options, source, [repr(media).encode()] if media else [])
        self.query = Query(constraint.trie, options)
        self._search = BeamSearch([self.query], front.eos_token_ids)
        self._tails: dict[int, list[int]] = {ROOT: []}
        self._catalog = b""
        if options.renormalize == "catalog":
            used = np.zeros(front.config.model_config.get_vocab_size(), bool)
            used[catalog_tokens(constraint.trie)] = used[list(front.eos_token_ids)] = True
            self._catalog = np.packbits(used).tobytes()
        metrics.REQUESTS.labels(constraint.name, "beam").inc()

    @property
    def done(self) -> bool:
        return self._search.done

    def requests(self) -> Iterator[tuple[Any, SamplingParams]]:
        for tail, step in zip(self._live_tails(), self.plan(), strict=True):
            params = SamplingParams(
                max_tokens=1,
                temperature=0.0,
                detokenize=False,
                flat_logprobs=True,
                output_kind=RequestOutputKind.FINAL_ONLY,
                skip_clone=True,
                extra_args={KEY: step},
            )
            # vLLM's class carries the cache salt, media and the encoder's input over.
            yield BeamSearchSequence(self.prompt, self.prompt_ids + tail, []).get_prompt(), params

    def _live_tails(self) -> list[list[int]]:
        return [self._tails[node] for node in self._search.live.nodes.tolist()]

    def plan(self) -> list[BeamStep]:
        options, moves = self.query.options, self._search.moves(self._search.live)
        starts = starts_of(moves.counts)
        sure, onward = (
            np.add.reduceat(moves.kinds == kind, starts[:-1], dtype=np.int64)
            for kind in (EOS, ONWARD)
        )
        # Only a row's best `num_beams` children can survive, unless all enter each one's score,
        # or some end an item and some go on.
        keep = np.minimum(moves.counts, sure + options.num_beams)
        is_mixed = (onward > 0) & (sure + onward < moves.counts)
        keep = np.where(
            is_mixed | options.over_allowed | bool(options.do_sample), moves.counts, keep
        )
        self._moves, self._keep = moves, keep
        return [
            BeamStep(moves.tokens[first:end], ends, kept, self._catalog)
            for (first, end), ends, kept in zip(
                pairwise(starts.tolist()), sure.tolist(), keep.tolist(), strict=True
            )
        ]

    def advance(self, outputs: Sequence[Any]) -> None:
        """Take the `RequestOutput` of each request, in order."""
        answers = []
        for output in outputs:
            reason, table = output.outputs[0].finish_reason, output.outputs[0].logprobs
            if reason in ("abort", "error"):
                raise Interrupted(reason)
            if not table or table.token_ids[0] != ANSWERED:
                raise Interrupted("error", "this model's sampler cannot score a trie's beams")
            answers.append((table.token_ids[1:], table.logprobs[1:]))
        self.take(answers)

    def take(self, answers: Sequence[tuple[Sequence[int], Sequence[float]]]) -> None:
        """Advance by the places and log-probabilities that each step was answered with."""
        places, scores = (np.concatenate(column) for column in zip(*answers, strict=True))
        places = places + np.repeat(starts_of(self._moves.counts)[:-1], self._keep)
        order, search = np.argsort(places), self._search
        search.advance(search.step(self._moves.take(places[order], self._keep), scores[order]))
        if reason := search.failure(0):
            raise Interrupted("error", reason)
        moved = (column.tolist() for column in search.live[1:4])
        self._tails = {n: [*self._tails[p], token] for n, p, token in zip(*moved, strict=True)}

    def results(self) -> list[Finish]:
        return self._search.results(0)

    def results_with_logprobs(self) -> list[tuple[Finish, list[dict[int, Logprob]]]]:
        """In vLLM's form. Each position lists the chosen token alone."""
        results = []
        for finish in self.results():
            texts = token_texts(self._tokenizer, self.prompt_ids, finish.tokens)
            positions = zip(finish.tokens, finish.logprobs, texts, strict=True)
            results.append((finish, [{t: Logprob(v, None, text)} for t, v, text in positions]))
        return results

    def text(self, hit: Hit, *, skip_special_tokens: bool) -> str:
        return text_after(self._tokenizer, self.prompt_ids, hit.token_ids, skip=skip_special_tokens)


def options_of(params: Any) -> SearchOptions:
    """Of vLLM's `BeamSearchParams`."""
    return SearchOptions(
        num_beams=params.beam_width,
        max_new_tokens=params.max_tokens,
        length_penalty=params.length_penalty,
    )


def check_searchable(config: Any, width: int) -> None:
    check_count("the beam width", width, high=MAX_BEAM_WIDTH)
    obstacles = {
        "speculative decoding": config.speculative_config is not None,
        "batch-sharded sampling": getattr(
            config.parallel_config, "enable_batch_sharded_sampling", 0
        ),
        "vLLM's V1 model runner": not has_v2_runner(config),
    }
    for name, present in obstacles.items():
        if present:
            raise InputError(f"beam search cannot be constrained on an engine with {name}")


def refuse_other_constraints(structured_outputs: Any) -> None:
    """For beams that no trie constrains. vLLM would ignore or approximate the constraint."""
    if structured_outputs is None:
        return
    if structured_outputs.choice is not None:
        raise InputError("beam search cannot keep to these choices: the tokenizer alters one")
    raise InputError(
        "beam search can keep to a trie or a choice, not to JSON, a regex or a grammar"
    )
