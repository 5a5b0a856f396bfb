"""The `gen_plugins_detokenizer` plugin: each request's text comes from a table."""

from collections.abc import Callable
from typing import Any

from gen_plugins.vllm.text import failures
from gen_plugins.vllm.text._request import RequestText
from gen_plugins.vllm.text.detokenizers import announce
from gen_plugins.vllm.text.readers import readers_for


def start(
    original: Callable[..., None], self: Any, tokenizer: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, tokenizer, *args, **kwargs)
    if tokenizer is not None:
        readers_for(tokenizer)
    announce("detokenizer", tokenizer)


def new_detokenizer(
    original: Callable[..., Any], cls: Any, tokenizer: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    if tokenizer is None:
        return original(cls, None, request, *args, **kwargs)
    if (readers := readers_for(tokenizer)) is None:
        return failures.Guarded(original(cls, tokenizer, request, *args, **kwargs))
    params = request.sampling_params
    reader = readers.reader(
        [] if request.prompt_token_ids is None else request.prompt_token_ids,  # Embeddings.
        params.skip_special_tokens,
        params.spaces_between_special_tokens,
    )
    # vLLM's own list of ids is one that the garbage collector does not walk.
    return RequestText(reader, params, original(cls, None, request, *args, **kwargs).token_ids)
