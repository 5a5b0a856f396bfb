"""From the arguments of a search or a score to a job for each prompt, whoever has brought them.

Arguments are checked before any prompt is rendered. So each function here returns, for each
prompt, what makes its job from the rendered prompt.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from gen_plugins.beam.hits import Hit, warn_if_out_of_nodes
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.sampling import with_seeds
from gen_plugins.beam.thinking import Think
from gen_plugins.errors import InputError
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.boosts import Boost, checked_boosts
from gen_plugins.vllm.catalogs.recipes import Constraint
from gen_plugins.vllm.catalogs.requests import requests_of_each
from gen_plugins.vllm.frontend.beams import Beams, check_searchable
from gen_plugins.vllm.frontend.front_end import FrontEnd
from gen_plugins.vllm.frontend.prompts import Rendered
from gen_plugins.vllm.frontend.scores import Scores
from gen_plugins.vllm.frontend.served_score import Candidates, candidates_of_each
from gen_plugins.vllm.frontend.thinking import Thinking

Search = Beams | Thinking


def searches(
    front_end: FrontEnd, given: Mapping[str, Any], prompts: int
) -> list[Callable[[Rendered], Search]]:
    """`given` has the arguments of `gen_plugins.vllm.search`."""
    check_searchable(front_end, options := SearchOptions.among(given))
    encode = partial(front_end.tokenizer.encode, add_special_tokens=False)
    think = Think.of(given["think"], front_end.engine.vocab_size, encode)
    seeded = with_seeds(options, given["seed"], prompts)
    constraints = front_end.resolver.resolve_each(requests_of_each(given["trie"], given, prompts))
    boosts = checked_boosts(given["boost"], constraints, strict=given["strict"])

    def make(
        constraint: Constraint, own: SearchOptions, boost: Boost, rendered: Rendered
    ) -> Search:
        constrained = wire.Constrained(constraint, rendered.chat_template_kwargs)
        beams = Beams(front_end, constrained, rendered.prompt, own, boost, think)
        return beams if think is None else Thinking(beams, think, own.seed)

    return [partial(make, *own) for own in zip(constraints, seeded, boosts, strict=True)]


def scores(
    front_end: FrontEnd, given: Mapping[str, Any], prompts: int
) -> list[Callable[[Rendered], Scores]]:
    """`given` has the arguments of `gen_plugins.vllm.score`."""
    if reason := front_end.why_no_search:
        raise InputError(f"items cannot be scored on an engine with {reason}")

    def make(candidates: Candidates, rendered: Rendered) -> Scores:
        return Scores(front_end, candidates, rendered.prompt)

    each = candidates_of_each(front_end.resolver, front_end.engine, given, prompts)
    return [partial(make, candidates) for candidates in each]


def hits_of(done: Sequence[Search]) -> list[list[Hit]]:
    """For a caller in Python, who is warned if `max_nodes` has ended a search."""
    warn_if_out_of_nodes([found for search in done for found in search.results()])
    return [search.hits() for search in done]
