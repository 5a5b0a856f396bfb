"""Runs the prompts of `search` or `score` in waves that fit a bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gen_plugins.beam.options import check_count
from gen_plugins.beam.query import Query
from gen_plugins.beam.thinking import Think
from gen_plugins.hf.inputs.arguments import check_generates
from gen_plugins.hf.inputs.in_generate import Result, in_generate
from gen_plugins.hf.inputs.model_inputs import ModelInputs
from gen_plugins.hf.inputs.prompts import Prompts
from gen_plugins.hf.runners import driver
from gen_plugins.hf.runners.capabilities import PROMPT_TOKENS, Capabilities, remembered, self_check
from gen_plugins.hf.runners.footprint import Footprint
from gen_plugins.progress import progress_bar
from gen_plugins.runtime import budget


class Waves:
    def __init__(
        self,
        caller: str,
        model: Any,
        input_ids: Any,
        attention_mask: Any,
        others: dict[str, Any],
        batch_size: int | None,
    ) -> None:
        if batch_size is not None:
            check_count("batch_size", batch_size)
        check_generates(model)
        driver.check_searchable(model)
        self._model, self._size = model, batch_size
        self.think: Think | None = None  # A search sets it, so that its thoughts get room.
        self.inputs = ModelInputs(caller, model, input_ids, attention_mask, others)

    def check(self, queries: list[Query]) -> None:
        for number, query in enumerate(queries):
            self.inputs.check(number, query.limit((0,)) + (self.think.longest if self.think else 0))

    def capabilities(self) -> Capabilities:
        inputs = self.inputs

        def find() -> Capabilities:
            numbers = range(1 if inputs.can_split else len(inputs))
            return in_generate(
                self._model, inputs.batch(numbers, last_tokens=PROMPT_TOKENS), self_check
            )

        return remembered(self._model, inputs.kind, find)

    def run(
        self,
        work: Callable[[Any, Prompts, list[int]], Iterable[Result]],
        queries: list[Query],
        lacks: Capabilities,
        progress: str | None,
        *,
        gradients: bool = False,
    ) -> list[Result]:
        """`work` is given the numbers of a wave's prompts, and returns a result for each."""
        results: dict[int, Result] = {}
        count = len(self.inputs)
        with progress_bar(shown=bool(progress)) as report:
            for wave in self._waves(queries, lacks):
                report(f"{progress}: {len(results):,} of {count:,} prompts", len(results) / count)
                found = in_generate(
                    self._model, self.inputs.batch(wave), work, wave, gradients=gradients
                )
                results.update(zip(wave, found, strict=True))
        return [results[number] for number in range(count)]

    def _waves(self, queries: list[Query], lacks: Capabilities) -> Iterator[list[int]]:
        """The longest prompts go first, so that a lack of memory shows early."""
        model, inputs, size = self._model, self.inputs, self._size
        if not inputs.can_split:
            yield list(range(len(inputs)))
            return
        footprint = Footprint(model, lacks.vocab_size, shares_prompts=not lacks.tree)
        room, lengths, used = budget.wave_bytes(model.device), inputs.lengths, 0
        pads = not lacks.padding
        if model.config.is_encoder_decoder:
            pads = model.main_input_name == "input_ids"

        def size_of(prompt_tokens: int, query: Query) -> int:
            if self.think is None:
                return footprint.of(prompt_tokens, query)
            return self.think.n * footprint.of(prompt_tokens + self.think.longest, query)

        wave: list[int] = []
        for number in sorted(range(len(inputs)), key=lambda n: -lengths[n]):
            longest = lengths[wave[0] if wave else number]
            is_full = len(wave) == size if size else used + size_of(longest, queries[number]) > room
            # Past twice its length, a prompt's padding costs more than another wave does.
            is_too_short = lengths[number] < (longest // 2 - 32 if pads else longest)
            if wave and (is_full or is_too_short):
                yield wave
                wave, used, longest = [], 0, lengths[number]
            wave.append(number)
            used += size_of(longest, queries[number])
        yield wave
