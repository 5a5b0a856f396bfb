"""One prompt's score as vLLM's requests and outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array
from gen_plugins.vllm import wire
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.front_end import FrontEnd
from gen_plugins.vllm.frontend.job import TreeJob
from gen_plugins.vllm.frontend.served_score import Candidates, ServedScore
from gen_plugins.vllm.frontend.steps import Answer


class Scores(ServedScore, TreeJob):  # type: ignore[override]  # Its state is in properties.
    """The job of scoring candidates after a prompt. When it is done, `scores()` has the values."""

    def __init__(self, front_end: FrontEnd, candidates: Candidates, prompt: Any) -> None:
        TreeJob.__init__(self, front_end, prompt)
        ServedScore.__init__(self, front_end.engine, candidates)
        if candidates.longest > self.room:
            raise InputError(
                f"the longest candidate has {candidates.longest:,} tokens, and the prompt leaves "
                f"room for {max(self.room, 0):,} within max_model_len"
            )
        metrics.REQUESTS.labels(candidates.constraint.name, "score").inc()

    @property
    def repeats_prompt(self) -> bool:
        return len(self.candidates.parts) > 1 or self.steps is not None

    @property
    def written(self) -> int:
        return sum(part.nodes for part in self.candidates.parts)

    def message(self) -> wire.Score:
        (constraint, options, *_, longest), (ends, nodes) = self.candidates, self.part
        return wire.Score(
            constraint.recipe,
            self.engine.eos_token_ids,
            options,
            may_retry=self.may_retry,
            ends=ends.astype(np.int32).tobytes(),
            nodes=nodes,
            depth=longest - 1,
        )

    def take_arrays(self, arrays: list[Array]) -> None:
        self.take_part(*arrays)

    def take_answers(self, answers: Sequence[Answer]) -> None:
        steps = self.steps
        assert steps is not None
        steps.take(answers)
        if steps.done:
            self.take_part(steps.logprobs())
