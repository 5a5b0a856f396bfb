"""`search`: prompts in, ranked catalog items out."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gen_plugins.beam.boosts import boosted
from gen_plugins.beam.hits import Hit
from gen_plugins.beam.options import Renormalize, SearchOptions
from gen_plugins.beam.sampling import mixed_with_prompt, with_seeds
from gen_plugins.beam.search import Query, warn_if_nothing_fits
from gen_plugins.hf import driver
from gen_plugins.hf.common import as_tries, per_prompt
from gen_plugins.hf.model_inputs import ModelInputs
from gen_plugins.hf.prompts import Prompts
from gen_plugins.hf.waves import Waves
from gen_plugins.trie.bonuses import Boost
from gen_plugins.trie.trie import Trie


def search(
    model: Any,
    trie: Trie | Sequence[Trie],
    input_ids: Tensor | Sequence[Sequence[int]] | None = None,
    *,
    attention_mask: Tensor | Sequence[Sequence[int]] | None = None,
    num_beams: int = 10,
    max_new_tokens: int | None = None,
    length_penalty: float = 1.0,
    renormalize: Renormalize = False,
    score_eos: bool = True,
    do_sample: bool = False,
    temperature: float = 1.0,
    seed: int | Sequence[int] | None = None,
    boost: Boost | Sequence[Boost | None] | None = None,
    max_per_prefix: tuple[int, int] | None = None,
    batch_size: int | None = None,
    progress: bool = False,
    **model_inputs: Any,
) -> list[list[Hit]]:
    """Up to `num_beams` distinct items for each prompt, best first.

    input_ids: [prompts, length], padded on either side, or lists of any lengths.
    model_inputs: the model's other inputs, such as `input_features` or `pixel_values`.
    boost: `{item id: bonus}` or the name of a numeric attribute; or a list, one for each prompt.
    max_per_prefix: `(depth, count)`. At most `count` hits share their first `depth` tokens.
    batch_size: how many prompts run at once. By default, as many as fit a bounded memory.
    Scores are the model's own: of its generation config, only the special tokens are read.
    """
    options = SearchOptions(
        num_beams=num_beams,
        max_new_tokens=max_new_tokens,
        length_penalty=length_penalty,
        renormalize=renormalize,
        score_eos=score_eos,
        do_sample=do_sample,
        temperature=temperature,
        max_per_prefix=max_per_prefix,
    )
    waves = Waves("search", model, input_ids, attention_mask, model_inputs, batch_size)
    queries = _queries(waves.inputs, per_prompt(as_tries(trie), len(waves.inputs)), options, seed)
    waves.check(queries)
    queries = boosted(queries, boost)
    if not queries:
        return []
    warn_if_nothing_fits(queries)
    abilities = waves.abilities()

    def run(model: Any, prompts: Prompts, wave: list[int]) -> list[list[Hit]]:
        found = driver.run_searches(model, prompts, [queries[n] for n in wave], abilities)
        return [[each.hit for each in own] for own in found]

    return waves.run(run, queries, abilities, "Searching" if progress else None)


def _queries(
    inputs: ModelInputs, tries: list[Trie], options: SearchOptions, seed: Any
) -> list[Query]:
    queries = []
    for number, own in enumerate(with_seeds(options, seed, len(inputs))):
        if own.do_sample:
            own = mixed_with_prompt(own, inputs.token_ids(number), inputs.media(number))
        queries.append(Query(tries[number], own))
    return driver.with_torch_seeds(queries)
