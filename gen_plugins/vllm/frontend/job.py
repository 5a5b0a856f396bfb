"""One prompt's work as vLLM's requests and outputs, online and offline alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from gen_plugins.errors import GenPluginsError, InputError
from gen_plugins.rows.arrays import Array
from gen_plugins.rows.packed import unpack
from gen_plugins.vllm import wire
from gen_plugins.vllm.compat import BeamSearchSequence, RequestOutputKind, SamplingParams
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.front_end import FrontEnd
from gen_plugins.vllm.frontend.steps import Answer
from gen_plugins.vllm.log import logger

Request = tuple[Any, SamplingParams]  # A rendered prompt, and its parameters.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5  # Seconds. Each pause is twice the one before.


class Interrupted(GenPluginsError, RuntimeError):
    """The engine did not finish a search or a score."""

    def __init__(self, finish_reason: str, cause: str = "") -> None:
        super().__init__(cause or finish_reason)
        self.finish_reason = finish_reason


class Job(ABC):
    """Run its `requests()`, and give `advance` their outputs, until it is `done`.

    Then do the same for each of its `followers`.

    Args:
        prompt: As vLLM's renderer gives it.
    """

    done: bool
    cost: int  # The most tokens that its next request makes the worker run at one go.
    followers: Sequence["Job"] = ()
    # Its owner sets this if other requests share the engine. The worker may then ask for a `pause`,
    # which is the seconds to wait before the next requests.
    may_retry, pause = False, 0.0

    def __init__(self, front_end: FrontEnd, prompt: Any) -> None:
        if prompt["type"] == "embeds":
            raise InputError("a beam search or a score cannot take prompt embeddings")
        self.front_end, self.prompt = front_end, prompt
        self.decoder_prompt = prompt.get("decoder_prompt", prompt)
        self.prompt_ids = list(self.decoder_prompt["prompt_token_ids"])
        forced = front_end.generation_config.get("forced_bos_token_id")
        if prompt["type"] == "enc_dec" and len(self.prompt_ids) == 1 and forced is not None:
            self.prompt_ids.append(forced)

    @abstractmethod
    def requests(self) -> list[Request]:
        """What the engine must run next, all at once."""

    @abstractmethod
    def advance(self, outputs: Sequence[Any]) -> None:
        """Take the `RequestOutput` of each request, in order."""

    @property
    @abstractmethod
    def repeats_prompt(self) -> bool:
        """Whether it takes several requests, which should all find the prompt in one cache."""

    @property
    @abstractmethod
    def written(self) -> int:
        """Its `completion_tokens`, once it and its followers are done."""

    @property
    def room(self) -> int:
        """How many tokens may follow the prompt."""
        return self.front_end.config.model_config.max_model_len - len(self.prompt_ids)

    def identity(self) -> tuple[list[int], list[bytes]]:
        """The tokens and the media that set this prompt's draws apart from another's."""
        source = self.prompt.get("encoder_prompt", self.prompt)
        media = [repr(hashes).encode()] if (hashes := source.get("mm_hashes")) else []
        return source.get("prompt_token_ids", []), media

    def request(self, tail: list[int], **sampling: Any) -> Request:
        """A request for the prompt followed by `tail`."""
        params = SamplingParams(
            detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, skip_clone=True, **sampling
        )
        # vLLM's class carries the cache salt, media and the encoder's input over.
        return BeamSearchSequence(self.prompt, self.prompt_ids + tail, []).get_prompt(), params


def check_finished(outputs: Sequence[Any]) -> None:
    for output in outputs:
        if (reason := output.outputs[0].finish_reason) in ("abort", "error"):
            raise Interrupted(reason)


class TreeJob(Job):
    """A search or a score. It is offered to the worker whole, and otherwise runs as `steps`."""

    steps: Any
    nodes = passes = 0  # How many tokens the model has run after the prompt, in how many passes.
    _has_stepped = False

    @abstractmethod
    def message(self) -> wire.Search:
        """What the worker is asked for."""

    @abstractmethod
    def take_arrays(self, arrays: list[Array]) -> None:
        """Take the worker's result."""

    @abstractmethod
    def take_answers(self, answers: Sequence[Answer]) -> None:
        """Take the answers to `steps.questions()`."""

    @abstractmethod
    def take_steps(self, reason: str) -> None:
        """Go on as steps, or raise if that is ruled out. `reason` is why the worker cannot."""

    def requests(self) -> list[Request]:
        asked: list[tuple[list[int], wire.Search | wire.BeamStep]]
        if self.steps is None:
            asked = [([], self.message())]
        else:
            asked = [(tail, wire.BeamStep(*own)) for tail, own in self.steps.questions()]
            metrics.STEPPED.inc(not self._has_stepped)
            self._has_stepped = True
            if count := sum(bool(tail) for tail, _ in asked):
                self.nodes, self.passes = self.nodes + count, self.passes + 1
        requests = []
        for tail, ours in asked:
            requests.append(self.request(tail, max_tokens=1, temperature=0.0, flat_logprobs=True))
            wire.attach(requests[-1][1], ours)
        return requests

    def advance(self, outputs: Sequence[Any]) -> None:
        check_finished(outputs)
        if self.steps is None:
            self._take_result(wire.SearchResult.of(outputs[0]))
            return
        tables = [output.outputs[0].logprobs for output in outputs]
        if not all(table and table.token_ids[0] == wire.ANSWERED for table in tables):
            raise Interrupted("error", "this model's sampler cannot score a trie's beams")
        self.take_answers([(table.token_ids[1:], table.logprobs[1:]) for table in tables])

    def _take_result(self, result: wire.SearchResult | None) -> None:
        """Whatever one worker answers, the next search is offered to the workers again."""
        is_busy = result is not None and result.busy
        self.pause = min(2 * self.pause or _FIRST_PAUSE, _LONGEST_PAUSE) if is_busy else 0.0
        if result is None:
            _warn_once(
                "A search came back without a result, so it runs as steps. See the worker's log"
            )
            self.take_steps("the worker does not run searches")
        elif result.declined:
            self.take_steps(result.declined)
        elif result.failed:
            raise Interrupted("error", result.failed)
        elif not is_busy:
            self.nodes, self.passes = self.nodes + result.nodes, self.passes + result.passes
            self.take_arrays(unpack(result.arrays))


@lru_cache
def _warn_once(message: str) -> None:
    logger.warning(message)
