"""The prompts of `search` and `score`: any that `LLM.generate` takes, and chats."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from gen_plugins.beam.per_prompt import one_for_each
from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.vllm.compat import LLM, prompt_to_seq
from gen_plugins.vllm.frontend.front_end import FrontEnd

# What a chat may hold besides `messages`. All but the last are arguments of `LLM.chat`.
_CHAT_KEYS = """add_generation_prompt chat_template chat_template_content_format
    chat_template_kwargs continue_final_message mm_processor_kwargs tools cache_salt""".split()


class Rendered:
    """A prompt as vLLM's renderer has `given` it. `chat_template_kwargs` is None but for a chat."""

    def __init__(
        self, front_end: FrontEnd, given: Any, chat_template_kwargs: dict[str, Any] | None = None
    ) -> None:
        if given["type"] == "embeds":
            raise InputError("a beam search or a score cannot take prompt embeddings")
        self.front_end, self.given = front_end, given
        self.chat_template_kwargs = chat_template_kwargs
        self.passed_on: dict[str, Any] = {}  # To each of its requests: LoRA, priority and so on.
        decoder = given.get("decoder_prompt", given)
        self.text, self.token_ids = decoder.get("prompt"), list(decoder["prompt_token_ids"])
        forced = front_end.generation_config.get("forced_bos_token_id")
        if given["type"] == "enc_dec" and len(self.token_ids) == 1 and forced is not None:
            self.token_ids.append(forced)
        self.room = front_end.config.model_config.max_model_len - len(self.token_ids)

    def check_room(self, what: str, tokens: int, limit: str = "") -> None:
        """Refuse to leave long items out unasked. `limit` names the option that would ask."""
        if tokens > self.room:
            raise InputError(
                f"{what} may need {tokens:,} tokens, and the prompt leaves room for "
                f"{max(self.room, 0):,} within max_model_len{limit and f'. Lower {limit}'}"
            )

    def identity(self) -> tuple[list[int], list[bytes]]:
        """The tokens and the media that set this prompt's draws apart from another's."""
        source = self.given.get("encoder_prompt", self.given)
        media = [repr(hashes).encode()] if (hashes := source.get("mm_hashes")) else []
        return source.get("prompt_token_ids", []), media


def listed(prompts: Any) -> Sequence[Any]:
    """One prompt or several, as a list. A list of messages is one prompt."""
    return [prompts] if _is_conversation(prompts) else prompt_to_seq(prompts)


def render(
    llm: Any, front_end: FrontEnd, prompts: Sequence[Any], loras: Any, priorities: Any = 0
) -> list[Rendered]:
    """Render each prompt as `LLM.generate` does or, if it is a chat, as `LLM.chat` does."""
    chats, rendered = list(map(_as_chat, prompts)), []
    loras = one_for_each("LoRA requests", loras, len(prompts))
    priorities = one_for_each("priorities", priorities, len(prompts))
    for prompt, chat, lora, priority in zip(prompts, chats, loras, priorities, strict=True):
        if chat is None:
            rendered.append(Rendered(front_end, *llm._preprocess_cmpl([prompt])))
        else:
            (own,) = llm._preprocess_chat([chat["messages"]], **_options(chat))
            rendered.append(_of_chat(front_end, chat, own))
        rendered[-1].passed_on = {"lora_request": lora, "priority": priority}
    return rendered


async def render_async(engine: Any, front_end: FrontEnd, prompt: Any) -> Rendered:
    """`render`, for one prompt and an `AsyncLLM`, which has no such methods of its own."""
    llm = SimpleNamespace(
        renderer=_Awaited(engine.renderer), model_config=engine.model_config, chat_template=None
    )
    if (chat := _as_chat(prompt)) is None:
        return Rendered(front_end, *await LLM._preprocess_cmpl(llm, [prompt]))
    _, (own,) = await LLM._preprocess_chat(llm, [chat["messages"]], **_options(chat))
    return _of_chat(front_end, chat, own)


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


def _of_chat(front_end: FrontEnd, chat: Mapping[str, Any], prompt: Any) -> Rendered:
    if chat.get("cache_salt") is not None:
        prompt.get("decoder_prompt", prompt)["cache_salt"] = chat["cache_salt"]
    return Rendered(front_end, prompt, chat.get("chat_template_kwargs") or {})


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
