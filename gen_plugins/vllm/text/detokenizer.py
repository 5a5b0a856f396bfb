"""The `gen_plugins_detokenizer` plugin: each request's text comes from a table."""

from collections.abc import Callable
from typing import Any

from gen_plugins.vllm import hooks
from gen_plugins.vllm.text import failures
from gen_plugins.vllm.text._request import RequestText
from gen_plugins.vllm.text.readers import readers_for
from gen_plugins.vllm.text.tables import announce


def install() -> None:
    hooks.wrap(hooks.START_OUTPUTS, _start)
    hooks.wrap(hooks.NEW_DETOKENIZER, _new_detokenizer)
    failures.install()


def _start(original: Callable[..., None], self: Any, tokenizer: Any, *args: Any, **kw: Any) -> None:
    original(self, tokenizer, *args, **kw)
    if tokenizer is not None:
        readers_for(tokenizer)
    announce("detokenizer", tokenizer)


def _new_detokenizer(original: Callable[..., Any], cls: Any, tokenizer: Any, request: Any) -> Any:
    if tokenizer is None:
        return original(cls, None, request)
    if (readers := readers_for(tokenizer)) is None:
        return failures.Guarded(original(cls, tokenizer, request))
    params = request.sampling_params
    reader = readers.reader(
        [] if request.prompt_token_ids is None else request.prompt_token_ids,  # Embeddings.
        params.skip_special_tokens,
        params.spaces_between_special_tokens,
    )
    # vLLM's own list of ids is one that the garbage collector does not walk.
    return RequestText(reader, params, original(cls, None, request).token_ids)
