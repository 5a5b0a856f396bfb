"""Ends a request whose decoding raised. Left to vLLM, the exception would end the server.

A detokenizer that fails sets its `error` and reports a stop string. vLLM then finishes the
request and aborts it in the engine, and we only correct the reason. Other requests pay nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.v1.engine import FinishReason

from gen_plugins.text.source import is_failure
from gen_plugins.vllm import hooks
from gen_plugins.vllm.text.tables import logger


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


def install() -> None:
    hooks.wrap(hooks.AFTER_STOP_STRING, _after_stop_string)
    hooks.wrap(hooks.COUNT_FINISHED, _count_finished)


def _error(state: Any) -> BaseException | None:
    return getattr(state.detokenizer, "error", None)


def _after_stop_string(original: Callable[..., None], state: Any, output: Any, *args: Any) -> None:
    original(state, output, *args)
    if (error := _error(state)) is not None:
        logger.error("Request %s ends, as decoding failed", state.request_id, exc_info=error)
        state.make_request_output = partial(_failed_output, state.make_request_output)
        state.logprobs_processor.tokenizer = None  # It would raise again.
        if state.streaming_input:  # The whole session ends, and the engine must hear of it.
            state.streaming_input, output.finish_reason = False, None


def _failed_output(
    make: Callable[..., Any], ids: Any, pooled: Any, _: Any, __: Any, *args: Any, **kw: Any
) -> Any:
    return make(ids, pooled, FinishReason.ERROR, None, *args, **kw)


def _count_finished(
    original: Callable[..., None], self: Any, state: Any, reason: Any, *args: Any
) -> None:
    original(self, state, reason if _error(state) is None else FinishReason.ERROR, *args)
