"""One prompt's beam search as vLLM's requests and outputs."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gen_plugins.beam.hits import Found, Hit
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.sampling import mixed_with_prompt, seeded
from gen_plugins.beam.thinking import Think
from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.boosts import Boost
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.front_end import FrontEnd
from gen_plugins.vllm.frontend.job import Interrupted, TreeJob
from gen_plugins.vllm.frontend.served_search import ServedSearch, with_arguments
from gen_plugins.vllm.frontend.steps import Answer
from gen_plugins.vllm.settings import check_widths


class Beams(ServedSearch, TreeJob):
    """The job of searching after a prompt. When it is done, `hits()` has the result.

    Args:
        think: Given if the search will only be run `after` a thought.
    """

    def __init__(
        self,
        front_end: FrontEnd,
        constrained: wire.Constrained,
        prompt: Any,
        options: SearchOptions,
        boost: Boost | None = None,
        think: Think | None = None,
    ) -> None:
        check_searchable(front_end, options)
        TreeJob.__init__(self, front_end, prompt)
        before = self.prompt_ids + (think.closed([], ()) if think else [])
        if front_end.reasoning.open_block(before, constrained.chat_template_kwargs):
            raise InputError(
                "beam search cannot be constrained inside an open reasoning block. Turn thinking "
                "off, close the block in the prompt, or give a search a think that closes it"
            )
        options = self._fitted(options)
        ServedSearch.__init__(self, front_end.engine, constrained.constraint, options, boost)
        metrics.REQUESTS.labels(self.constraint.name, "beam").inc()

    def _fitted(self, options: SearchOptions) -> SearchOptions:
        """The options, with a limit that fits the model and a seed of this prompt's own."""
        if (left := self.room) < 1:
            raise InputError("the prompt leaves no room for an item within max_model_len")
        options = replace(options, max_new_tokens=min(options.max_new_tokens or left, left))
        # A missing seed is drawn here, so that all ranks have the same.
        return seeded(mixed_with_prompt(options, *self.identity()))

    def after(self, thought: list[int]) -> "Beams":
        """The same search, which must not have begun, after the prompt and these tokens."""
        beams = copy.copy(self)
        beams.prompt_ids = self.prompt_ids + thought
        beams.query = self.query._replace(options=mixed_with_prompt(self.query.options, thought))
        if self.steps is not None:
            beams.start_steps()
        return beams

    @property
    def repeats_prompt(self) -> bool:
        return self.steps is not None

    @property
    def written(self) -> int:
        return sum(int(found.lengths.sum()) for found in self.results())

    def message(self) -> wire.Search:
        recipe, eos = self.constraint.recipe, self.engine.eos_token_ids
        return wire.Search(recipe, eos, self.query.options, self.packed, self.may_retry)

    def take_arrays(self, arrays: list[Array]) -> None:
        self.found, self.done = Found(*arrays), True

    def take_answers(self, answers: Sequence[Answer]) -> None:
        assert self.steps is not None
        self.steps.take(answers)
        if failure := (search := self.steps.search).failure(0):
            raise Interrupted("error", failure)
        if search.done:
            self.found, self.done = search.found(0), True

    def generated(self) -> list[tuple[Hit, list[int]]]:
        """Each hit, with its tokens and any EOS."""
        tokens = [] if self.found is None else self.found.rows(self.found.tokens)
        return list(zip(self.hits(), tokens, strict=True))


def options_of(params: Any, constrained: wire.Constrained) -> SearchOptions:
    """The options of vLLM's `BeamSearchParams`, and of its extra arguments."""
    options = SearchOptions(
        num_beams=params.beam_width,
        max_new_tokens=constrained.limit(params.max_tokens),
        length_penalty=params.length_penalty,
    )
    return with_arguments(options, constrained.search_arguments or {})


def check_searchable(front_end: FrontEnd, options: SearchOptions) -> None:
    check_widths(options)
    if reason := front_end.why_no_search:
        raise InputError(f"beam search cannot be constrained on an engine with {reason}")


def refuse_other_constraints(structured_outputs: Any) -> None:
    """Refuse a constraint on beams that is no trie, which vLLM would ignore or approximate."""
    if structured_outputs is None:
        return
    if structured_outputs.choice is not None:
        raise InputError("beam search cannot keep to these choices: the tokenizer alters one")
    raise InputError(
        "beam search can keep to a trie or a choice, not to JSON, a regex or a grammar. "
        "Sample instead"
    )
