"""The routes that search, score and list the tries. All are under /v1, which `--api-key` guards."""

import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from http import HTTPStatus
from typing import Any

import msgspec
import numpy as np
from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from gen_plugins.beam.hits import Hit
from gen_plugins.beam.search import NOT_A_NUMBER
from gen_plugins.errors import InputError
from gen_plugins.trie.facts import schema_of
from gen_plugins.trie.trie import item_count
from gen_plugins.vllm.catalogs.recipes import Constraint
from gen_plugins.vllm.catalogs.resolver import run_aside
from gen_plugins.vllm.compat import with_cancellation
from gen_plugins.vllm.frontend import batches, online
from gen_plugins.vllm.frontend.beam_text import text_after
from gen_plugins.vllm.frontend.bodies import Body, Declined, Prompts, ScoreRequest, SearchRequest
from gen_plugins.vllm.frontend.front_end import FrontEnd, front_end_of
from gen_plugins.vllm.frontend.job import Interrupted, Job
from gen_plugins.vllm.frontend.large_json import PIECE_BYTES
from gen_plugins.vllm.frontend.online_beams import refuse_if_nothing_fits
from gen_plugins.vllm.frontend.refusals import Refusal, refusals
from gen_plugins.vllm.frontend.scores import Scores
from gen_plugins.vllm.settings import DEFAULT

router = APIRouter()

MAX_SCORES, MAX_ALL_THOUGHTS = 2_000_000, 16_384  # For all prompts of one request.
_LOWEST = -sys.float_info.max  # JSON has no -inf.
_FEW_HITS = 1024  # A reply with more is written in a thread, so that other requests go on.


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
    front_end.store.get(body.trie)  # Here "none" is no name, but an error.
    state, given = raw_request.app.state, vars(body)
    prompts, inline = Prompts(body, state), online.is_quick(given)
    makers = await run_aside(batches.searches, front_end, given, len(prompts), inline=inline)
    if (thoughts := len(prompts) * ((body.think or {}).get("n") or 1)) > MAX_ALL_THOUGHTS:
        raise InputError(f"this would be {thoughts:,} thoughts; the limit is {MAX_ALL_THOUGHTS:,}")
    jobs = []
    for number, make in enumerate(makers):
        jobs.append(await run_aside(make, await prompts.render(number), inline=inline))
        refuse_if_nothing_fits(jobs[-1])
    await online.run(state.engine_client, jobs, prompts.passed_on())

    results = ({"hits": [_shown(hit, job, body) for hit in job.hits()]} for job in jobs)
    inline = len(jobs) * body.num_beams <= _FEW_HITS
    return await run_aside(_reply, body, jobs, jobs[0].constraint, results, inline=inline)


def _shown(hit: Hit, job: Job, body: SearchRequest) -> dict[str, Any]:
    tokenizer, thought = job.front_end.tokenizer, hit.thought_ids or []
    shown = {
        "items": hit.items,
        "text": text_after(tokenizer, job.prompt_ids + thought, hit.token_ids, skip=False),
        "token_ids": hit.token_ids,
        "logprob": max(hit.logprob, _LOWEST),
        "score": max(hit.score, _LOWEST),
        "proven": hit.proven,
    }
    if body.logprobs:
        shown["token_logprobs"] = [max(each, _LOWEST) for each in hit.token_logprobs or ()]
    if body.think is not None:
        text = text_after(tokenizer, job.prompt_ids, thought, skip=False)
        shown |= {"thought_ids": thought, "thought": text}
    return shown


async def _score(body: ScoreRequest, raw_request: Request, front_end: FrontEnd) -> Response:
    state, given = raw_request.app.state, vars(body)
    if body.choices is None:
        front_end.store.get(name := DEFAULT if body.trie is None else body.trie)
        given = given | {"trie": name}
    prompts, jobs, count = Prompts(body, state), [], 0
    makers = await run_aside(batches.scores, front_end, given, len(prompts), inline=False)
    for number, make in enumerate(makers):
        jobs.append(make(await prompts.render(number)))
        if (count := count + len(jobs[-1].candidates.places)) > MAX_SCORES:
            raise InputError(f"one request may have {MAX_SCORES:,} scores. Send fewer prompts")
    await online.run(state.engine_client, jobs, prompts.passed_on())

    results, constraint = map(_scores_of, jobs), jobs[0].candidates.constraint
    return await run_aside(_reply, body, jobs, constraint, results, inline=count <= _FEW_HITS)


def _scores_of(job: Scores) -> dict[str, Any]:
    if np.isnan(scores := job.scores()).any():
        raise Interrupted("error", NOT_A_NUMBER)
    return {"scores": scores.clip(min=_LOWEST).tolist()}


def _reply(
    body: Body, jobs: Sequence[Job], constraint: Constraint, results: Iterator[dict[str, Any]]
) -> Response:
    recipe = constraint.recipe
    served = {"trie": recipe.name, "version": recipe.version} if recipe.version else {}
    read, written = sum(len(job.prompt_ids) for job in jobs), sum(job.written for job in jobs)
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    # Each result is written by itself, so that no call holds the GIL for long.
    each = (msgspec.Raw(msgspec.json.encode(result)) for result in results)
    found = next(results) if body.prompts is None else {"results": list(each)}
    data = msgspec.json.encode(served | found | {"usage": usage})
    return Response(data, media_type=JSONResponse.media_type)
