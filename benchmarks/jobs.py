"""Whole jobs: rules for each prompt and scores in vLLM, and thinking before a search."""

import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.vllm_search import VOCABULARY, Meter, start  # First, since it prepares for vLLM.

# isort: split
import numpy as np
import torch
from transformers import AutoModelForCausalLM
from vllm import SamplingParams
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample import prompt_logprob

from benchmarks.timing import Table, Target, duration, show
from benchmarks.workloads import EOS, LEVELS
from gen_plugins import Trie, hf
from gen_plugins.vllm import score, search

RNG = np.random.default_rng(0)


def random_prompt(length):
    return RNG.integers(10, VOCABULARY, length).tolist()


def distinct_tokens(sequences):
    return len({tuple(each[: n + 1]) for each in sequences for n in range(len(each))})


def measured(llm, function):
    """A `Meter` of the call, with its CPU time and its result. The prefix cache starts empty."""
    llm.reset_prefix_cache()
    meter, start = Meter(llm), time.process_time()
    with meter.running():
        meter.result = function()
    meter.seconds = time.process_time() - start
    return meter


def rules(llm):
    prompts = [{"prompt_token_ids": random_prompt(128)} for _ in range(32)]
    options = {"num_beams": 64, "max_new_tokens": LEVELS}

    def seen():  # New lists each time, so that no cache has them.
        return RNG.integers(0, 1_000_000, (len(prompts), 100)).tolist()

    def loop():
        for prompt, own in zip(prompts, seen(), strict=True):
            search(llm, "ids", prompt, exclude=own, **options)

    ways = {
        "One batch, unfiltered": lambda: search(llm, "ids", prompts, **options),
        "One batch, each with its exclusions": lambda: search(
            llm, "ids", prompts, exclude=seen(), **options
        ),
        "A loop of single searches, with the same": loop,
    }
    rounds = [[measured(llm, way).seconds for way in ways.values()] for _ in range(3)]
    times = np.min(rounds, 0)
    return Table(
        "Rules for each prompt, in vLLM",
        "32 prompts of 128 tokens at 64 beams over 1 million IDs, each with its own 100 "
        "exclusions. A real engine on a tiny model, with Triton's interpreter. The best CPU time "
        "of three rounds.",
        ["", "Time", "Against unfiltered"],
        [[way, duration(t), f"{t / times[0]:.2f}×"] for way, t in zip(ways, times, strict=True)],
        [Target("vLLM, own exclusions: against unfiltered", times[1] / times[0], 1.2, True)],
    )


def in_torch(logits, _, tokens, **__):
    """vLLM's kernels for `prompt_logprobs`, which would take the interpreter many minutes."""
    own = logits.log_softmax(1).gather(1, tokens[:, None])
    return LogprobsTensors(tokens[:, None], own, torch.ones_like(tokens))


def scores(llm, titles):
    prompt, chosen = random_prompt(500), list(titles.items())[:200]
    ids, sequences = zip(*chosen, strict=True)

    def by_prompt_logprobs():
        pairs = [{"prompt_token_ids": [*prompt, *tokens, EOS]} for tokens in sequences]
        params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)
        with patch.object(prompt_logprob, "compute_topk_scores", in_torch):
            outputs = llm.generate(pairs, params, use_tqdm=False)
        return [
            sum(
                entry.logprob for at in each.prompt_logprobs[len(prompt) :] for entry in at.values()
            )
            for each in outputs
        ]

    ours = measured(llm, lambda: score(llm, "titles", {"prompt_token_ids": prompt}, items=ids)[0])
    stock = measured(llm, by_prompt_logprobs)
    np.testing.assert_allclose(ours.result, stock.result, atol=1e-2)
    least = len(prompt) + distinct_tokens(sequences)
    return Table(
        "Scores in vLLM",
        f"200 titles after a prompt of 500 tokens, which make {least:,} distinct tokens, on the "
        "same engine. Both ways give the same values. For `prompt_logprobs`, torch stands in for "
        "the two kernels that Triton's interpreter would run for each token.",
        ["", "Requests", "Tokens computed", "CPU time"],
        [
            ["`score`", 1, f"{ours.tokens:,}", duration(ours.seconds)],
            ["`prompt_logprobs`", len(ids), f"{stock.tokens:,}", duration(stock.seconds)],
        ],
        [Target("vLLM, score: tokens, against the distinct", ours.tokens / least, 1.1, True)],
    )


def thinking(model, trie):
    prompt, width = random_prompt(300), 16
    think = {"n": 8, "max_tokens": 32, "until": 3, "then": [4]}
    options = {"num_beams": width, "max_new_tokens": LEVELS}

    def two_calls():
        settings = {"do_sample": True, "top_k": 0, "num_return_sequences": think["n"]}
        rows = model.generate(torch.tensor([prompt]), max_new_tokens=32, **settings).tolist()
        hf.search(model, trie, [[*row, 3, 4] for row in rows], **options)

    def counted(function):
        counts, start = [], time.process_time()
        with model.get_input_embeddings().register_forward_hook(
            lambda _, inputs, __: counts.append(inputs[0].numel())
        ):
            function()
        return sum(counts), time.process_time() - start

    with patch.object(sys.modules["gen_plugins.hf.search"], "merged") as merged:
        hf.search(model, trie, [prompt], think=think, seed=0, **options)
    thoughts = [thought for thought, _ in merged.call_args.args[0]]
    least = len(prompt) + distinct_tokens(thoughts) + len(thoughts) * width * (LEVELS - 1)
    ways = {
        "`think`": lambda: hf.search(model, trie, [prompt], think=think, seed=0, **options),
        "`generate`, then `search`": two_calls,
    }
    found = [min(counted(way) for _ in range(3)) for way in ways.values()]
    return Table(
        "Thinking in transformers",
        "8 thoughts of up to 32 tokens after a prompt of 300, and 16 beams over 1 million IDs "
        f"after each, which make {least:,} distinct tokens. The same tiny model.",
        ["", "Tokens computed", "CPU time"],
        [[way, f"{n:,}", duration(t)] for way, (n, t) in zip(ways, found, strict=True)],
        [
            Target(
                "transformers, think: tokens, against the distinct", found[0][0] / least, 1.2, True
            )
        ],
    )


def run():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        llm = start(folder := Path(name))
        yield rules(llm)
        yield scores(llm, Trie.load(folder / "titles"))
        model = AutoModelForCausalLM.from_pretrained(folder / "model")
        yield thinking(model, Trie.load(folder / "ids"))


if __name__ == "__main__":
    show(run())
