"""The host code of the trie backend in vLLM, against stock vLLM with xgrammar. No model runs."""

import tempfile
import time
from types import SimpleNamespace

from tests.rig import llm_options, use_cpu

use_cpu()

import numpy as np  # noqa: E402
import torch  # noqa: E402
from vllm import LLM  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.sampling_params import StructuredOutputsParams  # noqa: E402

from benchmarks.timing import Table, Target, duration, race, show  # noqa: E402
from benchmarks.workloads import EOS, TOKENIZER, WIDE_VOCABULARY, semantic_ids, titles  # noqa: E402
from gen_plugins import Trie  # noqa: E402
from gen_plugins.vllm.catalogs.recipes import RecipeBook  # noqa: E402
from gen_plugins.vllm.catalogs.requests import TrieRequest  # noqa: E402
from gen_plugins.vllm.catalogs.store import TrieStore  # noqa: E402
from gen_plugins.vllm.engine.grammar import TrieGrammar  # noqa: E402
from gen_plugins.vllm.frontend.front_end import FrontEnd  # noqa: E402
from gen_plugins.vllm.settings import Settings  # noqa: E402

CHOICES, SERVED = 20_000, 10_000_000


def stock_grammar(front, strings):
    """What stock vLLM does to make a choice ready, through its own offline beam search's code."""
    llm = SimpleNamespace(
        model_config=front.config.model_config, llm_engine=SimpleNamespace(vllm_config=front.config)
    )
    start = time.perf_counter()
    parts = LLM._init_beam_search_structured_output(
        llm, StructuredOutputsParams(choice=strings), front.tokenizer
    )
    parts[0].compile_grammar(*parts[1])
    return time.perf_counter() - start


def making_ready(front, strings, stock):
    lists = (
        [f"{text} {n}" if not at else text for at, text in enumerate(strings)] for n in range(99)
    )
    fresh, backend = iter(list(lists)), front.tokenizer.backend_tokenizer

    def ours():  # In the front end, then in the engine. Each list is new to both caches.
        constraint = front.resolver.resolve(TrieRequest(choice=next(fresh)))
        RecipeBook().get(constraint.recipe)

    times = race(
        {
            "Encoding the strings alone (`encode_batch_fast`)": lambda: backend.encode_batch_fast(
                strings, add_special_tokens=False
            ),
            "Trie, in the front end and the engine": ours,
            "Trie, when the list is cached": lambda: front.resolver.resolve(
                TrieRequest(choice=strings)
            ),
        }
    ) | {"Stock vLLM, once": stock}
    encoding, trie, *_ = times.values()
    return Table(
        "Making a choice ready in vLLM",
        "20,000 made-up names of three words, with SmolLM2's tokenizer. xgrammar compiles on "
        "all cores.",
        ["", "Time", "Against encoding"],
        [[name, duration(t), f"{t / encoding:.2f}×"] for name, t in times.items()],
        [Target("Choice ready, against encoding it", trie / encoding, 1.5, True)],
    )


def large_filters(front):
    rng, book, rows, worst = np.random.default_rng(0), RecipeBook(), [], 0
    book.get(front.resolver.resolve(TrieRequest("ids")).recipe)
    for kind in ("include", "exclude"):
        times = []
        for _ in range(3):
            ids = rng.choice(SERVED, 1_000_000, replace=False).tolist()
            start = time.perf_counter()
            constraint = front.resolver.resolve(TrieRequest("ids", **{kind: ids}))
            resolved = time.perf_counter()
            TrieGrammar.of_trie(book.get(constraint.recipe), (EOS,))
            times.append((time.perf_counter() - start, resolved - start))
        both, in_front = min(times)
        rows.append([f"`{kind}`", duration(in_front), duration(both - in_front)])
        worst = max(worst, both)
    return Table(
        "A filter of a million ids in vLLM",
        "From the parsed list to a grammar that is ready, over 10 million IDs.",
        ["", "In the front end", "In the engine"],
        rows,
        [Target("A filter of a million ids, in all", worst, 1, True, " s")],
    )


def bitmask_row():
    ids, bitmask = semantic_ids(1_000_000), torch.zeros(8, WIDE_VOCABULARY // 32, dtype=torch.int32)
    trie, words, rows, ratios = Trie.from_sequences(ids), bitmask.numpy(), [], []
    for depth in (0, 2, 4):
        grammar = TrieGrammar.of_trie(trie, (EOS,))
        assert grammar.accept_tokens("request", ids[0, :depth].tolist())
        grammar.fill_bitmask(bitmask, 3)
        allowed = np.unpackbits(words[3].view(np.uint8), bitorder="little").nonzero()[0].tolist()
        assert allowed == (trie.next_tokens(ids[0, :depth]) or [EOS])
        by_torch, by_numpy, ours = race(
            {
                "torch": lambda: bitmask[3].zero_(),
                "NumPy": lambda: words[3].fill(0),
                "ours": lambda g=grammar: g.fill_bitmask(bitmask, 3),
            },
            calls=5000,
        ).values()
        ratios.append(ours / min(by_torch, by_numpy))
        rows.append(
            [len(allowed), *map(duration, (by_torch, by_numpy, ours)), f"{ratios[-1]:.2f}×"]
        )
    return Table(
        "Filling a row of vLLM's bitmask",
        "151,936 tokens, 1 million IDs. The ratio is to the faster way of zeroing the row.",
        ["Tokens allowed", "Zeroing, torch", "Zeroing, NumPy", "Filling", "Ratio"],
        rows,
        [Target("Bitmask row, against zeroing it", max(ratios), 3, True)],
    )


def run():
    torch.set_num_threads(1)
    options = llm_options(structured_outputs_config={"backend": "xgrammar"})
    config = EngineArgs(TOKENIZER, **options).create_engine_config()
    with tempfile.NamedTemporaryFile() as file:
        Trie.from_sequences(semantic_ids(SERVED)).save(file.name)
        front = FrontEnd(config, Settings(reload_interval=0), TrieStore({"ids": file.name}))
    strings = titles(CHOICES)
    yield making_ready(front, strings, stock_grammar(front, strings))
    yield large_filters(front)
    yield bitmask_row()


if __name__ == "__main__":
    show(run())
