"""Whether a model will think before it answers. The trie binds only the answer."""

from collections.abc import Callable
from typing import Any

from gen_plugins.vllm.compat import ReasoningParserManager

# Whether these output tokens have closed a reasoning block.
IsClosed = Callable[[list[int]], bool]


class Reasoning:
    def __init__(self, config: Any, tokenizer: Any) -> None:
        settings, self._tokenizer = config.structured_outputs_config, tokenizer
        self._parser_name = "" if settings.enable_in_reasoning else settings.reasoning_parser

    def open_block(
        self, prompt_ids: list[int], chat_template_kwargs: dict[str, Any] | None
    ) -> IsClosed | None:
        """If the prompt leaves a reasoning block open, a test of whether an answer closes it.

        For a chat, the parser decides. A raw prompt is open only if it opens a block itself:
        vLLM takes every raw prompt for open, and would leave its whole answer unconstrained.
        """
        if not self._parser_name:
            return None
        parser = self._parser(chat_template_kwargs)
        if parser.is_reasoning_end(prompt_ids):
            return None
        if chat_template_kwargs is None:
            text = self._tokenizer.decode(prompt_ids, skip_special_tokens=False)
            if not parser.reasoning_start_str or parser.reasoning_start_str not in text:
                return None
        return lambda tokens: parser.is_reasoning_end([*prompt_ids, *tokens])

    def end_token(self, chat_template_kwargs: dict[str, Any]) -> int | None:
        """The token that closes a reasoning block. None if it takes several, or is not known."""
        text = self._parser(chat_template_kwargs).reasoning_end_str
        tokens = self._tokenizer.encode(text, add_special_tokens=False) if text else []
        return tokens[0] if len(tokens) == 1 else None

    def _parser(self, chat_template_kwargs: dict[str, Any] | None) -> Any:
        kind = ReasoningParserManager.get_reasoning_parser(self._parser_name)
        return kind(tokenizer=self._tokenizer, chat_template_kwargs=chat_template_kwargs or {})
