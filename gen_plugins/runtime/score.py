"""The loop of passes for scoring chosen items. Unlike a search, it knows every node beforehand."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.cover import Cover
from gen_plugins.beam.search import BeamSearch
from gen_plugins.kernels.device import row_numbers, send
from gen_plugins.kernels.logprobs import log_softmax, log_sums
from gen_plugins.rows.arrays import Ragged
from gen_plugins.runtime.output_layer import OutputLayer
from gen_plugins.runtime.runner import Runner


def run_scores(
    search: BeamSearch, ends: Sequence[Ragged], runner: Runner, most_leaves: int
) -> Tensor:
    """float32 [ids]: the log-probability of each prompt's ids, joined. Gradients flow.

    Args:
        search: It gives each prompt's trie, and the `score_eos` and `renormalize` that all share.
        ends: For each prompt, a row for each id: the nodes where its sequences end. An id with
            several sequences gets the sum of their probabilities.
        most_leaves: How many sequences are run at a time.
    """
    cover, output = Cover(search, [own.values for own in ends]), OutputLayer(search, runner)
    nodes, moves, parts = cover.nodes, cover.moves, []
    sources, done = np.empty(len(moves.tokens), np.int64), 0  # Where each move is among `parts`.
    for number, rows in enumerate(cover.parts(most_leaves)):
        for mask in runner.schedule(nodes.depths[rows], is_first=not number):
            # The first part may lack some prompts, and a runner starts them all together.
            batch = (
                rows[mask] if nodes.depths[rows[mask]].any() else np.flatnonzero(nodes.depths == 0)
            )
            parts.append(output.scores(nodes.take(batch), moves.of_rows(batch)))
            sources[moves.places(batch)] = np.arange(done, done := done + len(parts[-1]))

    device, tokens = parts[0].device, cover.scored_tokens()
    owners = partial(row_numbers, device=device)
    logprobs = torch.cat(parts)[send(sources, device)]
    if search.queries[0].options.over_allowed:
        logprobs = log_softmax(logprobs, owners(moves.counts), nodes.size)
    of_tokens = logprobs[send(tokens.moves, device)].amax(1)
    of_sequences = of_tokens.new_zeros(len(tokens.counts))
    of_sequences = of_sequences.index_add(0, owners(tokens.counts), of_tokens)
    sequences = np.concatenate([own.lengths for own in ends])
    return log_sums(of_sequences, owners(sequences), len(sequences))
