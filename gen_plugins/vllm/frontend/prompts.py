"""The prompts of `search` and `score`: any that `LLM.generate` takes, and chats."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.vllm.compat import LLM, prompt_to_seq

# What a chat may hold besides `messages`. All but the last are arguments of `LLM.chat`.
_CHAT_KEYS = (
    "add_generation_prompt",
    "chat_template",
    "chat_template_content_format",
    "chat_template_kwargs",
    "continue_final_message",
    "mm_processor_kwargs",
    "tools",
    "cache_salt",
)


class Rendered(NamedTuple):
    """A prompt as vLLM's renderer gives it."""

    prompt: Any
    chat_template_kwargs: dict[str, Any] | None = None  # None unless it is a chat.


def listed(prompts: Any) -> Sequence[Any]:
    """One prompt or several, as a list. A list of messages is one prompt."""
    return [prompts] if _is_conversation(prompts) else prompt_to_seq(prompts)


def render(llm: Any, prompts: Sequence[Any]) -> list[Rendered]:
    """Render each prompt as `LLM.generate` does or, if it is a chat, as `LLM.chat` does."""
    rendered = []
    for prompt, chat in zip(prompts, list(map(_as_chat, prompts)), strict=True):
        if chat is None:
            rendered.append(Rendered(*llm._preprocess_cmpl([prompt])))
        else:
            (own,) = llm._preprocess_chat([chat["messages"]], **_options(chat))
            rendered.append(_of_chat(chat, own))
    return rendered


async def render_async(engine: Any, prompt: Any) -> Rendered:
    """`render`, for one prompt and an `AsyncLLM`, which has no such methods of its own."""
    llm = SimpleNamespace(
        renderer=_Awaited(engine.renderer), model_config=engine.model_config, chat_template=None
    )
    if (chat := _as_chat(prompt)) is None:
        return Rendered(*await LLM._preprocess_cmpl(llm, [prompt]))
    _, (own,) = await LLM._preprocess_chat(llm, [chat["messages"]], **_options(chat))
    return _of_chat(chat, own)


class _Awaited:
    """A renderer with which the methods of `LLM` return a coroutine, and do not block."""

    def __init__(self, renderer: Any) -> None:
        self._renderer, self.render_cmpl = renderer, renderer.render_cmpl_async

    def render_chat(self, *args: Any, **kwargs: Any) -> tuple[None, Any]:
        return None, self._renderer.render_chat_async(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._renderer, name)


def _options(chat: Mapping[str, Any]) -> dict[str, Any]:
    return {key: chat[key] for key in _CHAT_KEYS[:-1] if key in chat}


def _of_chat(chat: Mapping[str, Any], prompt: Any) -> Rendered:
    if chat.get("cache_salt") is not None:
        prompt.get("decoder_prompt", prompt)["cache_salt"] = chat["cache_salt"]
    return Rendered(prompt, chat.get("chat_template_kwargs") or {})


def _is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and "role" in first


def _as_chat(prompt: Any) -> Mapping[str, Any] | None:
    """The prompt as `{"messages": ...}`, or None if it is no chat."""
    if _is_conversation(prompt):
        return {"messages": list(prompt)}
    if not isinstance(prompt, Mapping) or "messages" not in prompt:
        return None
    if unknown := sorted(map(str, prompt.keys() - {"messages", *_CHAT_KEYS})):
        raise InputError(
            f"a chat prompt cannot have {unknown[0]!r:.60}. Besides messages, it may have "
            f"{', '.join(_CHAT_KEYS)}"
        )
    if not _is_conversation(prompt["messages"]):
        raise InputTypeError(
            f"messages must be a list of messages with roles, not {prompt['messages']!r:.60}"
        )
    return {**prompt, "messages": list(prompt["messages"])}
