"""The search route and the list of tries. Both are under /v1, so that `--api-key` guards them."""

import sys
import uuid
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, ValidationError
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.utils.api_utils import with_cancellation

from gen_plugins.beam.options import Renormalize, SearchOptions
from gen_plugins.errors import InputError
from gen_plugins.trie.trie import item_count
from gen_plugins.vllm.frontend import handlers as online
from gen_plugins.vllm.frontend import online_beams
from gen_plugins.vllm.frontend.beams import Beams, Interrupted, check_searchable
from gen_plugins.vllm.frontend.state import Ask, Front, Refusal, front_of, refusals
from gen_plugins.vllm.settings import DEFAULT

router = APIRouter()


class SearchRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    prompt: str | list[Annotated[StrictInt, Field(ge=0)]] | None = None
    messages: list[dict[str, Any]] | None = None
    trie: str = DEFAULT
    include: list[StrictInt | StrictStr] | None = None
    exclude: list[StrictInt | StrictStr] | None = None
    num_beams: int = 10
    max_new_tokens: int | None = SearchOptions.max_new_tokens
    length_penalty: float = SearchOptions.length_penalty
    renormalize: Renormalize = SearchOptions.renormalize
    score_eos: bool = SearchOptions.score_eos
    do_sample: bool = SearchOptions.do_sample
    temperature: float = SearchOptions.temperature
    seed: int | None = SearchOptions.seed
    model: str | None = None
    priority: int = 0
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def _error(message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> JSONResponse:
    kind = "BadRequestError" if status == HTTPStatus.BAD_REQUEST else "InternalServerError"
    return JSONResponse({"error": {"message": message, "type": kind, "code": status}}, status)


@router.get("/v1/tries")
async def list_tries(raw_request: Request) -> JSONResponse:
    front = front_of(raw_request.app.state.engine_client)
    tries = [
        {
            "name": name,
            "version": snapshot.version,
            "items": item_count(snapshot.trie),
            "sequences": len(snapshot.trie),
            "max_length": snapshot.trie.max_length,
        }
        for name, snapshot in sorted(front.catalog.current.items() if front else ())
    ]
    return JSONResponse({"object": "list", "data": tries})


@router.post("/v1/trie/search")
@with_cancellation
async def search(request: SearchRequest, raw_request: Request) -> JSONResponse:
    if (front := front_of(raw_request.app.state.engine_client)) is None:
        return _error("start the server with --guided-decoding-backend trie")
    try:
        with refusals():
            return await _search(front, request, raw_request)
    except Refusal as refusal:
        return _error(str(refusal))
    except Interrupted as error:
        return _error(f"the search was interrupted: {error}", HTTPStatus.INTERNAL_SERVER_ERROR)


async def _search(front: Front, request: SearchRequest, raw_request: Request) -> JSONResponse:
    options = SearchOptions(**request.model_dump(include=set(SearchOptions.__dataclass_fields__)))
    check_searchable(front.config, options.num_beams)
    front.catalog.get(request.trie)  # Here "none" is no name, but an error.
    constraint = await front.resolve_aside(
        Ask.named(request.trie, request.include, request.exclude)
    )
    assert constraint is not None and constraint.snapshot is not None
    version = constraint.snapshot.version
    serving, inner = _as_vllm_request(request, raw_request.app.state)
    if request.messages is None:
        rendered = await serving.render_completion_request(inner)
    else:
        rendered = await serving.render_chat_request(inner)
        constraint = online.as_chat(constraint, serving, inner)
    if hasattr(rendered, "error"):
        return JSONResponse(rendered.model_dump(), rendered.error.code)
    (prompt,) = rendered if request.messages is None else rendered[1]
    beams = Beams(front, constraint, prompt, options)
    passed_on = {"lora_request": serving._maybe_get_adapters(inner), "priority": inner.priority}
    await online_beams.run(serving.engine_client, beams, f"trie-{uuid.uuid4().hex}", passed_on)
    hits = [
        {
            "items": hit.items,
            "text": beams.text(hit, skip_special_tokens=False),
            "token_ids": hit.token_ids,
            "logprob": max(hit.logprob, -sys.float_info.max),  # JSON has no -inf.
            "score": max(hit.score, -sys.float_info.max),
        }
        for hit, *_ in beams.results()
    ]
    return JSONResponse({"trie": request.trie, "version": version, "hits": hits})


def _as_vllm_request(request: SearchRequest, state: Any) -> tuple[Any, Any]:
    """So that the prompt is rendered and checked exactly as vLLM's own routes do it."""
    if (request.prompt is None) == (request.messages is None):
        raise InputError("give either prompt or messages")
    shared = request.model_dump(include={"model", "priority", "cache_salt"}) | {"max_tokens": 1}
    try:
        if request.messages is None:
            return state.openai_serving_completion, CompletionRequest(
                prompt=request.prompt, **shared
            )
        chat = request.model_dump(include={"messages", "chat_template_kwargs"})
        return state.openai_serving_chat, ChatCompletionRequest(**chat, **shared)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, first['loc'][:2]))}: {first['msg']}") from None
