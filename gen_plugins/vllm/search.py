"""`search`: prompts in, ranked catalog items out."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gen_plugins.beam.hits import Hit
from gen_plugins.beam.options import Renormalize, SearchOptions, check_count
from gen_plugins.errors import require
from gen_plugins.rows.ids import ItemId
from gen_plugins.trie.bonuses import Boost


def search(
    llm: Any,
    trie: str,
    prompts: Any,
    *,
    include: Iterable[ItemId] | None = None,
    exclude: Iterable[ItemId] | None = None,
    where: Mapping[str, Any] | None = None,
    strict: bool = False,
    lora_request: Any = None,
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
) -> list[list[Hit]]:
    """Up to `num_beams` distinct items for each prompt, best first.

    `trie` is a name that `llm` was configured with, and `prompts` are as for `LLM.generate`.
    """
    require("vllm", "vllm")
    from gen_plugins.serving.requests import TrieRequest
    from gen_plugins.vllm.frontend import offline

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
    arguments = {
        "trie": trie,
        "trie_include": include,
        "trie_exclude": exclude,
        "trie_where": where,
    }
    asked = TrieRequest.of(arguments, strict=strict)
    return offline.search(llm, asked, prompts, options, seed, boost, lora_request, batch_size)
