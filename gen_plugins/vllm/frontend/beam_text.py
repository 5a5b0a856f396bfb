"""The text of a beam, as the same tokens would read had they been sampled."""

from typing import Any

from gen_plugins.vllm.text.tables import detokenizer_for


def text_after(tokenizer: Any, prompt_ids: list[int], tokens: list[int], *, skip: bool) -> str:
    """Decoding the tokens alone would drop the leading space of a SentencePiece word."""
    if (detokenizer := detokenizer_for(tokenizer)) is None:
        return tokenizer.decode(tokens, skip_special_tokens=skip)
    stream = detokenizer.stream(prompt_ids=prompt_ids, skip_special_tokens=skip)
    return stream.push(tokens).text + stream.finish()


def token_texts(tokenizer: Any, prompt_ids: list[int], tokens: list[int]) -> list[str]:
    """What each token completes, or else its `bytes:` spelling."""
    if (detokenizer := detokenizer_for(tokenizer)) is None:
        return [tokenizer.decode([token], skip_special_tokens=False) for token in tokens]
    if detokenizer.fallback_reason:  # Its stream may hold text back for a later token.
        return list(map(detokenizer.token_text, tokens))
    stream = detokenizer.stream(prompt_ids=prompt_ids)
    return [stream.step(token) or detokenizer.token_text(token) for token in tokens]
