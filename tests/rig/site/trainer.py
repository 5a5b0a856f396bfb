"""What a trainer brings that owns an `AsyncLLM`: a worker extension, and calls of its own."""

import asyncio
from dataclasses import asdict

from fastapi.responses import JSONResponse

from gen_plugins import GenPluginsError
from gen_plugins.vllm import search_async


class Extension:
    """For `--worker-extension-cls`, of which an engine can have only one."""


async def middleware(request, call_next):
    """`/search_async` calls it with its body as the arguments, and cancels it after `seconds`."""
    if request.url.path == "/routes":  # Also those that the app leaves out of its OpenAPI page.
        routes = request.app.routes
        return JSONResponse(
            [
                (own.path, sorted(getattr(own, "methods", None) or ["POST"]))
                for own in routes
                if not hasattr(own, "routes")
            ]
        )
    if request.url.path != "/search_async":
        return await call_next(request)
    arguments = await request.json()
    seconds, engine = arguments.pop("seconds", None), request.app.state.engine_client
    try:
        hits = await asyncio.wait_for(search_async(engine, **arguments), seconds)
    except (GenPluginsError, TimeoutError) as error:
        return JSONResponse(repr(error), 400)
    return JSONResponse(list(map(asdict, hits)))
