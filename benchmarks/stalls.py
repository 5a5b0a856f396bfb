"""How long one client's heaviest legal requests stop another client's stream, on a real server."""

import json
import tempfile
import threading
import time
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
from tokenizers import Tokenizer, models
from transformers import TokenizersBackend

from benchmarks.timing import Table, Target, duration, show
from benchmarks.workloads import LEVELS, semantic_ids
from gen_plugins import Trie
from tests.rig import serve, tiny_llama

ITEMS, VOCABULARY, PROMPTS = 2_000_000, 2048, 32


def post(server, path, body):
    """`body` is already bytes, so that writing it does not hold up the stream's reader."""
    request = Request(f"{server.url}/v1/{path}", body, {"Content-Type": "application/json"})
    return build_opener(ProxyHandler({})).open(request, timeout=600)


def longest_gap(server, body):
    """The longest wait for a token of a stream while a search is served, and the search's time."""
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
            post(server, "trie/search", body).read()
        finally:
            seconds = time.perf_counter() - start
            done.set()
            reader.join()
    return float(np.diff(arrivals).max()), seconds


def cases():
    """A name, a plain body, and what makes that heavy."""
    one = {"prompt": "w7", "num_beams": 4, "max_new_tokens": LEVELS}
    batch = one | {"prompt": None, "prompts": [f"w{n}" for n in range(10, 10 + PROMPTS)]}
    brands = [f"brand {n}" for n in range(100_000)]
    yield "`where` with `$in` of 100,000 strings", one, {"where": {"brand": {"$in": brands}}}
    yield "A new `where` on a number", one, {"where": {"price": {"$lt": 0.5}}}
    yield "`exclude` of 1,000,000 ids", one, {"exclude": list(range(1_000_000))}
    yield "`boost` by an attribute", one, {"boost": "price"}
    boost = {str(n * 7): n % 5 for n in range(100_000)}
    yield f"`boost` of 100,000 ids for {PROMPTS} prompts", batch, {"boost": boost}


def start(folder):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    tokenizer = TokenizersBackend(tokenizer_object=words, eos_token="w2")
    model = tiny_llama(folder / "model", tokenizer, max_position_embeddings=4096)
    rng = np.random.default_rng(0)
    brands = [f"brand {n}" for n in rng.integers(0, 200_000, ITEMS).tolist()]
    attributes = {"price": rng.random(ITEMS), "brand": brands}
    Trie.from_sequences(semantic_ids(ITEMS), attributes=attributes).save(folder / "ids.trie")
    flags = "--guided-decoding-trie-path", folder / "ids.trie", "--guided-decoding-trie-routes"
    return serve(model, *flags, max_model_len=4096)


def run():
    rows, extras = [], []
    with tempfile.TemporaryDirectory() as folder, start(Path(folder)) as server:
        longest_gap(server, {"prompt": "w7"})  # Warms the server up.
        for name, plain, heavy in cases():
            usual, _ = longest_gap(server, plain)
            gap, seconds = longest_gap(server, plain | heavy)
            rows.append([name, duration(seconds), duration(gap), duration(usual)])
            extras.append(max(gap - usual, 0))
    yield Table(
        "One request beside another's stream",
        f"A real server on a tiny model, with {ITEMS:,} IDs. One client streams, while another "
        "sends a search of 4 beams with a heavy rule that the server has not seen. The same search "
        "without its rule shows the gap that the model's own passes make.",
        ["The search has", "It takes", "Longest gap", "Without the rule"],
        rows,
        [Target("vLLM: a stream's gap from another's rules", 1000 * max(extras), 100, True, " ms")],
    )


if __name__ == "__main__":
    show(run())
