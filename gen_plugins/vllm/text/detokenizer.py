"""The `gen_plugins_detokenizer` plugin: each request's text comes from a table.

An exception in decoding would end the server. So a detokenizer that fails sets its `error` and
reports a stop string. vLLM then finishes the request and aborts it in the engine, and we only
correct the reason. Other requests pay nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from gen_plugins.text.source import is_failure
from gen_plugins.vllm.compat import FinishReason
from gen_plugins.vllm.compat.hooks import Original
from gen_plugins.vllm.log import logger
from gen_plugins.vllm.text._request import RequestText
from gen_plugins.vllm.text.detokenizers import announce
from gen_plugins.vllm.text.readers import readers_for


def start(original: Original, self: Any, tokenizer: Any, *args: Any, **kwargs: Any) -> None:
    original(self, tokenizer, *args, **kwargs)
    if tokenizer is not None:
        readers_for(tokenizer)
    announce("detokenizer", tokenizer)


def new_detokenizer(
    original: Original, cls: Any, tokenizer: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    if tokenizer is None:
        return original(cls, None, request, *args, **kwargs)
    if (readers := readers_for(tokenizer)) is None:
        return Guarded(original(cls, tokenizer, request, *args, **kwargs))
    params = request.sampling_params
    reader = readers.reader(
        [] if request.prompt_token_ids is None else request.prompt_token_ids,  # Embeddings.
        params.skip_special_tokens,
        params.spaces_between_special_tokens,
    )
    # vLLM's own list of ids is one that the garbage collector does not walk.
    return RequestText(reader, params, original(cls, None, request, *args, **kwargs).token_ids)


class Guarded:
    """vLLM's own detokenizer, for a tokenizer without a table."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        self.error: BaseException | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None:
        try:
            return self.stock.update(new_token_ids, stop_terminated)
        except BaseException as error:
            if not is_failure(error):
                raise
            self.error = error
            return repr(error)


def _error(state: Any) -> BaseException | None:
    return getattr(state.detokenizer, "error", None)


def after_stop_string(
    original: Original, req_state: Any, output: Any, *args: Any, **kwargs: Any
) -> None:
    original(req_state, output, *args, **kwargs)
    if (error := _error(state := req_state)) is not None:
        logger.error("Request %s ends, as decoding failed", state.request_id, exc_info=error)
        state.make_request_output = partial(_failed_output, state.make_request_output)
        state.logprobs_processor.tokenizer = None  # It would raise again.
        if state.streaming_input:  # The whole session ends, and the engine must hear of it.
            state.streaming_input, output.finish_reason = False, None


def _failed_output(
    make: Callable[..., Any], ids: Any, pooled: Any, _: Any, __: Any, *args: Any, **kwargs: Any
) -> Any:
    return make(ids, pooled, FinishReason.ERROR, None, *args, **kwargs)


def count_finished(
    original: Original, self: Any, req_state: Any, finish_reason: Any, *args: Any, **kwargs: Any
) -> None:
    reason = finish_reason if _error(req_state) is None else FinishReason.ERROR
    original(self, req_state, reason, *args, **kwargs)
