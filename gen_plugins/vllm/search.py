"""`search` and `search_async`: prompts in, ranked catalog items out."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gen_plugins.beam.hits import Hit
from gen_plugins.beam.options import Renormalize
from gen_plugins.errors import require
from gen_plugins.rows.ids import ItemId
from gen_plugins.trie.bonuses import Boost

Ids = Iterable[ItemId]
Where = Mapping[str, Any]


def search(
    llm: Any,
    trie: str,
    prompts: Any,
    *,
    include: Ids | Iterable[Ids | None] | None = None,
    exclude: Ids | Iterable[Ids | None] | None = None,
    where: Where | Sequence[Where | None] | None = None,
    strict: bool = False,
    lora_request: Any = None,
    num_beams: int = 10,
    max_new_tokens: int | None = None,
    length_penalty: float = 0.0,
    renormalize: Renormalize = False,
    score_eos: bool | None = None,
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
) -> list[list[Hit]]:
    """Find the catalog's best items after each prompt, with an offline vLLM engine.

    The options that are not listed here are those of `gen_plugins.hf.search`.

    Args:
        llm: A `vllm.LLM` whose `additional_config` names its tries.
        trie: The name of one of those.
        prompts: One or several. Each is a prompt as for `LLM.generate`, or a chat: a list of
            messages, or `{"messages": [...]}` with any of `chat_template`, `chat_template_kwargs`,
            `chat_template_content_format`, `add_generation_prompt`, `continue_final_message`,
            `tools`, `mm_processor_kwargs` and `cache_salt`. A chat may hold images.
        include: Search only the items with these ids.
        exclude: Leave out the items with these ids.
        where: Search only the items whose attributes match, as for `Trie.filter`. Each of these
            three may also be a list with one entry for each prompt, and None where it has no rule.
        strict: Refuse an id that the trie lacks, which is otherwise passed over.
        lora_request: One adapter, or a list with one for each prompt.
        think: As for `gen_plugins.hf.search`, but `until` and `then` may also be text.
        batch_size: The most prompts that the engine is given at once.

    Returns:
        For each prompt, up to `num_beams` distinct `Hit`s, best first.

    Raises:
        GenPluginsError: For a bad option, an unknown trie, a filter that leaves no item, a prompt
            that leaves no room for the longest item, or a search that the engine could not finish.

    Examples:
        >>> config = {"gen_plugins": {"tries": {"shop": "catalog.trie"}}}
        >>> llm = vllm.LLM(MODEL, additional_config=config)  # doctest: +SKIP
        >>> (hits,) = search(llm, "shop", ["Next:"], exclude=["sku-17"])  # doctest: +SKIP
    """
    given = dict(locals())
    require("vllm", "vllm")
    from gen_plugins.vllm.frontend import calls

    return calls.search(llm, given)


async def search_async(
    engine: Any,
    trie: str,
    prompt: Any,
    *,
    include: Ids | None = None,
    exclude: Ids | None = None,
    where: Where | None = None,
    strict: bool = False,
    lora_request: Any = None,
    priority: int = 0,
    num_beams: int = 10,
    max_new_tokens: int | None = None,
    length_penalty: float = 0.0,
    renormalize: Renormalize = False,
    score_eos: bool | None = None,
    do_sample: bool = False,
    temperature: float = 1.0,
    seed: int | None = None,
    boost: Boost | None = None,
    max_per_prefix: tuple[int, int] | None = None,
    beam_widths: Sequence[int] | None = None,
    exact: bool = False,
    max_nodes: int | None = None,
    think: Mapping[str, Any] | None = None,
) -> list[Hit]:
    """Find the catalog's best items after one prompt, with an `AsyncLLM`.

    Calls that run at the same time share the model's passes. Cancelling one aborts its requests.
    It needs no worker extension, so a trainer may set its own. The other arguments are those
    of `search`.

    Args:
        engine: An `AsyncLLM` whose `additional_config` names its tries.
        prompt: One prompt or chat, as for `search`.
        priority: The lowest goes first, in our line of searches and as for `AsyncLLM.generate`.

    Returns:
        Up to `num_beams` distinct `Hit`s, best first.

    Raises:
        GenPluginsError: As for `search`.

    Examples:
        >>> config = {"gen_plugins": {"tries": {"shop": "catalog.trie"}}}
        >>> arguments = vllm.AsyncEngineArgs(MODEL, additional_config=config)  # doctest: +SKIP
        >>> engine = vllm.AsyncLLMEngine.from_engine_args(arguments)  # doctest: +SKIP
        >>> hits = await search_async(engine, "shop", "Next:", num_beams=64)  # doctest: +SKIP
    """
    given = dict(locals())
    require("vllm", "vllm")
    from gen_plugins.vllm.frontend import calls

    return await calls.search_async(engine, given)
