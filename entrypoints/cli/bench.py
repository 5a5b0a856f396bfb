"""`gen-plugins bench`: the throughput, latency and errors of a server's search route."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from gen_plugins.beam.options import check_count
from gen_plugins.errors import InputError
from gen_plugins.progress import progress_bar

from . import flags
from .lines import SEARCH_FIELDS, Lines
from .output import print_table

MAX_CONCURRENCY = 4096  # Each client has a socket.
_SEARCH, _TRIES = "/v1/trie/search", "/v1/tries"
_PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
_ADVICE = {
    "HTTP 401": ". Give its key with --api-key",
    "HTTP 404": ". Start it with --guided-decoding-trie-routes",
}


class Outcome(NamedTuple):
    """How one request went."""

    seconds: float
    error: str | None = None  # Its kind, such as "HTTP 400".
    message: str = ""


def bench(
    url: Annotated[str, typer.Argument(help="A vLLM server, such as http://127.0.0.1:8000.")],
    source: Annotated[
        Path, typer.Option("--input", help="A file of prompts; - is standard input.")
    ],
    concurrency: Annotated[int, typer.Option(help="How many requests are open at once.")] = 8,
    requests: Annotated[
        int | None, typer.Option(help="How many to send. Default: one for each line.")
    ] = None,
    trie: Annotated[str | None, typer.Option(help="A served trie's name.")] = None,
    num_beams: Annotated[
        int | None, typer.Option("--num-beams", "-n", help="How many hits. Default: 10.")
    ] = None,
    body: Annotated[
        str | None, typer.Option(help="More fields for every request.", metavar="JSON")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(help="The server's key.", envvar="VLLM_API_KEY")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for each answer.")] = 600,
    prompt_column: flags.PromptColumn = "prompt",
    format: flags.Format = None,
    encoding: flags.Encoding = None,
    delimiter: flags.Delimiter = None,
    header: flags.Header = None,
    as_json: flags.AsJson = False,
) -> None:
    """Put load on a server's search route, and measure how it answers."""
    check_count("--concurrency", concurrency, high=MAX_CONCURRENCY)
    if requests is not None:
        check_count("--requests", requests, high=10**9)
    if not 0 < timeout <= 86_400:
        raise InputError(f"--timeout must be over 0 and at most 86,400 seconds, not {timeout}")
    shared = {} if body is None else flags.json_object(body, "--body")
    shared |= {k: v for k, v in (("trie", trie), ("num_beams", num_beams)) if v is not None}
    if not url.startswith(("http://", "https://")) or "?" in url or "@" in url:
        raise InputError("the URL must start with http:// or https://, and have no user or query")
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise InputError("the API key must be printable ASCII")
    if not (bodies := _bodies(lines := Lines(source, locals()), shared, requests)):
        raise InputError(f"{source} has no line that could be sent")
    root, count = url.rstrip("/").removesuffix(_SEARCH).removesuffix("/v1"), requests or len(bodies)

    def check(outcome: Outcome) -> None:
        if error := outcome.error:
            advice = _ADVICE.get(error, "")
            raise InputError(f"cannot use {url}: {error}, {outcome.message}{advice}")

    def note(outcome: Outcome) -> None:
        outcomes.append(outcome)
        report(f"Sending: {len(outcomes):,} requests", len(outcomes) / count)

    asyncio.run(_send(root + _TRIES, iter([None]), 1, api_key, timeout, check))
    outcomes: list[Outcome] = []
    with progress_bar(shown=True) as report:
        each, clients = islice(cycle(bodies), count), min(concurrency, count)
        seconds = asyncio.run(_send(root + _SEARCH, each, clients, api_key, timeout, note))
    figures = summary(outcomes, seconds)
    if as_json:
        print(json.dumps(figures))
    else:
        _print_summary(figures)
    if failed := figures["failed"] + lines.failed:
        raise InputError(f"{failed:,} of the lines or requests failed")


def _bodies(lines: Lines, shared: dict[str, Any], most: int | None) -> list[bytes]:
    """Every request is encoded beforehand, so that the clients do little but wait."""
    bodies: list[bytes] = []
    for (line,) in lines.batches(1, None):
        if not line.error:
            own = {key: line.fields[key] for key in SEARCH_FIELDS if key in line.fields}
            bodies.append(json.dumps(shared | own).encode())
        if len(bodies) == most:
            break
    return bodies


async def _send(
    url: str,
    bodies: Iterator[bytes | None],
    clients: int,
    api_key: str | None,
    timeout: float,
    note: Callable[[Outcome], None],
) -> float:
    """POST each body, or GET for None, with no proxy and no retry. Returns the seconds it took."""
    import httpx

    headers = {"Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
    tls = httpx.create_ssl_context()  # It is slow to make, so the clients share one.

    async def client() -> None:
        async with httpx.AsyncClient(verify=tls, timeout=timeout, trust_env=False) as http:
            for body in bodies:
                method = "POST" if body else "GET"
                sent, kind, message = time.perf_counter(), None, ""
                try:
                    reply = await http.request(method, url, content=body, headers=headers)
                    if reply.status_code != 200:
                        kind, message = f"HTTP {reply.status_code}", reply.text
                        with suppress(KeyError, RecursionError, TypeError, ValueError):
                            message = str(reply.json()["error"]["message"])
                except Exception as error:  # A wrong URL raises more than httpx's own errors.
                    kind, message = type(error).__name__, str(error)
                note(Outcome(time.perf_counter() - sent, kind, message[:300]))

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return time.perf_counter() - start


def summary(outcomes: list[Outcome], seconds: float) -> dict[str, Any]:
    """The figures of a run. Rate and latency count only successes, since a refusal is quick."""
    times = [outcome.seconds for outcome in outcomes if not outcome.error]
    errors: dict[str, Any] = {}
    for _, kind, message in outcomes:
        if kind:
            errors.setdefault(kind, {"count": 0, "first": message})["count"] += 1
    latency = {}
    if times:
        values = np.percentile(times, list(_PERCENTILES.values())).tolist()
        latency = {"mean": sum(times) / len(times), **dict(zip(_PERCENTILES, values, strict=True))}
    return {
        "requests": len(outcomes),
        "failed": len(outcomes) - len(times),
        "seconds": seconds,
        "requests_per_second": len(times) / seconds,
        "latency_seconds": latency,
        "errors": errors,
    }


def _print_summary(figures: dict[str, Any]) -> None:
    latency, errors = figures["latency_seconds"].items(), figures["errors"].items()
    rows = [
        ("requests", f"{figures['requests']:,}"),
        ("failed", f"{figures['failed']:,}"),
        ("time", f"{figures['seconds']:,.2f} s"),
        ("requests a second", f"{figures['requests_per_second']:,.2f}"),
        *((f"latency, {name}", f"{1000 * seconds:,.1f} ms") for name, seconds in latency),
        *((kind, f"{own['count']:,}; the first: {own['first']}") for kind, own in errors),
    ]
    print_table(rows)
