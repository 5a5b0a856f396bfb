"""`search`: prompts in, ranked catalog items out."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from gen_plugins.beam.boosts import boosted
from gen_plugins.beam.hits import Found, Hit, warn_if_out_of_nodes
from gen_plugins.beam.options import Renormalize, SearchOptions
from gen_plugins.beam.query import Query, warn_if_nothing_fits
from gen_plugins.beam.sampling import mixed_with_prompt, with_seeds
from gen_plugins.beam.thinking import Think, merged
from gen_plugins.hf.inputs.arguments import as_tries, per_prompt
from gen_plugins.hf.inputs.model_inputs import ModelInputs
from gen_plugins.hf.inputs.prompts import Prompts
from gen_plugins.hf.runners import driver
from gen_plugins.hf.runners.capabilities import Capabilities
from gen_plugins.hf.runners.thinking import run_thoughts
from gen_plugins.hf.runners.waves import Waves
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
    beam_widths: Sequence[int] | None = None,
    exact: bool = False,
    max_nodes: int | None = None,
    think: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    progress: bool = False,
    **model_inputs: Any,
) -> list[list[Hit]]:
    """Find the catalog's best items after each prompt, by beam search.

    Scores are the model's own: of its generation config, only the special tokens are read.

    Args:
        model: A transformers model that generates, or a PEFT model around one.
        trie: The catalog, or a list with one for each prompt.
        input_ids: [prompts, length], padded on either side, or lists of any lengths.
        attention_mask: The same shape, with 0 for padding.
        num_beams: How many hits to return and, without `beam_widths`, how many beams stay live.
        max_new_tokens: Longer items are left out. One of just this length ends without EOS.
        length_penalty: A hit's score is its log-probability over `length ** length_penalty`.
        renormalize: What each softmax is over: the whole vocabulary (False), the tokens allowed
            there (True), or all the tokens of the catalog ("catalog").
        score_eos: With False, an item ends at its last token, and EOS is not scored.
        do_sample: Draw distinct items at this `temperature`, in place of ranking them.
        seed: For the draws and the thoughts. One, or a list with one for each prompt.
        boost: `{item id: bonus}`, or a numeric attribute's name. Or a list, one for each prompt.
        max_per_prefix: `(depth, count)`. At most `count` hits share their first `depth` tokens.
        beam_widths: How many beams stay live after 1, 2, ... tokens. The last value repeats.
        exact: Go on until the hits are provably the best of the catalog.
        max_nodes: The most nodes that `exact` may run for a prompt, after which it warns. By
            default 64 times `num_beams`, and at least 4,096.
        think: `{"n": 1, "max_tokens": ..., "until": ..., "then": [], "temperature": 1.0}`. Sample
            `n` free thoughts, and search after each. A thought ends with the token id `until`,
            which is added if EOS or `max_tokens` comes first, and then with the ids `then`. An item
            keeps its best score, and `Hit.thought_ids` has the thought that gave it.
        batch_size: How many prompts run at once. By default, as many as fit a bounded memory.
        progress: Show a bar on standard error.
        **model_inputs: The model's other inputs, such as `input_features` or `pixel_values`.

    Returns:
        For each prompt, up to `num_beams` distinct `Hit`s, best first.

    Raises:
        GenPluginsError: For a bad option or input, a trie that does not fit the model, or a logit
            that is NaN.

    Example:
        >>> from transformers import AutoModelForCausalLM, AutoTokenizer
        >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> trie = Trie.from_strings(["Paris", "Rome"], tokenizer, prefix=" ")
        >>> (hits,) = search(model, trie, [tokenizer.encode("The capital of France is")])
        >>> [hit.items for hit in hits]
        [['Paris'], ['Rome']]
    """
    options = SearchOptions.among(locals())
    waves = Waves("search", model, input_ids, attention_mask, model_inputs, batch_size)
    if think is not None:
        waves.think = Think.of(think, model.config.get_text_config(decoder=True).vocab_size)
    queries = _queries(waves.inputs, per_prompt(as_tries(trie), len(waves.inputs)), options, seed)
    waves.check(queries)
    queries = boosted(queries, boost)
    if not queries:
        return []
    warn_if_nothing_fits(queries)
    lacks, title = waves.capabilities(), "Searching" if progress else None
    if waves.think is not None:
        seeds = [own.seed for own in with_seeds(options, seed, len(queries))]
        return _think_and_search(waves, waves.think, queries, seeds, lacks, title)

    def run(model: Any, prompts: Prompts, wave: list[int]) -> list[Found]:
        return driver.run_searches(model, prompts, [queries[n] for n in wave], lacks)

    found = waves.run(run, queries, lacks, title)
    warn_if_out_of_nodes(found)
    return [own.hits(query.trie) for own, query in zip(found, queries, strict=True)]


def _think_and_search(
    waves: Waves,
    think: Think,
    queries: list[Query],
    seeds: list[int | None],
    lacks: Capabilities,
    title: str | None,
) -> list[list[Hit]]:
    inputs = waves.inputs
    of_thoughts = [
        think.seeds(
            driver.torch_seed() if seed is None else seed, inputs.token_ids(n), inputs.media(n)
        )
        for n, seed in enumerate(seeds)
    ]

    def run(model: Any, prompts: Prompts, wave: list[int]) -> list[list[tuple[list[int], Found]]]:
        own = [queries[n] for n in wave]
        return run_thoughts(model, prompts, own, lacks, think, [of_thoughts[n] for n in wave])

    results = waves.run(run, queries, lacks, title)
    warn_if_out_of_nodes([found for own in results for _, found in own])
    return [
        merged([(thought, found.hits(trie)) for thought, found in own], options)
        for own, (trie, options, _) in zip(results, queries, strict=True)
    ]


def _queries(
    inputs: ModelInputs, tries: list[Trie], options: SearchOptions, seed: Any
) -> list[Query]:
    queries = []
    for number, own in enumerate(with_seeds(options, seed, len(inputs))):
        if own.do_sample:
            own = mixed_with_prompt(own, inputs.token_ids(number), inputs.media(number))
        queries.append(Query(tries[number], own))
    return driver.with_torch_seeds(queries)
