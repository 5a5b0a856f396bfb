"""`gen-plugins bench`: the throughput, latency and errors of a server's search route."""

import json
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from gen_plugins.beam.options import check_count
from gen_plugins.errors import InputError
from gen_plugins.progress import progress_bar

from . import flags
from .lines import SEARCH_FIELDS, Lines
from .load import Outcome, Server
from .output import print_table

MAX_CONCURRENCY = 4096  # Each client is a thread and a socket.
_PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}


def bench(
    url: Annotated[str, typer.Argument(help="A vLLM server, such as http://127.0.0.1:8000.")],
    source: Annotated[
        Path, typer.Option("--input", help="JSON Lines of prompts; - is standard input.")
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
    server, lines = Server(url, api_key, timeout), Lines(source)
    if not (bodies := _bodies(lines, shared, requests)):
        raise InputError(f"{source} has no line that could be sent")
    server.check()
    count, outcomes = requests or len(bodies), []
    with progress_bar(shown=True) as report:
        start = time.perf_counter()
        for outcome in server.load(islice(cycle(bodies), count), min(concurrency, count)):
            outcomes.append(outcome)
            report(f"Sending: {len(outcomes):,} requests", len(outcomes) / count)
        figures = summary(outcomes, time.perf_counter() - start)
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
            own = {key: line.given[key] for key in SEARCH_FIELDS if key in line.given}
            bodies.append(json.dumps(shared | own).encode())
        if len(bodies) == most:
            break
    return bodies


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
    print_table(
        [
            ("requests", f"{figures['requests']:,}"),
            ("failed", f"{figures['failed']:,}"),
            ("time", f"{figures['seconds']:,.2f} s"),
            ("requests a second", f"{figures['requests_per_second']:,.2f}"),
            *((f"latency, {name}", f"{1000 * seconds:,.1f} ms") for name, seconds in latency),
            *((kind, f"{own['count']:,}; the first: {own['first']}") for kind, own in errors),
        ]
    )
