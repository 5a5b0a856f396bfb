"""The text of a beam, as the same tokens would read had they been sampled."""

from itertools import chain, repeat
from typing import Any

from gen_plugins.vllm import compat
from gen_plugins.vllm.compat import Logprob
from gen_plugins.vllm.text.detokenizers import detokenizer_for

_CONTEXT = 4  # How many earlier tokens vLLM looks at to finish a character.


def text_after(tokenizer: Any, prompt_ids: list[int], tokens: list[int], *, skip: bool) -> str:
    """Decoding the tokens alone would drop the leading space of a SentencePiece word."""
    if (detokenizer := detokenizer_for(tokenizer)) is None:
        return tokenizer.decode(tokens, skip_special_tokens=skip)
    stream = detokenizer.stream(prompt_ids=prompt_ids, skip_special_tokens=skip)
    return stream.push(tokens).text + stream.finish()


def token_texts(tokenizer: Any, tokens: list[int]) -> list[str]:
    """Spell each token with the two functions that spell a sampled one, be they ours or vLLM's."""
    processor = object.__new__(compat.LogprobsProcessor)
    processor.tokenizer = tokenizer
    texts = compat.convert_ids_list_to_tokens(tokenizer, tokens)
    return [
        processor._verify_tokens([text], [tokens[at]], tokens[max(at - _CONTEXT, 0) : at])[0]
        if text.endswith("\ufffd")
        else text
        for at, text in enumerate(texts)
    ]


def logprobs_of(
    tokenizer: Any, tokens: list[int], logprobs: list[float]
) -> list[dict[int, Logprob]]:
    """A beam's log-probabilities in vLLM's form. Each position lists the chosen token alone.

    The last tokens may have been added without being scored, as EOS is after an ID. They get 0.
    """
    values, texts = chain(logprobs, repeat(0.0)), token_texts(tokenizer, tokens)
    positions = zip(tokens, values, texts, strict=False)
    return [{token: Logprob(value, None, text)} for token, value, text in positions]
