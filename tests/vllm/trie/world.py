"""One tiny model and its catalogs, which every test of the trie backend shares."""

import json
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, TokenizersBackend

from gen_plugins import Trie, hf
from tests.rig import tiny_llama

CODES = 8500  # Added tokens, enough for a node with 8,192 children.
PROMPT = "Shopper 7 wants:"
CITIES = ["Paris", "Parisot", "Lyon", "Lille", "Nice", "Saint-Remy-en-Provence"]
ALIASES = {"Y": "york", "Yo": "york", "NY": "york", "P": "paris", "P,T": "tx", "R": "rake"}
FILLER = [f"~~~~~~{n}" for n in range(2000)]  # So that the ids above are few among the rest.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}"
    "assistant:{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}{% endif %}"
)


def byte_tokenizer(codes=CODES):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = TokenizersBackend(tokenizer_object=backend, eos_token="<eos>")
    tokenizer.add_tokens(["<think>", "</think>", *(f"<c{n}>" for n in range(codes))])
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@dataclass
class World:
    folder: Path

    def __post_init__(self):
        self.tokenizer = byte_tokenizer()
        self.model = tiny_llama(self.folder / "model", self.tokenizer, num_key_value_heads=1)
        rng, first = np.random.default_rng(0), self.tokenizer.convert_tokens_to_ids("<c0>")
        wide = np.stack(np.meshgrid(np.arange(3), np.arange(8192)), -1).reshape(-1, 2)
        self.tries = {
            "default": Trie.from_strings(
                CITIES, self.tokenizer, attributes={"size": list(map(len, CITIES))}
            ),
            "million": Trie.from_sequences(
                first + rng.integers(0, 256, (1_000_000, 4)),
                attributes={"price": rng.random(1_000_000)},
            ),
            "wide": Trie.from_sequences(first + wide, tokenizer=self.tokenizer),
            "aliases": Trie.from_strings(
                [*ALIASES, *FILLER], self.tokenizer, item_ids=[*ALIASES.values(), *FILLER]
            ),
            "long": Trie.from_strings(["x" * 18], self.tokenizer),
        }
        self.paths = {name: str(self.folder / f"{name}.trie") for name in self.tries}
        for name, trie in self.tries.items():
            trie.save(self.paths[name])

    @cached_property
    def twin(self):
        return AutoModelForCausalLM.from_pretrained(self.model)

    def expected(self, trie, prompt=PROMPT, **options):
        """What transformers finds on the same weights."""
        trie = self.tries.get(trie, trie)
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt)
        else:
            ids = self.tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, return_dict=False
            )
        return hf.search(self.twin, trie, [ids], **options)[0]

    def scores(self, trie, prompts, **options):
        """What `hf.score` gives on the same weights, without the filling of short rows."""
        ids = self.tokenizer(list(prompts)).input_ids
        with torch.no_grad():
            rows = hf.score(self.twin, self.tries.get(trie, trie), ids, **options)
        return [pytest.approx(row[row.isfinite()].tolist(), abs=1e-3) for row in rows]

    def texts(self, trie, prompt=PROMPT, **options):
        return [self.tokenizer.decode(h.token_ids) for h in self.expected(trie, prompt, **options)]

    def flags(self, **more):
        named = [
            f"{name}={path}" for name, path in (self.paths | more).items() if name != "default"
        ]
        return ["--guided-decoding-trie-path", self.paths["default"], *named]


def prompt_search(front_end, name, prompt, **options):
    """The search of a rendered prompt, for a test that runs its requests by hand."""
    from gen_plugins.vllm.frontend.prompts import Rendered
    from gen_plugins.vllm.frontend.searches import SearchBatch

    return SearchBatch(front_end, {"trie": name, **options}, 1).search(
        0, Rendered(front_end, prompt)
    )


def call(server, path, body=None, key="none", timeout=300):
    """The status and JSON of a request that the `openai` client has no method for."""
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    request = Request(server.url + path, body and json.dumps(body).encode(), headers)
    try:
        with build_opener(ProxyHandler({})).open(request, timeout=timeout) as response:
            return response.status, json.load(response)
    except HTTPError as error:
        return error.code, json.load(error)


def complete(server, prompt=PROMPT, **body):
    """The choices of a completion, with any of vLLM's own fields."""
    reply = server.client.completions.create(model=server.model, prompt=prompt, extra_body=body)
    return reply.choices


def metric(server, name, **labels):
    from prometheus_client.parser import text_string_to_metric_families

    samples = (s for f in text_string_to_metric_families(server.get("/metrics")) for s in f.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def wait_until_idle(server):
    """Returns how many requests the engine has run to their limit, as beams' requests are."""
    for _ in range(600):
        if not any(
            metric(server, f"vllm:num_requests_{state}") for state in ("running", "waiting")
        ):
            return metric(server, "vllm:request_success_total", finished_reason="length")
        time.sleep(0.1)
    raise TimeoutError("the engine still has requests")


CHEAP = {"price": {"$lt": 0.5}}
RULES = [
    {"where": CHEAP, "boost": dict.fromkeys(map(str, range(40)), 30), "max_per_prefix": [1, 1]},
    {"where": CHEAP, "exclude": list(range(200)), "boost": "price", "max_per_prefix": [2, 1]},
    {"where": {"price": {"$lt": 0.001}}, "exclude": list(range(9000)), "boost": "price"},
    {"include": list(range(300)), "boost": "price", "do_sample": True, "seed": 3},
]


def assert_rules_are_kept(server, world, rules):
    """The search route gives what transformers does."""
    body = {"prompt": PROMPT, "trie": "million", "num_beams": 6}
    status, reply = call(server, "/v1/trie/search", body | rules)
    options = dict(rules)
    filters = {key: options.pop(key, None) for key in ("where", "include", "exclude")}
    expected = world.expected(world.tries["million"].filter(**filters), num_beams=6, **options)
    assert status == 200, reply
    assert [hit["items"] for hit in reply["hits"]] == [hit.items for hit in expected]
    assert np.allclose(
        [hit["score"] for hit in reply["hits"]], [h.score for h in expected], atol=1e-3
    )
