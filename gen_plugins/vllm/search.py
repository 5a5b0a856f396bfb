"""`search`: prompts in, ranked catalog items out."""

from collections.abc import Iterable, Sequence
from typing import Any

from gen_plugins.beam.hits import Hit
from gen_plugins.beam.options import Renormalize, SearchOptions, check_count
from gen_plugins.beam.sampling import with_seeds
from gen_plugins.errors import InputError, require
from gen_plugins.rows.ids import ItemId


def search(
    llm: Any,
    trie: str,
    prompts: Any,
    *,
    include: Iterable[ItemId] | None = None,
    exclude: Iterable[ItemId] | None = None,
    lora_request: Any = None,
    num_beams: int = 10,
    max_new_tokens: int | None = None,
    length_penalty: float = 1.0,
    renormalize: Renormalize = False,
    score_eos: bool = True,
    do_sample: bool = False,
    temperature: float = 1.0,
    seed: int | Sequence[int] | None = None,
    batch_size: int | None = None,
) -> list[list[Hit]]:
    """Up to `num_beams` distinct items for each prompt, best first.

    `trie` is a name that `llm` was configured with, and `prompts` are as for `LLM.generate`.
    """
    require("vllm", "vllm")
    from vllm.renderers.inputs.preprocess import prompt_to_seq

    from gen_plugins.vllm.frontend import offline
    from gen_plugins.vllm.frontend.beams import Beams
    from gen_plugins.vllm.frontend.state import Ask, front_of

    options = SearchOptions(
        num_beams=num_beams,
        max_new_tokens=max_new_tokens,
        length_penalty=length_penalty,
        renormalize=renormalize,
        score_eos=score_eos,
        do_sample=do_sample,
        temperature=temperature,
    )
    if batch_size is not None:
        check_count("batch_size", batch_size)
    if (front := front_of(getattr(llm, "llm_engine", None))) is None:
        raise InputError(
            'this LLM has no tries. Give it additional_config={"gen_plugins": {"tries": '
            '{"default": "catalog.trie"}}}, and leave the gen_plugins_trie plugin on'
        )
    if (constraint := front.resolve(Ask.named(trie, include, exclude))) is None:
        raise InputError(f"trie must be the name of a trie, not {trie!r}")
    rendered = llm._preprocess_cmpl(prompt_to_seq(prompts))
    each = zip(rendered, with_seeds(options, seed, len(rendered)), strict=True)
    searches = [Beams(front, constraint, prompt, own) for prompt, own in each]
    loras = llm._lora_request_to_seq(lora_request, len(searches))
    offline.run(llm, searches, loras, [0] * len(searches), batch_size)
    return [[finish.hit for finish in beams.results()] for beams in searches]
