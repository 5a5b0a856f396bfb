"""The host code of the trie backend in vLLM, against stock vLLM with xgrammar. No model runs."""

import time
from types import SimpleNamespace

from tests.rig import llm_options, use_cpu

use_cpu()

import numpy as np  # noqa: E402
import torch  # noqa: E402
from gen_plugins.vllm.frontend.state import Ask, Front  # noqa: E402
from vllm import LLM, SamplingParams  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.entrypoints.generate.beam_search.utils import BeamSearchSequence  # noqa: E402
from vllm.sampling_params import StructuredOutputsParams  # noqa: E402

from benchmarks.timing import Table, Target, duration, race, show  # noqa: E402
from benchmarks.workloads import EOS, TOKENIZER, WIDE_VOCABULARY, semantic_ids, titles  # noqa: E402
from gen_plugins import Trie  # noqa: E402
from gen_plugins.beam.options import SearchOptions  # noqa: E402
from gen_plugins.kernels.shortlist import Candidates, shortlist  # noqa: E402
from gen_plugins.serving.constraint import Tries  # noqa: E402
from gen_plugins.serving.store import Catalog  # noqa: E402
from gen_plugins.vllm.engine.grammar import TrieGrammar  # noqa: E402
from gen_plugins.vllm.frontend.beams import Beams  # noqa: E402
from gen_plugins.vllm.settings import Settings  # noqa: E402

CHOICES, WIDTH = 20_000, 32
PROMPT = {"type": "token", "prompt_token_ids": [100, 101, 102]}


def choice(strings):
    return StructuredOutputsParams(choice=strings)


def stock_grammar(front, strings):
    """What stock vLLM does to make a choice ready, through its own offline beam search's code."""
    llm = SimpleNamespace(
        model_config=front.config.model_config, llm_engine=SimpleNamespace(vllm_config=front.config)
    )
    start = time.perf_counter()
    parts = LLM._init_beam_search_structured_output(llm, choice(strings), front.tokenizer)
    parts[0].compile_grammar(*parts[1])
    return time.perf_counter() - start, llm, parts


def making_ready(front, strings, stock):
    lists = (
        [f"{text} {n}" if not at else text for at, text in enumerate(strings)] for n in range(99)
    )
    fresh, backend = iter(list(lists)), front.tokenizer.backend_tokenizer

    def ours():  # In the front end, then in the engine. Each list is new to both caches.
        Tries().get(front.resolve(Ask({}, choice(next(fresh)))).recipe)

    times = race(
        {
            "Encoding the strings alone (`encode_batch_fast`)": lambda: backend.encode_batch_fast(
                strings, add_special_tokens=False
            ),
            "Trie, in the front end and the engine": ours,
            "Trie, when the list is cached": lambda: front.resolve(Ask({}, choice(strings))),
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


def beam_step(front, strings, llm, parts):
    constraint = front.resolve(Ask({}, choice(strings)))
    logits = torch.randn(WIDTH, front.config.model_config.get_vocab_size())
    totals = logits.logsumexp(1)

    def ours(beams):
        """All of a step's constraint work, in the front end and in the worker."""
        wires = [step.wire() for step in beams.plan()]
        asked = [Candidates(np.frombuffer(tokens, np.int32), *rest) for tokens, *rest, _ in wires]
        places, values = (
            t.tolist() for t in shortlist(logits[: len(asked)], totals[: len(asked)], asked)
        )
        beams.take([(places[n][: a.keep], values[n][: a.keep]) for n, a in enumerate(asked)])
        return beams

    def second_step():
        return ours(Beams(front, constraint, PROMPT, SearchOptions(num_beams=WIDTH)))

    prompts = [prompt["prompt_token_ids"] for prompt, _ in second_step().requests()]
    sequences = [BeamSearchSequence(PROMPT, tokens, []) for tokens in prompts]

    def stock():
        return LLM._build_beam_sampling_params(llm, sequences, SamplingParams(), *parts)

    # A grammar allows every way to spell a choice, and a trie the tokenizer's own.
    for tokens, (_, allowed) in zip(prompts, stock(), strict=True):
        assert set(constraint.trie.next_tokens(tokens[3:])) <= set(allowed)
    ready = iter([second_step() for _ in range(300)])
    slow = race({"Stock vLLM": stock}, rounds=3)["Stock vLLM"]
    fast = race({"Trie": lambda: ours(next(ready))}, rounds=15, calls=20)["Trie"]
    return Table(
        "Constraint work in a beam step of vLLM",
        "The same choices, width 32, the second step. Ours covers listing candidates, picking the "
        "best from the logits and the search's books. Stock's covers only finding the allowed ids. "
        "Neither includes the softmax over the vocabulary, which any beam search needs.",
        ["", "Time", "Speed"],
        [["Stock vLLM", duration(slow), "1×"], ["Trie", duration(fast), f"{slow / fast:,.0f}×"]],
        [Target("Beam step, against stock vLLM", slow / fast, 1000)],
    )


def bitmask_row():
    ids, bitmask = semantic_ids(1_000_000), torch.zeros(8, WIDE_VOCABULARY // 32, dtype=torch.int32)
    trie, words, rows, ratios = Trie.from_sequences(ids), bitmask.numpy(), [], []
    for depth in (0, 2, 4):
        grammar = TrieGrammar(trie, (EOS,))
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
    config, settings = EngineArgs(TOKENIZER, **options).create_engine_config(), Settings({})
    front, strings = Front(config, settings, Catalog(settings)), titles(CHOICES)
    seconds, llm, parts = stock_grammar(front, strings)
    yield making_ready(front, strings, seconds)
    yield beam_step(front, strings, llm, parts)
    yield bitmask_row()


if __name__ == "__main__":
    show(run())
