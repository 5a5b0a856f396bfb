"""`score`: the exact log-probability of chosen items."""

from collections.abc import Iterable, Sequence
from typing import Any

from gen_plugins.beam.options import Renormalize
from gen_plugins.errors import require
from gen_plugins.rows.ids import ItemId


def score(
    llm: Any,
    trie: str | None,
    prompts: Any,
    *,
    items: Iterable[ItemId] | Iterable[Iterable[ItemId]] | None = None,
    choices: Sequence[str] | Sequence[Sequence[str]] | None = None,
    score_eos: bool | None = None,
    renormalize: Renormalize = False,
    lora_request: Any = None,
    batch_size: int | None = None,
) -> list[list[float]]:
    """The exact log-probability of chosen items after each prompt, with an offline vLLM engine.

    The prompt and each prefix that items share run once. The other arguments are those of `search`.

    Args:
        trie: The name of one of the engine's tries, or None with `choices`.
        items: Up to 100,000 item ids, or a list of them for each prompt, of any lengths. By default
            every id, in catalog order. An id with several sequences gets the sum of their
            probabilities.
        choices: Texts to score in place of a trie's items, or a list of them for each prompt. No
            space is put in front of them, and one that the tokenizer would alter is refused.

    Returns:
        For each prompt, a float for each of its items: what `search` gives as its `logprob`.

    Raises:
        GenPluginsError: For a bad option, an unknown trie or id, an item that does not fit within
            `max_model_len`, or a score that the engine could not finish.

    Examples:
        >>> config = {"gen_plugins": {"tries": {"shop": "catalog.trie"}}}
        >>> llm = vllm.LLM(MODEL, additional_config=config)  # doctest: +SKIP
        >>> (row,) = score(llm, "shop", ["Next:"], items=["sku-17", "sku-4"])  # doctest: +SKIP
        >>> (row,) = score(llm, None, ["Spam?"], choices=[" yes", " no"])  # doctest: +SKIP
    """
    given = dict(locals())
    require("vllm", "vllm")
    from gen_plugins.vllm.frontend import calls

    return calls.score(llm, given)
