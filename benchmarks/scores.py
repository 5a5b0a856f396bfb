"""Scores for a list of labels, and log-probabilities over the allowed tokens."""

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.long_prompts import smollm
from benchmarks.timing import Table, Target, duration, peak_memory, race, show
from benchmarks.workloads import EOS, LEVELS, WIDE_VOCABULARY, prompt, semantic_ids
from gen_plugins import Trie
from gen_plugins.hf import score
from gen_plugins.kernels import token_logprobs

LABELS, PROMPT_TOKENS, ROWS = 77, 256, 64
OURS, DENSE = "`token_logprobs`", "A dense mask and `log_softmax`"


def labels():
    model, ids = smollm(), prompt(PROMPT_TOKENS)
    trie = Trie.from_strings(workloads.titles(LABELS), workloads.tokenizer(), prefix=" ")
    rows = [torch.tensor([*tokens, EOS]) for _, tokens in trie.items()]
    answers = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    def padded_batch():
        batch = torch.cat([torch.tensor([ids] * LABELS), answers[:, :-1]], 1)
        logits = model(batch, logits_to_keep=answers.shape[1], use_cache=False).logits
        logprobs = logits.log_softmax(2).gather(2, answers[..., None])[..., 0]
        return logprobs.masked_fill(answers == 0, 0).sum(1)

    def ours():
        return score(model, trie, [ids], score_eos=True)[0]  # As the batch does.

    with torch.no_grad():
        torch.testing.assert_close(ours(), padded_batch(), atol=2e-3, rtol=0)
        times = race({"One padded batch": padded_batch}, rounds=1) | race({"`score`": ours})
    rival, own = times.values()
    return Table(
        "Scores of 77 labels",
        "SmolLM2-135M, a 256-token prompt, labels of three tokens that share no prefix, and EOS. "
        "The batch has a row of prompt plus label for each, and logits for the labels alone.",
        ["", "Time", "Speed"],
        [[way, duration(t), f"{rival / t:.1f}×"] for way, t in times.items()],
        [Target("77 labels, against a padded batch", rival / own, 15)],
    )


def logprob_ways():
    """Each returns the log-probabilities and their gradient."""
    last = np.arange(256, dtype=np.int32) + 1000 + 256 * (LEVELS - 1)
    ids = semantic_ids(ROWS)
    # Every node on the way to a row's item has all 256 children.
    items = np.tile(ids[:, None, None], (1, LEVELS, 256, 1))
    for level in range(LEVELS):
        items[:, level, :, level] = last - 256 * (LEVELS - 1 - level)
    trie, tokens = Trie.from_sequences(items.reshape(-1, LEVELS)), torch.from_numpy(ids).long()
    banned = torch.ones(ROWS, LEVELS, WIDE_VOCABULARY, dtype=torch.bool)
    for row, level in np.ndindex(ROWS, LEVELS):
        banned[row, level, trie.next_tokens(ids[row, :level])] = False
    assert ((~banned).sum(2) == 256).all()
    logits = torch.randn(banned.shape, generator=torch.manual_seed(0), requires_grad=True)

    def with_gradient(logprobs):
        return logprobs.detach(), *torch.autograd.grad(logprobs.sum(), logits)

    def dense():
        table = logits.masked_fill(banned, -torch.inf).log_softmax(2)
        return with_gradient(table.gather(2, tokens[..., None])[..., 0])

    def ours():
        return with_gradient(token_logprobs(logits, trie, tokens, [LEVELS] * ROWS, EOS))

    return {DENSE: dense, OURS: ours}


def _way(name):
    return logprob_ways()[name]


def logprobs():
    ways = logprob_ways()
    torch.testing.assert_close(ways[OURS](), ways[DENSE]())
    times, peaks = race(ways), {way: peak_memory(_way, way) / 1e6 for way in ways}
    return Table(
        "Log-probabilities over the allowed tokens",
        "Forward and backward, 64 × 4 × 151,936 float32 logits, 256 children a node. The rival is "
        "given its mask ready-made. Memory is the peak above the logits and that mask, and counts "
        "the gradient, which is 156 MB.",
        ["", "Time", "Memory"],
        [[way, duration(t), f"{peaks[way]:,.0f} MB"] for way, t in times.items()],
        [
            Target("`token_logprobs`, against a dense mask", times[DENSE] / times[OURS], 3),
            Target("`token_logprobs`: memory, against it", peaks[OURS] / peaks[DENSE], 0.5, True),
        ],
    )


def run():
    torch.set_num_threads(1)
    yield labels()
    yield logprobs()


if __name__ == "__main__":
    show(run())
