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
        """None if the prompt leaves no reasoning block open.

        For a chat, the parser decides. A raw prompt is open only if it opens a block itself:
        vLLM takes every raw prompt for open, and would leave its whole answer unconstrained.
        """
        if not self._parser_name:
            return None
        kind = ReasoningParserManager.get_reasoning_parser(self._parser_name)
        parser = kind(tokenizer=self._tokenizer, chat_template_kwargs=chat_template_kwargs or {})
        if parser.is_reasoning_end(prompt_ids):
            return None
        if chat_template_kwargs is None:
            text = self._tokenizer.decode(prompt_ids, skip_special_tokens=False)
            if not parser.reasoning_start_str or parser.reasoning_start_str not in text:
                return None
        return lambda tokens: parser.is_reasoning_end([*prompt_ids, *tokens])
