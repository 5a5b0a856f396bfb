"""Ends a request whose decoding raised. Left to vLLM, the exception would end the server.

A detokenizer that fails sets its `error` and reports a stop string. vLLM then finishes the
request and aborts it in the engine, and we only correct the reason. Other requests pay nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from gen_plugins.text.source import is_failure
from gen_plugins.vllm.compat import FinishReason
from gen_plugins.vllm.log import logger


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
    original: Callable[..., None], req_state: Any, output: Any, *args: Any, **kwargs: Any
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
    original: Callable[..., None],
    self: Any,
    req_state: Any,
    finish_reason: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    reason = finish_reason if _error(req_state) is None else FinishReason.ERROR
    original(self, req_state, reason, *args, **kwargs)
