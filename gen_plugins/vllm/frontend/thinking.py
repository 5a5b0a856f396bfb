"""Thinking before a search. Each thought is a sampled request, and a search follows each."""

from collections.abc import Sequence
from typing import Any

from gen_plugins.beam.hits import Found, Hit
from gen_plugins.beam.thinking import Think, merged
from gen_plugins.errors import InputError
from gen_plugins.vllm.frontend.beams import Beams
from gen_plugins.vllm.frontend.job import Job, Request, check_finished


class Thinking(Job):
    """The job of sampling a prompt's thoughts. Its followers are their searches.

    Args:
        beams: The search that would follow the prompt itself. It is copied for each thought.
        seed: For the thoughts.
        with_logprobs: Whether to fill `logprobs`.
    """

    cost, repeats_prompt = 0, True

    def __init__(
        self, beams: Beams, think: Think, seed: int | None, *, with_logprobs: bool = False
    ) -> None:
        super().__init__(beams.front_end, beams.prompt)
        self._beams, self._think, self._with_logprobs = beams, think, with_logprobs
        self.constraint, self.query, self.done = beams.constraint, beams.query, beams.done
        needed = think.longest + beams.query.limit(beams.engine.eos_token_ids)
        if needed > self.room:
            raise InputError(
                f"a thought and the longest item may need {needed:,} tokens, and the prompt leaves "
                f"room for {self.room:,} within max_model_len. Lower max_tokens in think"
            )
        self._seeds = [None] * think.n if seed is None else think.seeds(seed, *self.identity())
        self.followers: list[Beams] = []
        self.thoughts: list[list[int]] = []  # One for each follower.
        self.logprobs: list[list[float]] = []  # The same, with 0 for a token that was added.
        self._sampled = 0
        if not think.max_tokens and not self.done:
            self._add([], [])

    def requests(self) -> list[Request]:
        think = self._think
        return [
            self.request(
                [],
                max_tokens=think.max_tokens,
                temperature=think.temperature,
                seed=seed,
                stop_token_ids=[think.until],
                logprobs=0 if self._with_logprobs else None,
            )
            for seed in self._seeds
        ]

    def advance(self, outputs: Sequence[Any]) -> None:
        check_finished(outputs)
        for (output,) in (each.outputs for each in outputs):
            tokens = list(output.token_ids)
            positions = zip(output.logprobs or (), tokens, strict=False)
            self._add(tokens, [position[token].logprob for position, token in positions])

    def _add(self, sampled: list[int], logprobs: list[float]) -> None:
        self._sampled, self.done = self._sampled + len(sampled), True
        thought = self._think.closed(sampled, self._beams.engine.eos_token_ids)
        if thought not in self.thoughts:
            kept = logprobs[: len(sampled) - (thought[: len(sampled)] != sampled)]
            self.logprobs.append(kept + [0.0] * (len(thought) - len(kept)))
            self.thoughts.append(thought)
            self.followers.append(self._beams.after(thought))

    @property
    def written(self) -> int:
        return self._sampled + sum(beams.written for beams in self.followers)

    def results(self) -> list[Found]:
        return [found for beams in self.followers for found in beams.results()]

    def hits(self) -> list[Hit]:
        each = [beams.hits() for beams in self.followers]
        return merged(list(zip(self.thoughts, each, strict=True)), self.query.options)
