"""The beam search as rounds of one-token requests, one per live beam, online and offline alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from vllm import SamplingParams
from vllm.entrypoints.generate.beam_search.utils import BeamSearchSequence
from vllm.logprobs import Logprob
from vllm.sampling_params import RequestOutputKind

from gen_plugins.beam.options import Options, check_count
from gen_plugins.beam.search import BeamSearch, Finish, Hit
from gen_plugins.errors import InputError
from gen_plugins.trie._walk import CLOSED
from gen_plugins.trie.arrays import Array
from gen_plugins.vllm.trie import metrics
from gen_plugins.vllm.trie.constraint import Constraint
from gen_plugins.vllm.trie.front import Front
from gen_plugins.vllm.trie.routing import has_v2_runner
from gen_plugins.vllm.trie.settings import ANSWERED, KEY, MAX_BEAM_WIDTH
from gen_plugins.vllm.trie.texts import text_after, token_texts


class Interrupted(RuntimeError):
    """The engine did not answer a step. The first argument is vLLM's finish reason."""


@dataclass(frozen=True, eq=False)
class BeamStep:
    """What one beam asks of the sampler. It brings its candidates, so workers need no trie."""

    children: Array
    tokens: Array  # The children's, then each EOS if an item ends here.
    keep: int

    def __deepcopy__(self, _: Any) -> "BeamStep":
        return self

    def wire(self) -> tuple[bytes, int, int]:
        """The fields of `Candidates`."""
        return self.tokens.tobytes(), len(self.tokens) - len(self.children), self.keep


class Beams:
    """One prompt's search. Run its `requests()`, give `advance` their outputs, until `done`."""

    def __init__(self, front: Front, constraint: Constraint, prompt: Any, options: Options) -> None:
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
        self._search = BeamSearch(constraint.trie, front.eos_token_ids, options)
        self._search.remembers_tokens = True
        self._tails: list[list[int]] = [[]] * self._search.width
        self._steps: list[BeamStep] = []
        metrics.REQUESTS.labels(constraint.name, "beam").inc()

    @property
    def done(self) -> bool:
        return not self._search.width

    def requests(self) -> Iterator[tuple[Any, SamplingParams]]:
        for tail, step in zip(self._tails, self.plan(), strict=True):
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

    def plan(self) -> list[BeamStep]:
        step, self._steps = self._search.step, []
        nodes, eos = step.nodes, np.array(step.eos_token_ids, np.int32)
        # Only a row's best `num_beams` children can survive, unless all enter each one's score.
        needs_all = step.options.renormalize or step.options.do_sample
        for node in step.live.tolist():
            children = nodes.walker.children_within(node, CLOSED if needs_all else step.room)
            tokens = nodes.tokens[children]
            if nodes.walker.is_end(node):
                tokens = np.concatenate([tokens, eos])
            spare = 0 if needs_all else max(len(children) - step.options.num_beams, 0)
            self._steps.append(BeamStep(children, tokens, len(tokens) - spare))
        return self._steps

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
        steps = self._steps
        rows = np.repeat(np.arange(len(steps)), [step.keep for step in steps])
        places, values = (np.concatenate(column) for column in zip(*answers, strict=True))
        sizes = np.array([(len(step.children), len(step.tokens)) for step in steps])
        order = np.argsort(rows << 32 | places)
        places, values = places[order], values[order]
        starts = sizes.cumsum(0) - sizes
        keys = rows << 32 | np.concatenate([s.tokens for s in steps])[starts[rows, 1] + places]
        by_key, is_child = np.argsort(keys, kind="stable"), places < sizes[rows, 0]
        children = np.concatenate([s.children for s in steps])[(starts[rows, 0] + places)[is_child]]

        def look_up(rows: Array, tokens: Array) -> Array:
            return values[by_key[np.searchsorted(keys, rows << 32 | tokens, sorter=by_key)]]

        moves = self._search.step.score(look_up, among=(rows[is_child], children))
        parents, tokens = (column.tolist() for column in self._search.advance(moves))
        self._tails = [[*self._tails[p], token] for p, token in zip(parents, tokens, strict=True)]

    def results(self) -> list[Finish]:
        return self._search.results()

    def results_with_logprobs(self) -> list[tuple[Finish, list[dict[int, Logprob]]]]:
        """In vLLM's form. Each position lists the chosen token alone."""
        finishes, results = self.results(), []
        for finish, values in zip(finishes, self._search.token_logprobs(finishes), strict=True):
            texts = token_texts(self._tokenizer, self.prompt_ids, finish.tokens)
            positions = zip(finish.tokens, values, texts, strict=True)
            results.append((finish, [{t: Logprob(v, None, text)} for t, v, text in positions]))
        return results

    def text(self, hit: Hit, *, skip_special_tokens: bool) -> str:
        return text_after(self._tokenizer, self.prompt_ids, hit.token_ids, skip=skip_special_tokens)


def options_of(params: Any) -> Options:
    """Of vLLM's `BeamSearchParams`."""
    return Options(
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
