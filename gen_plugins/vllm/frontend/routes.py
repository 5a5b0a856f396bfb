"""The routes that search, score and list the tries. All are under /v1, which `--api-key` guards."""

import asyncio
import sys
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from itertools import starmap
from typing import Any

import msgspec
import numpy as np
from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from gen_plugins.beam.hits import Hit
from gen_plugins.errors import InputError
from gen_plugins.trie.facts import schema_of
from gen_plugins.trie.trie import item_count, view_of
from gen_plugins.vllm.catalogs.recipes import Constraint
from gen_plugins.vllm.catalogs.resolver import run_aside
from gen_plugins.vllm.compat import with_cancellation
from gen_plugins.vllm.frontend import bodies
from gen_plugins.vllm.frontend.beam_text import text_after
from gen_plugins.vllm.frontend.bodies import Body, Declined, ScoreRequest, SearchRequest
from gen_plugins.vllm.frontend.drivers import AsyncDriver
from gen_plugins.vllm.frontend.front_end import FrontEnd, front_end_of
from gen_plugins.vllm.frontend.job import Interrupted, Job
from gen_plugins.vllm.frontend.large_json import PIECE_BYTES
from gen_plugins.vllm.frontend.line import Caller
from gen_plugins.vllm.frontend.prompts import Rendered
from gen_plugins.vllm.frontend.refusals import Refusal, refusals
from gen_plugins.vllm.frontend.scores import ScoreBatch
from gen_plugins.vllm.frontend.searches import SearchBatch
from gen_plugins.vllm.settings import DEFAULT

router = APIRouter()

MAX_SCORES, MAX_ALL_THOUGHTS = 2_000_000, 16_384  # For all prompts of one request.
_LOWEST = -sys.float_info.max  # JSON has no -inf.
_SHORT_BODY_BYTES = 4096  # A longer body is checked in a thread, so that other requests go on.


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


def _documented(body: type[Body]) -> dict[str, Any]:
    return {"requestBody": {"content": {"application/json": {"schema": body.model_json_schema()}}}}


@router.post("/v1/trie/search", openapi_extra=_documented(SearchRequest))
async def search(raw_request: Request) -> Response:
    """The catalog's best items after each prompt."""
    return await _respond(_search, SearchRequest, raw_request)


@router.post("/v1/trie/score", openapi_extra=_documented(ScoreRequest))
async def score(raw_request: Request) -> Response:
    """The log-probability of chosen items or texts after each prompt."""
    return await _respond(_score, ScoreRequest, raw_request)


async def _respond(
    handler: Callable[..., Awaitable[Response]], kind: type[Body], raw_request: Request
) -> Response:
    if (front_end := front_end_of(raw_request.app.state.engine_client)) is None:
        return _error("start the server with --guided-decoding-backend trie")
    try:
        with refusals():
            text = await raw_request.body()
            body = await run_aside(kind.read, text, inline=len(text) <= PIECE_BYTES)
            return await with_cancellation(handler)(body, raw_request, front_end)
    except Refusal as refusal:
        return _error(str(refusal))
    except Declined as declined:
        (response,) = declined.args
        return JSONResponse(response.model_dump(), response.error.code)
    except Interrupted as error:
        return _error(f"the search was interrupted: {error}", HTTPStatus.INTERNAL_SERVER_ERROR)


async def _search(body: SearchRequest, raw_request: Request, front_end: FrontEnd) -> Response:
    state, count, written = raw_request.app.state, bodies.count_prompts(body), 0
    is_short = len(await raw_request.body()) <= _SHORT_BODY_BYTES
    batch = await run_aside(SearchBatch, front_end, vars(body), count, inline=is_short)
    if (think := batch.request.think) and (total := count * think.n) > MAX_ALL_THOUGHTS:
        raise InputError(f"this would be {total:,} thoughts; the limit is {MAX_ALL_THOUGHTS:,}")

    def job(number: int, prompt: Rendered) -> Job[bytes]:
        nonlocal written
        (search := batch.search(number, prompt)).refuse_if_empty()
        yield from search.run()
        written += search.written
        return _kept({"hits": [_shown(hit, prompt, body) for hit in search.hits()]})

    prompts = await bodies.render(body, state, front_end)
    driver = AsyncDriver(state.engine_client, Caller(body.priority), is_quick=batch.is_quick)
    jobs = list(starmap(job, enumerate(prompts)))
    results = await driver.run(jobs, batch.window, batch.tokens_each)
    return _reply(body, batch.served, results, prompts, written)


def _shown(hit: Hit, prompt: Rendered, body: SearchRequest) -> dict[str, Any]:
    tokenizer, thought = prompt.front_end.tokenizer, hit.thought_ids or []
    shown = {
        "items": hit.items,
        "text": text_after(tokenizer, prompt.token_ids + thought, hit.token_ids, skip=False),
        "token_ids": hit.token_ids,
        "logprob": max(hit.logprob, _LOWEST),
        "score": max(hit.score, _LOWEST),
        "proven": hit.proven,
    }
    if body.logprobs:
        shown["token_logprobs"] = [max(each, _LOWEST) for each in hit.token_logprobs or ()]
    if body.think is not None:
        text = text_after(tokenizer, prompt.token_ids, thought, skip=False)
        shown |= {"thought_ids": thought, "thought": text}
    return shown


async def _score(body: ScoreRequest, raw_request: Request, front_end: FrontEnd) -> Response:
    state, given = raw_request.app.state, vars(body)
    if body.choices is None and body.trie is None:
        given = given | {"trie": DEFAULT}
    batch = await run_aside(ScoreBatch, front_end, given, bodies.count_prompts(body))
    if sum(batch.counts) > MAX_SCORES:
        raise InputError(f"one request may have {MAX_SCORES:,} scores. Send fewer prompts")

    def job(number: int, prompt: Rendered) -> Job[bytes]:
        result = {"scores": (yield from batch.job(number, prompt)).clip(min=_LOWEST).tolist()}
        if batch.served and batch.lists[number][1] is None:
            items = view_of(batch.served.trie).contents.items
            result["items"] = list(dict.fromkeys(items.id_list(np.arange(len(items)))))
        return _kept(result)

    prompts = await bodies.render(body, state, front_end)
    driver = AsyncDriver(state.engine_client, Caller(body.priority), is_quick=False)
    jobs = list(starmap(job, enumerate(prompts)))
    results = await driver.run(jobs, len(prompts), max(1, *batch.counts))
    return _reply(body, batch.served, results, prompts, batch.written)


def _kept(result: dict[str, Any]) -> bytes:
    """A prompt's result, as it waits for the others. A batch can have a gigabyte of JSON."""
    return zlib.compress(msgspec.json.encode(result), 1)


def _reply(
    body: Body, served: Constraint | None, results: list[bytes], prompts: list[Rendered], wrote: int
) -> Response:
    read = sum(len(prompt.token_ids) for prompt in prompts)
    rest: dict[str, Any] = {"trie": served.name, "version": served.recipe.version} if served else {}
    usage = {"prompt_tokens": read, "completion_tokens": wrote, "total_tokens": read + wrote}
    end = b"," + msgspec.json.encode(rest | {"usage": usage})[1:]  # With the reply's closing brace.
    if body.prompts is None:
        return Response(zlib.decompress(results[0])[:-1] + end, media_type=JSONResponse.media_type)

    async def pieces() -> AsyncIterator[bytes]:
        for number, result in enumerate(results):
            yield (b"," if number else b'{"results":[') + zlib.decompress(result)
            await asyncio.sleep(0)
        yield b"]" + end

    return StreamingResponse(pieces(), media_type=JSONResponse.media_type)
