"""What one client's heaviest legal requests do to other clients, on a real server."""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import psutil

from benchmarks.timing import Table, Target, duration, show
from benchmarks.workloads import semantic_ids
from gen_plugins import Trie
from tests.rig import serve, tiny_llama
from tests.vllm.trie.world import byte_tokenizer, metric

SHOP_ITEMS, MOST_QUEUED, SECONDS = 300_000, 100, 20
SEATS = MOST_QUEUED // 2  # How many light requests the line lets into the engine.


def post(server, path, body):
    request = Request(f"{server.url}/v1/{path}", body, {"Content-Type": "application/json"})
    return build_opener(ProxyHandler({})).open(request, timeout=600)


def heavy_requests():
    """A name, a route, its bodies, and how many of its requests to the engine make one turn."""

    def prompts(count):
        return [f"Shopper {n}:" for n in range(count)]

    defined = {c: {"anyOf": [{"pattern": f"^i|{c}{n}"} for n in range(20)]} for c in "AB"}
    defined["P"] = {"type": "string", "x-trie": "names"}
    field = {"allOf": [{"$ref": f"#/$defs/{name}"} for name in "PAB"]}
    schemas = [
        {
            "type": "object",
            "properties": {f"f{copy}-{n}": field for n in range(20)},
            "$defs": defined,
        }
        for copy in range(22)
    ]
    think = {"n": 256, "max_tokens": 8, "until": "</think>"}
    ones = {"do_sample": True, "seed": list(range(256)), "beam_widths": [1] * 65_000}
    rules = {"where": [{"price": {"$gt": n / 1000}} for n in range(256)], "boost": "price"}
    for name, body, turn in (
        ("64 prompts with `think.n` of 256", {"prompts": prompts(64), "think": think}, SEATS // 2),
        ("1,024 prompts at 8,192 beams", {"prompts": prompts(1024), "num_beams": 8192}, 3),
        ("`max_nodes` of 100,000", {"prompt": "a", "exact": True, "max_nodes": 100_000}, SEATS),
        ("256 seeds, and 65,000 `beam_widths`", {"prompts": prompts(256), **ones}, SEATS),
        (
            "256 prompts with a `where` each, and a `boost`",
            {"prompts": prompts(256), **rules},
            SEATS,
        ),
        ("128 light prompts", {"prompts": prompts(128), "num_beams": 2}, SEATS),
    ):
        yield name, "trie/search", [body], turn
    bodies = [
        {"prompt": "a", "max_tokens": 4, "structured_outputs": {"json": own}} for own in schemas
    ]
    yield "22 schemas of 20 fields with 20 × 20 patterns", "completions", bodies, len(bodies)


def beside(server, path, bodies, turn):
    """Send heavy requests, and watch the server until they end or their clients leave."""
    family = [root := psutil.Process(server.pid), *root.children(recursive=True)]

    def memory():
        return sum(process.memory_full_info().pss for process in family)

    def cpu():
        return sum(sum(process.cpu_times()[:2]) for process in family)

    def ended():
        return metric(server, "vllm:request_success_total")

    def seconds(function, *arguments):
        start = time.monotonic()
        function(*arguments)
        return time.monotonic() - start

    def heavy(body):
        with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=SECONDS)) as client:
            client.request("POST", f"/v1/{path}", body, {"Content-Type": "application/json"})
            try:
                return str(client.getresponse().status)
            except TimeoutError:
                return "left"

    def small():
        before = ended()
        wait = seconds(
            lambda: post(server, "trie/search", b'{"prompt": "b", "num_beams": 2}').read()
        )
        return wait, (ended() - before - 1) / turn

    def schema():
        plain = {"type": "string", "x-trie": "names"}
        body = {"prompt": "b", "max_tokens": 1, "structured_outputs": {"json": plain}}
        return seconds(lambda: post(server, "completions", json.dumps(body).encode()).read())

    def during(probe, pause):
        figures = [probe()]
        while not all(answer.done() for answer in answers):
            time.sleep(pause)
            figures.append(probe())
        return np.max(figures, 0)

    level = memory()
    with ThreadPoolExecutor(len(bodies) + 4) as pool:
        answers = [pool.submit(heavy, json.dumps(body).encode()) for body in bodies]
        probes = (
            (lambda: seconds(server.get, "/health", 600), 0.1),
            (small, 0.5),
            (schema, 2),
            (memory, 0.5),
        )
        watching = [pool.submit(during, *probe) for probe in probes]
        health, (wait, turns), of_schema, peak = (own.result() for own in watching)
    start, used = time.monotonic(), -np.inf
    while (now := cpu()) - used > 0.1:  # Until the server is idle again.
        used = now
        time.sleep(1)
    outcome = ", ".join(sorted({answer.result() for answer in answers}))
    return (
        outcome,
        wait,
        turns,
        of_schema,
        health,
        (peak - level) / 2**30,
        time.monotonic() - start - 1,
    )


def start_shop(folder):
    tokenizer, rng = byte_tokenizer(codes=2000), np.random.default_rng(0)
    model = tiny_llama(folder / "model", tokenizer)
    prices = {"price": rng.random(SHOP_ITEMS)}
    Trie.from_sequences(semantic_ids(SHOP_ITEMS), attributes=prices).save(folder / "ids.trie")
    Trie.from_strings([f"item {n}" for n in range(9000)], tokenizer).save(folder / "names.trie")
    paths = "--guided-decoding-trie-path", folder / "ids.trie", f"names={folder / 'names.trie'}"
    return serve(
        model, *paths, "--guided-decoding-trie-routes", timeout=900, max_num_queued_reqs=MOST_QUEUED
    )


def run():
    with tempfile.TemporaryDirectory() as folder, start_shop(Path(folder)) as server:
        beside(server, "trie/search", [{"prompt": "a"}], 1)  # Warms the server up.
        measured = {}
        for name, *request in heavy_requests():
            measured[name] = beside(server, *request)
            print(name, *measured[name], sep="; ", file=sys.stderr)
    _, _, waits, _, health, growth, _ = zip(*measured.values(), strict=True)
    yield Table(
        "A small search beside a heavy request",
        f"A real server on a tiny model, with {SHOP_ITEMS:,} IDs and `--max-num-queued-reqs` "
        f"{MOST_QUEUED}. The heavy request's client leaves after {SECONDS} s. Meanwhile others "
        "send searches of 2 beams, a plain schema and `/health`, and the worst of each is shown. "
        "A turn is as many of the heavy request's requests as the line lets into the engine at "
        "once. The turns are those that ended while the small search waited.",
        [
            "Request",
            "Status",
            "The small search",
            "Turns",
            "A plain schema",
            "`/health`",
            "More memory",
            "Idle after",
        ],
        [
            [
                name,
                status,
                duration(wait),
                f"{n:.1f}",
                duration(plain),
                duration(ping),
                f"{gib:.2f} GiB",
                f"{idle:.0f} s",
            ]
            for name, (status, wait, n, plain, ping, gib, idle) in measured.items()
        ],
        [
            Target(
                "vLLM: a small search's wait beside a heavy request", max(waits), 2, True, " turns"
            ),
            Target("vLLM: `/health` beside a heavy request", max(health), 0.5, True, " s"),
            Target("vLLM: memory that a heavy request adds", max(growth), 1, True, " GiB"),
        ],
    )


if __name__ == "__main__":
    show(run())
