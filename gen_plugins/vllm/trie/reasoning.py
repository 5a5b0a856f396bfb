"""Whether a model will think before it answers. The trie binds only the answer."""

from typing import Any

from vllm.reasoning import ReasoningParserManager


class Reasoning:
    def __init__(self, config: Any, tokenizer: Any) -> None:
        settings, self._tokenizer = config.structured_outputs_config, tokenizer
        self._parser_name = "" if settings.enable_in_reasoning else settings.reasoning_parser

    @property
    def possible(self) -> bool:
        return bool(self._parser_name)

    def is_open(self, prompt_ids: list[int], chat_template_kwargs: dict[str, Any] | None) -> bool:
        """For a chat, the parser decides. A raw prompt is open only if it opens a block itself.

        vLLM takes every raw prompt for open, and would leave its whole answer unconstrained.
        """
        if not self.possible:
            return False
        kind = ReasoningParserManager.get_reasoning_parser(self._parser_name)
        parser = kind(tokenizer=self._tokenizer, chat_template_kwargs=chat_template_kwargs or {})
        if parser.is_reasoning_end(prompt_ids):
            return False
        if chat_template_kwargs is not None:
            return True
        start = parser.reasoning_start_str
        return bool(start) and start in self._tokenizer.decode(
            prompt_ids, skip_special_tokens=False
        )
