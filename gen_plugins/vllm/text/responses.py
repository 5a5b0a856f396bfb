"""Corrects the fields of responses that vLLM works out from a token's text, not from its id."""

from itertools import accumulate
from typing import Any

from gen_plugins.text.detokenizer import SPELLING
from gen_plugins.vllm.compat.hooks import Original
from gen_plugins.vllm.text.detokenizers import detokenizer_for


def chat(
    original: Original,
    self: Any,
    token_ids: Any,
    top_logprobs: Any,
    tokenizer: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    result = original(self, token_ids, top_logprobs, tokenizer, *args, **kwargs)
    _give_own_bytes(result.content, token_ids, top_logprobs, tokenizer)
    return result


def response(
    original: Original,
    self: Any,
    token_ids: Any,
    logprobs: Any,
    tokenizer: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    entries = original(self, token_ids, logprobs, tokenizer, *args, **kwargs)
    _give_own_bytes(entries, token_ids, logprobs, tokenizer)
    return entries


def _give_own_bytes(entries: Any, token_ids: Any, positions: Any, tokenizer: Any) -> None:
    """Each of `positions` maps candidates' ids to logprobs, in the order of `top_logprobs`."""
    if tokenizer is None or (detokenizer := detokenizer_for(tokenizer)) is None:
        return
    for entry, token_id, candidates in zip(entries, token_ids, positions, strict=False):
        tops = zip(entry.top_logprobs, candidates or (), strict=False)
        for item, item_id in [(entry, token_id), *tops]:
            if item.bytes != (own := list(detokenizer.token_bytes(item_id))):
                item.bytes = own  # Seldom, and pydantic makes it cost more than the comparison.


def generate(
    original: Original, token_id: int, logprob: Any, tokenizer: Any, *args: Any, **kwargs: Any
) -> Any:
    text, encoded = original(token_id, logprob, tokenizer, *args, **kwargs)
    if tokenizer is None or (detokenizer := detokenizer_for(tokenizer)) is None:
        return text, encoded
    return text, list(detokenizer.token_bytes(token_id))


class _Spelled(str):
    """A token's text that counts as empty, since vLLM finds a chunk's offsets by its `len`."""

    def __len__(self) -> int:
        return 0


def completion(original: Original, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if result.text_offset:
        result.tokens[:] = [_Spelled(t) if t.startswith(SPELLING) else t for t in result.tokens]
        lengths = map(len, result.tokens[:-1])
        result.text_offset = list(accumulate(lengths, initial=result.text_offset[0]))
    return result
