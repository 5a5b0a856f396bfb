"""How long one client's heaviest legal requests stop another client's stream, on a real server."""

import json
import tempfile
import threading
import time
from collections import defaultdict
from itertools import chain
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import TokenizersBackend

from benchmarks.timing import Table, Target, duration, show
from benchmarks.workloads import LEVELS, semantic_ids
from gen_plugins import Trie
from tests.rig import serve, tiny_llama

ITEMS, VOCABULARY, PROMPTS = 2_000_000, 2048, 32
SEARCH_TOKENS, TURNS = 1024, range(3)


def post(server, path, body):
    """`body` is already bytes, so that writing it does not hold up the stream's reader."""
    request = Request(f"{server.url}/v1/{path}", body, {"Content-Type": "application/json"})
    return build_opener(ProxyHandler({})).open(request, timeout=600)


def longest_gap(server, path, body):
    """The longest wait for a token of a stream while a request is served, and that one's time."""
    free = {"prompt": "w5", "max_tokens": 4000, "ignore_eos": True, "temperature": 0}
    free |= {"stream": True, "vllm_xargs": {"trie": "none"}}
    body, arrivals, done = json.dumps(body).encode(), [], threading.Event()
    with post(server, "completions", json.dumps(free).encode()) as stream:

        def read():
            for line in stream:
                if line.strip():
                    arrivals.append(time.perf_counter())
                    if done.is_set():
                        return

        stream.readline()
        arrivals.append(start := time.perf_counter())
        (reader := threading.Thread(target=read)).start()
        try:
            post(server, path, body).read()
        finally:
            seconds = time.perf_counter() - start
            done.set()
            reader.join()
    assert arrivals[-1] > start + seconds, "the stream ended before the request did"
    return float(np.diff(arrivals).max()), seconds


def sku(number):
    return f"sku-{number:08}"


def words(number):
    return "".join(f"w{100 + number // 100**place % 100}" for place in range(3))


def cases(turn):
    """A name, a route, a light body and a heavy one. Each turn's are new to the server's caches."""
    one = {"prompt": "w7", "num_beams": 4, "max_new_tokens": LEVELS}
    batch = one | {"prompt": None, "prompts": [f"w{n}" for n in range(10, 10 + PROMPTS)]}
    many, most = range(turn, turn + 100_000), range(turn, turn + 1_000_000)
    boost = {str(n * 7): n % 5 for n in many}
    own = [list(range(n, 700_000, 7000)) for n in range(PROMPTS)]
    texts = {"include": [sku(n + 500_000) for n in most], "exclude": list(map(sku, most))}
    for name, plain, heavy in (
        ("`$in` of 100,000 strings", one, {"where": {"brand": {"$in": list(map(sku, many))}}}),
        ("A new `where` on a number", one, {"where": {"price": {"$lt": 0.5 + turn / 100}}}),
        ("`exclude` of 1,000,000 ids", one, {"exclude": list(most)}),
        ("`include` and `exclude`, 1,000,000 strings each", one | {"trie": "skus"}, texts),
        ("`boost` by an attribute", one, {"boost": f"lift{turn}"}),
        (f"`boost` of 100,000 ids for {PROMPTS} prompts", batch, {"boost": boost}),
        ("The same, with each prompt's own `exclude`", batch, {"boost": boost, "exclude": own}),
    ):
        yield name, "trie/search", plain, plain | heavy
    for field, values in ("items", list(many)), ("choices", list(map(words, many))):
        light, heavy = ({"prompt": "w7", field: own} for own in (values[:5000], values))
        yield f"A score of 100,000 `{field}`", "trie/score", light, heavy
    # vLLM parses the bodies of its own routes. So the light one has the same list, to no effect.
    sampled, choices = {"prompt": "w7", "max_tokens": 8}, list(map(words, most[:500_000]))
    light, heavy = (sampled | {"vllm_xargs": {key: list(most)}} for key in ("x", "trie_exclude"))
    yield "A completion with `trie_exclude` of 1,000,000 ids", "completions", light, heavy
    light = sampled | {"vllm_xargs": {"x": choices}}
    heavy = sampled | {"structured_outputs": {"choice": choices}}
    yield "A completion with a `choice` of 500,000 strings", "completions", light, heavy


def start(folder):
    vocabulary = {f"w{n}": n for n in range(VOCABULARY - 1)} | {"a": VOCABULARY - 1}
    backend = Tokenizer(models.WordLevel(vocabulary, "w0"))
    backend.pre_tokenizer = pre_tokenizers.Split("w", "merged_with_next")
    backend.decoder = decoders.Fuse()
    tokenizer = TokenizersBackend(tokenizer_object=backend, eos_token="w2")
    model = tiny_llama(folder / "model", tokenizer, max_position_embeddings=4096)
    rng, codes = np.random.default_rng(0), semantic_ids(ITEMS)
    attributes = {name: rng.random(ITEMS) for name in ("price", *(f"lift{n}" for n in TURNS))}
    attributes["brand"] = list(map(sku, rng.integers(0, 200_000, ITEMS).tolist()))
    Trie.from_sequences(codes, attributes=attributes).save(folder / "ids.trie")
    Trie.from_sequences(codes, item_ids=map(sku, range(ITEMS))).save(folder / "skus.trie")
    tries = "--guided-decoding-trie-path", folder / "ids.trie", f"skus={folder / 'skus.trie'}"
    settings = {"gen_plugins": {"routes": True, "search_tokens": SEARCH_TOKENS}}
    return serve(model, *tries, max_model_len=4096, additional_config=settings)


def run():
    measured = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, start(Path(folder)) as server:
        longest_gap(server, "trie/search", {"prompt": "w7"})  # Warms the server up.
        for name, path, light, heavy in chain.from_iterable(map(cases, TURNS)):
            usual, _ = longest_gap(server, path, light)
            measured[name].append((*longest_gap(server, path, heavy), usual))
    rows, extras = [], []
    for name, turns in measured.items():
        gap, seconds, usual = np.median(turns, 0)
        rows.append([name, duration(seconds), duration(gap), duration(usual)])
        extras.append(max(gap - usual, 0))
    yield Table(
        "One request beside another's stream",
        f"A real server on a tiny model, with {ITEMS:,} IDs and `search_tokens` of "
        f"{SEARCH_TOKENS:,}. One client streams, while another sends a heavy request that the "
        "server has not seen. The first seven are searches of 4 beams. The last column has the gap "
        "from a light request: the search without its rule, a score of 5,000, or a completion that "
        "brings the same list to no effect, since vLLM itself parses those. The target is for the "
        f"largest difference of the two. Each figure is the median of {len(TURNS)} turns.",
        ["Request", "It takes", "Longest gap", "With the light one"],
        rows,
        [Target("vLLM: a stream's gap from another's rules", 1000 * max(extras), 100, True, " ms")],
    )


if __name__ == "__main__":
    show(run())
