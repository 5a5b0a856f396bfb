"""How long one client's heaviest legal requests stop another client's stream, on a real server."""

import json
import tempfile
import threading
import time
from collections import defaultdict
from itertools import chain, pairwise, starmap
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import TokenizersBackend

from benchmarks.timing import Table, Target, duration, show
from benchmarks.workloads import LEVELS, semantic_ids
from gen_plugins import Trie
from tests.rig import serve, tiny_llama
from tests.rig.settings import SITE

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


def run():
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


if __name__ == "__main__":
    show(run())
