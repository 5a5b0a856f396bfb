"""Scores in vLLM, beside its own `prompt_logprobs`."""

import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.vllm_search import VOCABULARY, Meter, start  # First, since it prepares for vLLM.

# isort: split
import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample import prompt_logprob

from benchmarks.timing import Table, Target, duration, show
from benchmarks.workloads import EOS
from gen_plugins import Trie
from gen_plugins.vllm import score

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


def run():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        llm = start(folder := Path(name))
        yield scores(llm, Trie.load(folder / "titles"))


if __name__ == "__main__":
    show(run())
