"""What one client's heaviest legal requests do to other clients, on a real server.

`python -m benchmarks.stalls streams` or `... turns` runs just one of the two tables.
"""

import json
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from itertools import chain, pairwise, starmap
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import TokenizersBackend

from benchmarks.timing import Table, Target, duration, show
from benchmarks.workloads import LEVELS, semantic_ids
from gen_plugins import Trie
from tests.rig import serve, tiny_llama
from tests.rig.settings import SITE
from tests.vllm.trie.world import byte_tokenizer, metric

ITEMS, VOCABULARY, PROMPTS = 2_000_000, 2048, 32
TURNS = range(3)
ROOT = Path(__file__).parents[1]
EXCLUDING = "A completion with `trie_exclude` of 1,000,000 ids"
REFUSED = "As many ids in a completion for an unknown model, which vLLM only parses"


def post(server, path, body):
    """`body` is already bytes, so that writing it does not hold up the stream's reader."""
    request = Request(f"{server.url}/v1/{path}", body, {"Content-Type": "application/json"})
    return build_opener(ProxyHandler({})).open(request, timeout=600)


def longest_gap(server, path, body):
    """A request's time, and a stream's longest wait meanwhile: whole, and less the model's time."""
    free = {"prompt": "w5", "max_tokens": 4000, "ignore_eos": True, "temperature": 0}
    free |= {"stream": True, "vllm_xargs": {"trie": "none"}}
    body, arrivals, done = json.dumps(body).encode(), [], threading.Event()
    with post(server, "completions", json.dumps(free).encode()) as stream:

        def read():
            for line in stream:
                if line.strip():
                    arrivals.append(time.monotonic())
                    if done.is_set():
                        return

        stream.readline()
        arrivals.append(start := time.monotonic())
        (reader := threading.Thread(target=read)).start()
        try:
            post(server, path, body).read()
        except HTTPError as error:
            assert error.code == 404 and b'"unknown"' in body, error.read()
        finally:
            seconds = time.monotonic() - start
            done.set()
            reader.join()
    assert arrivals[-1] > start + seconds, "the stream ended before the request did"
    ends, in_model = np.fromfile(Path(server.model).with_name("clock")).reshape(-1, 2).T

    def own_part(first, last):
        """Only one step made the token late. Any others ran on while the API server stood still."""
        steps = (first < ends) & (ends <= last)
        return last - first - np.minimum(in_model[steps], ends[steps] - first).max(initial=0)

    return seconds, np.diff(arrivals).max(), max(starmap(own_part, pairwise(arrivals)))


def sku(number):
    return f"sku-{number:08}"


def words(number):
    return "".join(f"w{100 + number // 100**place % 100}" for place in range(3))


def cases(turn):
    """A name, a route and a body. The bodies of each turn are new to the server's caches."""
    one = {"prompt": "w7", "num_beams": 4, "max_new_tokens": LEVELS}
    batch = one | {"prompt": None, "prompts": [f"w{n}" for n in range(10, 10 + PROMPTS)]}
    many, most = range(turn, turn + 100_000), range(turn, turn + 1_000_000)
    boost = {str(n * 7): n % 5 for n in many}
    own = [list(range(n, 700_000, 7000)) for n in range(PROMPTS)]
    texts = {"include": [sku(n + 500_000) for n in most], "exclude": list(map(sku, most))}
    for name, plain, heavy in (
        ("No rule", one, {}),
        ("`$in` of 100,000 strings", one, {"where": {"brand": {"$in": list(map(sku, many))}}}),
        ("A new `where` on a number", one, {"where": {"price": {"$lt": 0.5 + turn / 100}}}),
        ("`exclude` of 1,000,000 ids", one, {"exclude": list(most)}),
        ("`include` and `exclude`, 1,000,000 strings each", one | {"trie": "skus"}, texts),
        ("`boost` by an attribute", one, {"boost": f"lift{turn}"}),
        (f"`boost` of 100,000 ids for {PROMPTS} prompts", batch, {"boost": boost}),
        ("The same, with each prompt's own `exclude`", batch, {"boost": boost, "exclude": own}),
    ):
        yield name, "trie/search", plain | heavy
    for field, values in ("items", list(many)), ("choices", list(map(words, many))):
        yield f"A score of 100,000 `{field}`", "trie/score", {"prompt": "w7", field: values}
    sampled, choices = {"prompt": "w7", "max_tokens": 8}, list(map(words, most[:500_000]))
    for name, fields in (
        (EXCLUDING, {"vllm_xargs": {"trie_exclude": list(most)}}),
        (REFUSED, {"vllm_xargs": {"other": list(most)}, "model": "unknown"}),
        (
            "A completion with a `choice` of 500,000 strings",
            {"structured_outputs": {"choice": choices}},
        ),
    ):
        yield name, "completions", sampled | fields


def start(folder):
    vocabulary = {f"w{n}": n for n in range(VOCABULARY - 1)} | {"a": VOCABULARY - 1}
    backend = Tokenizer(models.WordLevel(vocabulary, "w0"))
    backend.pre_tokenizer = pre_tokenizers.Split("w", "merged_with_next")
    backend.decoder = decoders.Fuse()
    tokenizer = TokenizersBackend(tokenizer_object=backend, eos_token="w2")
    tiny_llama(folder / "model", tokenizer, max_position_embeddings=4096)
    rng, codes = np.random.default_rng(0), semantic_ids(ITEMS)
    attributes = {name: rng.random(ITEMS) for name in ("price", *(f"lift{n}" for n in TURNS))}
    attributes["brand"] = list(map(sku, rng.integers(0, 200_000, ITEMS).tolist()))
    Trie.from_sequences(codes, attributes=attributes).save(folder / "ids.trie")
    Trie.from_sequences(codes, item_ids=map(sku, range(ITEMS))).save(folder / "skus.trie")
    return served(folder)


def served(folder):
    return serve(
        folder / "model",
        *("--guided-decoding-trie-path", folder / "ids.trie", f"skus={folder / 'skus.trie'}"),
        "--guided-decoding-trie-routes",
        max_model_len=4096,
        worker_extension_cls="benchmarks.device_clock.Extension",
        env={"DEVICE_CLOCK": str(folder / "clock"), "PYTHONPATH": f"{SITE}:{ROOT}"},
    )


def streams():
    measured = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, start(Path(folder)) as server:
        longest_gap(server, "trie/search", {"prompt": "w7"})  # Warms the server up.
        for name, path, body in chain.from_iterable(map(cases, TURNS)):
            measured[name].append(longest_gap(server, path, body))
    figures = {name: np.median(turns, 0) for name, turns in measured.items()}
    rows = [[name, *map(duration, own)] for name, own in figures.items()]
    gaps = {name: 1000 * own[2] for name, own in figures.items()}
    del gaps[REFUSED]
    groups = {
        "score": [gaps.pop(name) for name in figures if name.startswith("A score")],
        "million ids on an OpenAI route": [gaps.pop(EXCLUDING)],
        "rules or choices": gaps.values(),
    }
    yield Table(
        "One request beside another's stream",
        f"A real server on a tiny model, with {ITEMS:,} IDs. One client streams, while another "
        "sends a heavy request that the server has not seen. The first eight are searches of 4 "
        "beams. The targets are for the last column, which leaves out the CPU time of the model "
        "and of what would be GPU kernels. The unknown model has no target: it shows what vLLM's "
        f"own parsing costs. Each figure is the median of {len(TURNS)} turns.",
        ["Request", "It takes", "The stream's longest gap", "Less the model"],
        rows,
        [
            Target(f"vLLM: a stream's gap from another's {what}", max(own), 100, True, " ms")
            for what, own in groups.items()
        ],
    )


SHOP_ITEMS, MOST_QUEUED, SECONDS = 300_000, 100, 20
SEATS = MOST_QUEUED // 2  # How many light requests the line lets into the engine.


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


def turns():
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


def run():
    yield from streams()
    yield from turns()


if __name__ == "__main__":
    show({"streams": streams, "turns": turns, "": run}["".join(sys.argv[1:])]())
