"""The search route and the list of tries. Both are under /v1, so that `--api-key` guards them."""

import sys
import uuid
from collections.abc import Sequence
from http import HTTPStatus
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from gen_plugins.beam.options import Renormalize, SearchOptions
from gen_plugins.beam.sampling import with_seeds
from gen_plugins.errors import InputError
from gen_plugins.serving.boosts import checked_boosts
from gen_plugins.serving.constraint import Constraint
from gen_plugins.serving.limits import MAX_PROMPTS
from gen_plugins.serving.line import all_or_none
from gen_plugins.serving.names import DEFAULT
from gen_plugins.serving.requests import requests_of_each
from gen_plugins.serving.resolver import run_aside
from gen_plugins.trie.facts import schema_of
from gen_plugins.trie.trie import item_count
from gen_plugins.vllm import wire
from gen_plugins.vllm.compat import ChatCompletionRequest, CompletionRequest, with_cancellation
from gen_plugins.vllm.frontend.beams import Beams, Interrupted, check_searchable
from gen_plugins.vllm.frontend.front_end import FrontEnd, front_end_of
from gen_plugins.vllm.frontend.online_beams import Searcher, refuse_if_nothing_fits
from gen_plugins.vllm.frontend.refusals import Refusal, refusals

router = APIRouter()

Item = TypeVar("Item")
List = Annotated[
    list[Item], Field(fail_fast=True)
]  # One error for a list, not one for each of its entries.
Prompt = str | List[Annotated[StrictInt, Field(ge=0)]]
_CHAT_FIELDS = {
    "messages",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
}


class SearchRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    prompt: Prompt | None = None
    prompts: Annotated[List[Prompt], Field(min_length=1, max_length=MAX_PROMPTS)] | None = None
    messages: List[dict[str, Any]] | None = None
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
    renormalize: Renormalize = SearchOptions.renormalize
    score_eos: bool = SearchOptions.score_eos
    do_sample: bool = SearchOptions.do_sample
    temperature: float = SearchOptions.temperature
    seed: int | List[int] | None = SearchOptions.seed
    beam_widths: List[StrictInt] | None = None
    exact: bool = SearchOptions.exact
    max_nodes: StrictInt | None = None
    logprobs: bool = False
    model: str | None = None
    priority: int = 0
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


def _error(message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> JSONResponse:
    kind = "BadRequestError" if status == HTTPStatus.BAD_REQUEST else "InternalServerError"
    return JSONResponse({"error": {"message": message, "type": kind, "code": status}}, status)


@router.get("/v1/tries")
async def list_tries(raw_request: Request) -> JSONResponse:
    front_end = front_end_of(raw_request.app.state.engine_client)
    tries = [
        {
            "name": name,
            "version": snapshot.version,
            "items": item_count(snapshot.trie),
            "sequences": len(snapshot.trie),
            "max_length": snapshot.trie.max_length,
            **schema_of(snapshot.trie),
        }
        for name, snapshot in sorted(front_end.store.current.items() if front_end else ())
    ]
    return JSONResponse({"object": "list", "data": tries})


@router.post(
    "/v1/trie/search",
    openapi_extra={
        "requestBody": {
            "content": {"application/json": {"schema": SearchRequest.model_json_schema()}}
        }
    },
)
async def search(raw_request: Request) -> JSONResponse:
    """The body is validated here, as vLLM's own error would quote all of a long list."""
    if (front_end := front_end_of(raw_request.app.state.engine_client)) is None:
        return _error("start the server with --guided-decoding-backend trie")
    try:
        with refusals():
            request = _validated(SearchRequest.model_validate_json, await raw_request.body())
            return await with_cancellation(_search)(request, raw_request, front_end)
    except Refusal as refusal:
        return _error(str(refusal))
    except Interrupted as error:
        return _error(f"the search was interrupted: {error}", HTTPStatus.INTERNAL_SERVER_ERROR)


async def _search(
    request: SearchRequest, raw_request: Request, front_end: FrontEnd
) -> JSONResponse:
    check_searchable(front_end, options := SearchOptions.among(vars(request)))
    front_end.store.get(request.trie)  # Here "none" is no name, but an error.
    serving, inner = _as_vllm_requests(request, raw_request.app.state)
    each = with_seeds(options, request.seed, len(inner))

    def rules() -> tuple[list[Constraint], Sequence[Any]]:
        asked = requests_of_each(request.trie, vars(request), len(inner))
        constraints = front_end.resolver.resolve_each(asked)
        return constraints, checked_boosts(request.boost, constraints, strict=request.strict)

    # Working rules out can take long, and other requests must go on.
    is_plain = request.boost is None
    has_filter = any(each is not None for each in (request.include, request.exclude, request.where))
    constraints, boosts = await run_aside(rules, inline=is_plain and not has_filter)
    searches = []
    for own, constraint, *own_rules in zip(inner, constraints, each, boosts, strict=True):
        if request.messages is None:
            rendered, chat = await serving.render_completion_request(own), None
        else:
            rendered = await serving.render_chat_request(own)
            chat = serving._effective_chat_template_kwargs(own)
        if hasattr(rendered, "error"):
            return JSONResponse(rendered.model_dump(), rendered.error.code)
        (prompt,) = rendered if request.messages is None else rendered[1]
        constrained = wire.Constrained(constraint, chat)
        searches.append(
            await run_aside(Beams, front_end, constrained, prompt, *own_rules, inline=is_plain)
        )
        refuse_if_nothing_fits(searches[-1])
    passed_on = {
        "lora_request": serving._maybe_get_adapters(inner[0]),
        "priority": inner[0].priority,
    }
    searcher = Searcher(front_end, serving.engine_client, passed_on)
    await all_or_none(searcher.run(beams, f"trie-{uuid.uuid4().hex}") for beams in searches)
    results = [{"hits": _hits(beams, with_logprobs=request.logprobs)} for beams in searches]
    reply = {"trie": request.trie, "version": constraints[0].recipe.version}
    found = results[0] if request.prompts is None else {"results": results}
    return JSONResponse(reply | found | {"usage": _usage(searches)})


def _hits(beams: Beams, *, with_logprobs: bool) -> list[dict[str, Any]]:
    lowest, hits = -sys.float_info.max, []  # JSON has no -inf.
    for hit in beams.hits():
        hits.append(
            {
                "items": hit.items,
                "text": beams.text(hit, skip_special_tokens=False),
                "token_ids": hit.token_ids,
                "logprob": max(hit.logprob, lowest),
                "score": max(hit.score, lowest),
                "proven": hit.proven,
            }
        )
        if with_logprobs:
            hits[-1]["token_logprobs"] = [max(each, lowest) for each in hit.token_logprobs or ()]
    return hits


def _usage(searches: list[Beams]) -> dict[str, int]:
    read = sum(len(beams.prompt_ids) for beams in searches)
    written = sum(int(beams.found.lengths.sum()) for beams in searches if beams.found is not None)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _as_vllm_requests(request: SearchRequest, state: Any) -> tuple[Any, list[Any]]:
    """So that each prompt is rendered and checked exactly as vLLM's own routes do it."""
    if [request.prompt, request.prompts, request.messages].count(None) != 2:
        raise InputError("give either prompt or messages, or a batch as prompts")
    shared = request.model_dump(include={"model", "priority", "cache_salt"}) | {"max_tokens": 1}
    if request.messages is not None:
        chat = request.model_dump(include=_CHAT_FIELDS, exclude_unset=True)
        return state.openai_serving_chat, [
            _validated(ChatCompletionRequest.model_validate, chat | shared)
        ]
    if given := sorted(
        request.model_dump(include=_CHAT_FIELDS - {"chat_template_kwargs"}, exclude_defaults=True)
    ):
        raise InputError(f"{given[0]} is for messages, not for a prompt")
    return state.openai_serving_completion, [
        _validated(CompletionRequest.model_validate, shared | {"prompt": prompt})
        for prompt in ([request.prompt] if request.prompts is None else request.prompts)
    ]


def _validated(validate: Any, given: Any) -> Any:
    try:
        return validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        place = ".".join(map(str, first["loc"][:2]))
        raise InputError(f"{place or 'the body':.80}: {first['msg']:.300}") from None
