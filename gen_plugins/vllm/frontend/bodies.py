"""The bodies of the search and score routes, and how their prompts are rendered."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from gen_plugins.beam.options import Renormalize, SearchOptions
from gen_plugins.errors import InputError
from gen_plugins.rows.ids import Ids
from gen_plugins.vllm.compat import ChatCompletionRequest, CompletionRequest
from gen_plugins.vllm.frontend.front_end import FrontEnd
from gen_plugins.vllm.frontend.large_json import PIECE_BYTES, parse_object
from gen_plugins.vllm.frontend.prompts import Rendered
from gen_plugins.vllm.settings import DEFAULT

MAX_PROMPTS = 1024

Item = TypeVar("Item")
# One error for a list, not one for each of its entries.
List = Annotated[list[Item], Field(fail_fast=True)]
TextOrIds = str | List[Annotated[StrictInt, Field(ge=0)]]
_ONLY_FOR_CHATS = {"messages", "add_generation_prompt", "continue_final_message"}
_CHAT_FIELDS = {*_ONLY_FOR_CHATS, "chat_template_kwargs"}


class Body(BaseModel):
    """What both routes take."""

    model_config = ConfigDict(extra="forbid")

    prompt: TextOrIds | None = None
    prompts: Annotated[List[TextOrIds], Field(min_length=1, max_length=MAX_PROMPTS)] | None = None
    messages: List[dict[str, Any]] | None = None
    renormalize: Renormalize = SearchOptions.renormalize
    score_eos: bool | None = SearchOptions.score_eos
    model: str | None = None
    priority: int = 0
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @classmethod
    def read(cls, text: bytes) -> Self:
        if len(text) > PIECE_BYTES:
            with suppress(RecursionError, TypeError, ValueError):  # The plain way names the fault.
                fields = parse_object(text, ("include", "exclude", "items"))
                packed = {name: ids for name, ids in fields.items() if isinstance(ids, Ids)}
                body = cls.model_validate(fields | dict.fromkeys(packed))
                return body.model_copy(update=packed)
        return validated(cls.model_validate_json, text)


class SearchRequest(Body):
    trie: str = DEFAULT
    # Their entries are checked off the event loop.
    include: list[Any] | None = None
    exclude: list[Any] | None = None
    where: dict[str, Any] | List[dict[str, Any] | None] | None = None
    strict: bool = False
    boost: Any = None
    max_per_prefix: tuple[StrictInt, StrictInt] | None = None
    num_beams: int = 10
    max_new_tokens: int | None = SearchOptions.max_new_tokens
    length_penalty: float = SearchOptions.length_penalty
    do_sample: bool = SearchOptions.do_sample
    temperature: float = SearchOptions.temperature
    seed: int | List[int] | None = SearchOptions.seed
    beam_widths: List[StrictInt] | None = None
    exact: bool = SearchOptions.exact
    max_nodes: StrictInt | None = None
    think: dict[str, Any] | None = None
    logprobs: bool = False


class ScoreRequest(Body):
    trie: str | None = None  # The default one, unless there are choices.
    items: list[Any] | None = None
    choices: list[Any] | None = None


class Declined(Exception):
    """vLLM has answered a prompt with this `ErrorResponse`."""


def count_prompts(body: Body) -> int:
    if [body.prompt, body.prompts, body.messages].count(None) != 2:
        raise InputError("give either prompt or messages, or a batch as prompts")
    if body.messages is None:
        for name in sorted(body.model_dump(include=_ONLY_FOR_CHATS, exclude_defaults=True)):
            raise InputError(f"{name} is for messages, not for a prompt")
    return len(body.prompts or [None])


async def render(body: Body, state: Any, front_end: FrontEnd) -> list[Rendered]:
    """Make each prompt one of vLLM's own requests, so that it is rendered and checked as those."""
    shared = body.model_dump(include={"model", "priority", "cache_salt"}) | {"max_tokens": 1}
    if body.messages is None:
        serving, rendered = state.openai_serving_completion, []
        for prompt in [body.prompt] if body.prompts is None else body.prompts:
            request = validated(CompletionRequest.model_validate, shared | {"prompt": prompt})
            (own,) = _accepted(await serving.render_completion_request(request))
            rendered.append(Rendered(front_end, own))
            await asyncio.sleep(0)  # Token ids are rendered without any wait.
    else:
        serving = state.openai_serving_chat
        chat = body.model_dump(include=_CHAT_FIELDS, exclude_unset=True)
        request = validated(ChatCompletionRequest.model_validate, chat | shared)
        _, (own,) = _accepted(await serving.render_chat_request(request))
        rendered = [Rendered(front_end, own, serving._effective_chat_template_kwargs(request))]
    passed_on = {"lora_request": serving._maybe_get_adapters(request), "priority": body.priority}
    for each in rendered:
        each.passed_on = passed_on
    return rendered


def _accepted(rendered: Any) -> Any:
    if hasattr(rendered, "error"):
        raise Declined(rendered)
    return rendered


def validated(validate: Any, given: Any) -> Any:
    """Pydantic's first error as ours. vLLM's own would quote all of a long list."""
    try:
        return validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        place = ".".join(map(str, first["loc"][:2]))
        raise InputError(f"{place or 'the body':.80}: {first['msg']:.300}") from None
