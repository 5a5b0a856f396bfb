"""Turns prompts that are texts or chats into token ids."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import AutoTokenizer

from gen_plugins.errors import InputError, InputTypeError

_CHAT_OPTIONS = {"add_generation_prompt", "chat_template", "continue_final_message", "tools"}


def as_tokenizer(given: Any) -> Any:
    """A transformers tokenizer or None, from that, its name or path, or a processor with one."""
    if isinstance(given, str | os.PathLike):
        try:
            return AutoTokenizer.from_pretrained(given)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the tokenizer {given!r:.200}: {error}") from None
    if given is None or hasattr(given, "all_special_tokens"):
        return given
    if not hasattr(getattr(given, "tokenizer", None), "all_special_tokens"):
        raise InputTypeError(f"tokenizer must be one of transformers', not {given!r:.60}")
    return given.tokenizer


def encoded(prompts: Any, tokenizer: Any) -> Any:
    """Rows of token ids for one prompt or several, which have the forms that vLLM takes."""
    if isinstance(prompts, str | Mapping):
        prompts = [prompts]
    if getattr(prompts, "ndim", 1) != 1 or not isinstance(prompts, Iterable):
        return prompts
    prompts = list(prompts)
    prompts = [prompts] if _is_chat(prompts) else prompts
    if not any(isinstance(each, str | Mapping) or _is_chat(each) for each in prompts):
        return prompts
    if tokenizer is None:
        raise InputTypeError(
            "prompts that are texts or chats need tokenizer=. Pass a tokenizer's output as "
            '**tokenizer(prompts, padding=True, return_tensors="pt")'
        )
    prompts = [_text_or_ids(each, number, tokenizer) for number, each in enumerate(prompts)]
    texts = [each for each in prompts if isinstance(each, str)]
    rows = iter(tokenizer(texts)["input_ids"] if texts else ())  # One call encodes them all.
    return [next(rows) if isinstance(each, str) else each for each in prompts]


def _is_chat(prompt: Any) -> bool:
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
    return isinstance(first, Mapping) and "role" in first


def _text_or_ids(prompt: Any, number: int, tokenizer: Any) -> Any:
    prompt = {"messages": prompt} if _is_chat(prompt) else prompt
    if isinstance(prompt, Mapping):
        if "messages" in prompt:
            return _chat_ids(dict(prompt), number, tokenizer)
        if list(prompt) not in (["prompt"], ["prompt_token_ids"]):
            raise InputTypeError(
                f"prompt {number} must have messages, or just prompt or prompt_token_ids, not "
                f"{list(prompt)!r:.80}. Pass a tokenizer's or a processor's output with **"
            )
        (prompt,) = prompt.values()
    if isinstance(prompt, str) and prompt.encode(errors="ignore").decode() != prompt:
        raise InputError(f"prompt {number} is not valid Unicode")
    return prompt


def _chat_ids(options: dict[str, Any], number: int, tokenizer: Any) -> list[int]:
    messages, more = options.pop("messages"), options.pop("chat_template_kwargs", None) or {}
    if unknown := options.keys() - _CHAT_OPTIONS:
        raise InputTypeError(f"the chat of prompt {number} cannot have {unknown.pop()!r:.60}")
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    try:
        contents = [each["content"] for each in messages if isinstance(each.get("content"), list)]
        if any(part["type"] != "text" for parts in contents for part in parts):
            raise ValueError("it has images or audio. Pass the processor's output with **")
        return tokenizer.apply_chat_template(messages, **options | more, return_dict=False)
    except Exception as error:  # A template can raise anything.
        raise InputError(f"cannot encode the chat of prompt {number}: {error!s:.200}") from None
