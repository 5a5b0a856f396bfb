"""`search`: prompts in, ranked catalog items out."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor
from transformers import GenerationMixin

from gen_plugins.beam.boosts import boosted
from gen_plugins.beam.hits import Hit
from gen_plugins.beam.options import Renormalize, SearchOptions, check_count
from gen_plugins.beam.sampling import mixed_with_prompt, with_seeds
from gen_plugins.beam.search import Query, warn_if_nothing_fits
from gen_plugins.hf import driver, memory
from gen_plugins.hf.abilities import PROMPT_TOKENS, Abilities, remembered, try_out
from gen_plugins.hf.common import as_tries, check_generates, per_prompt
from gen_plugins.hf.model_inputs import ModelInputs
from gen_plugins.hf.prompts import Prompts
from gen_plugins.progress import progress_bar
from gen_plugins.trie.bonuses import Boost
from gen_plugins.trie.trie import Trie

Result = TypeVar("Result")

# `generate` only prepares the encoder, the positions and the cache here. These settings keep a
# model's own defaults from changing that, or from drawing warnings about options that go unused.
_PLAIN = {
    "max_new_tokens": 2,
    "min_length": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "use_cache": True,
    "cache_implementation": "dynamic",
    **dict.fromkeys(["max_length", "min_new_tokens", "stop_strings"]),
    **dict.fromkeys(["early_stopping", "length_penalty", "token_healing"]),
}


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
    if batch_size is not None:
        check_count("batch_size", batch_size)
    check_generates(model)
    driver.check_searchable(model)
    inputs = ModelInputs(model, input_ids, attention_mask, model_inputs)
    queries = _queries(inputs, per_prompt(as_tries(trie), len(inputs)), options, seed)
    queries = boosted(queries, boost)
    if not queries:
        return []
    warn_if_nothing_fits(queries)
    first = inputs.batch(range(1 if inputs.can_split else len(inputs)), last_tokens=PROMPT_TOKENS)
    abilities = remembered(model, inputs.kind, lambda: _in_generate(model, first, try_out))
    hits: dict[int, list[Hit]] = {}
    with progress_bar(shown=progress) as report:
        for wave in _waves(model, inputs, queries, abilities, batch_size):
            report(f"Searching: {len(hits):,} of {len(inputs):,} prompts", len(hits) / len(inputs))
            found = _in_generate(
                model,
                inputs.batch(wave),
                driver.run_searches,
                [queries[n] for n in wave],
                abilities,
            )
            hits.update(zip(wave, ([each.hit for each in own] for own in found), strict=True))
    return [hits[number] for number in range(len(inputs))]


def _queries(
    inputs: ModelInputs, tries: list[Trie], options: SearchOptions, seed: Any
) -> list[Query]:
    queries = []
    for number, own in enumerate(with_seeds(options, seed, len(inputs))):
        if own.do_sample:
            own = mixed_with_prompt(own, inputs.token_ids(number), inputs.media(number))
        queries.append(Query(tries[number], own))
        inputs.check(number, queries[-1].limit((0,)))
    return driver.with_torch_seeds(queries)


def _waves(
    model: Any, inputs: ModelInputs, queries: list[Query], abilities: Abilities, size: int | None
) -> Iterator[list[int]]:
    """The prompts that run together. The longest go first, so that a lack of memory shows early."""
    if not inputs.can_split:
        yield list(range(len(inputs)))
        return
    footprint = memory.Footprint(model, abilities.vocab_size or 0, as_tree=not abilities.tree)
    room, lengths, used = memory.wave_bytes(model.device), inputs.lengths, 0
    pads = not abilities.padding
    if model.config.is_encoder_decoder:
        pads = model.main_input_name == "input_ids"
    wave: list[int] = []
    for number in sorted(range(len(inputs)), key=lambda n: -lengths[n]):
        longest = lengths[wave[0] if wave else number]
        is_full = (
            len(wave) == size if size else used + footprint.of(longest, queries[number]) > room
        )
        # Past twice its length, a prompt's padding costs more than another wave does.
        is_too_short = lengths[number] < (longest // 2 - 32 if pads else longest)
        if wave and (is_full or is_too_short):
            yield wave
            wave, used, longest = [], 0, lengths[number]
        wave.append(number)
        used += footprint.of(longest, queries[number])
    yield wave


class _Finished(Exception):
    """Carries a result out through a `generate` that would go on to read it as tokens."""


def _in_generate(
    model: Any, inputs: dict[str, Any], work: Callable[..., Result], *args: Any
) -> Result:
    """`work(model, prompts, *args)`, once `generate` and whatever wraps it have prepared both."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # Of PEFT.
    is_stock = getattr(type(inner), "generate", None) is GenerationMixin.generate

    def method(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Result:
        result = work(
            model, Prompts.of(model, input_ids, 1, generation_config, model_kwargs), *args
        )
        if is_stock:
            return result
        raise _Finished(result)

    settings = _PLAIN | (
        {"pad_token_id": 0} if model.generation_config.pad_token_id is None else {}
    )
    try:
        return model.generate(**inputs, custom_generate=method, **settings)
    except _Finished as finished:
        return finished.args[0]
