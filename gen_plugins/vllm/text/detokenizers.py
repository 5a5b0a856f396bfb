"""The one detokenizer that both plugins share for a tokenizer."""

import weakref
from typing import Any

from transformers import TokenizersBackend

from gen_plugins.text import Detokenizer
from gen_plugins.text.cache import PerTokenizer
from gen_plugins.vllm.log import logger


def backend_of(tokenizer: Any) -> Any:
    """The Rust tokenizer, if vLLM streams through it and not through the class around it."""
    return tokenizer.backend_tokenizer if isinstance(tokenizer, TokenizersBackend) else None


@PerTokenizer
def detokenizer_for(tokenizer: Any) -> Detokenizer | None:
    """Our detokenizer for a tokenizer, or None if we cannot read it. vLLM then uses its own."""
    try:
        backend = backend_of(tokenizer)
        return Detokenizer.from_tokenizer(weakref.proxy(tokenizer) if backend is None else backend)
    except Exception as error:
        logger.warning("gen-plugins cannot read this tokenizer, so vLLM decodes: %r", error)
        return None


def announce(plugin: str, tokenizer: Any) -> None:
    """Build the table, at start-up and not on the first request, and say what came of it."""
    if tokenizer is not None and (detokenizer := detokenizer_for(tokenizer)):
        reason = detokenizer.fallback_reason
        logger.info(
            "gen_plugins_%s is on%s", plugin, f", with no table: {reason}" if reason else ""
        )
