"""The `gen_plugins_token_text` plugin: the text of logprob candidates comes from a table.

vLLM decodes each candidate alone, and then revisits those that end in U+FFFD, with the tokens
before them. We answer both questions, unless vLLM passes an argument that we do not know.
"""

from contextlib import suppress
from itertools import accumulate
from typing import Any

from gen_plugins.text import Detokenizer
from gen_plugins.text.detokenizer import SPELLING, decoder_of, spell
from gen_plugins.vllm.compat import Logprob
from gen_plugins.vllm.compat.hooks import Original
from gen_plugins.vllm.text.detokenizers import announce, detokenizer_for


def start(original: Original, self: Any, tokenizer: Any, *args: Any, **kwargs: Any) -> None:
    original(self, tokenizer, *args, **kwargs)
    announce("token_text", tokenizer)


def append_rows(
    original: Original,
    self: Any,
    container: Any,
    num_logprobs: int,
    token_ids: Any,
    logprobs: Any,
    ranks: Any,
    detokenize: bool,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Add rows of `Logprob`s through `map`. With cheap text, making them is most of the time."""
    wanted = detokenize and self.tokenizer is not None and type(container) is list
    if args or kwargs or not wanted or (detokenizer := detokenizer_for(self.tokenizer)) is None:
        return original(
            self, container, num_logprobs, token_ids, logprobs, ranks, detokenize, *args, **kwargs
        )
    width = None if num_logprobs == -1 else num_logprobs + 1
    rows = zip(token_ids.tolist(), logprobs.tolist(), ranks.tolist(), strict=True)
    for ids, values, rank in rows:
        ids = ids[:width]
        texts = decoder_of(detokenizer).whole_texts(ids)
        if "\ufffd" in texts:
            texts = self._verify_tokens(texts, ids, self._get_sampled_context_ids(container))
        entries = map(Logprob, values, (rank, *range(1, len(ids))), texts)
        container.append(dict(zip(ids, entries, strict=True)))


def candidate_texts(
    original: Original, tokenizer: Any, token_ids: Any, *args: Any, **kwargs: Any
) -> list[str]:
    if args or kwargs or (detokenizer := detokenizer_for(tokenizer)) is None:
        return original(tokenizer, token_ids, *args, **kwargs)
    return decoder_of(detokenizer).whole_texts(token_ids)


def partial_texts(
    original: Original,
    self: Any,
    decoded_tokens_list: list[str],
    tokens: list[int],
    context_token_ids: list[int] | None = None,
    *args: Any,
    **kwargs: Any,
) -> list[str]:
    if args or kwargs or (detokenizer := detokenizer_for(self.tokenizer)) is None:
        return original(self, decoded_tokens_list, tokens, context_token_ids, *args, **kwargs)
    unfinished = _unfinished(detokenizer, context_token_ids or [])
    return [
        _in_context(unfinished, detokenizer.token_bytes(token_id)) if text == "\ufffd" else text
        for text, token_id in zip(decoded_tokens_list, tokens, strict=False)
    ]


def _unfinished(detokenizer: Detokenizer, context: list[int]) -> bytes:
    """The bytes of the last tokens, if they are good text that ends inside a character."""
    joined = b""
    for token_id in reversed(context):
        joined = detokenizer.token_bytes(token_id) + joined
        try:
            joined.decode()
        except UnicodeDecodeError as error:
            if error.reason == "unexpected end of data":
                return joined
        else:
            break
    return b""


def _in_context(unfinished: bytes, piece: bytes) -> str:
    """A token that finishes a character stands for all the text since the last whole token."""
    if piece == "\ufffd".encode():
        return "\ufffd"
    if unfinished and 0x80 <= piece[0] < 0xC0:
        with suppress(UnicodeDecodeError):
            return (unfinished + piece).decode()
    return spell(piece)


# The rest corrects the fields of responses that vLLM works out from a token's text, not its id.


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
