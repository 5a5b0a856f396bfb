"""Free thoughts as nodes of their prompt's tree, so that they and their searches share it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.beam.thinking import Think
from gen_plugins.kernels.device import fetch, send
from gen_plugins.rows.arrays import Array
from gen_plugins.runtime.columns import Columns
from gen_plugins.runtime.runner import Head, Runner, with_rows
from gen_plugins.runtime.tree import TreeRunner
from gen_plugins.trie.walk import ROOT

_GREEDY_BELOW = 1e-5  # A temperature, as in vLLM.


class Thought(NamedTuple):
    """A finished thought. The model has not yet run its last few tokens."""

    prompt: int
    tokens: list[int]  # All that stand between the prompt and the item.
    node: int  # The last of its nodes that has been run.
    depth: int  # How many of its tokens have been run.


def sample_thoughts(
    runner: Runner, think: Think, seeds: Sequence[Sequence[int]], eos_token_ids: tuple[int, ...]
) -> list[Thought]:
    """Run the prompts, and sample their thoughts. Those that begin alike share their first nodes.

    Args:
        seeds: [prompts][thoughts]. A thought depends on its own seed alone, and not on the batch.

    Returns:
        The distinct thoughts, in the order of their prompts and seeds.
    """
    head, roots = runner.output_layer(None), np.full(len(seeds), ROOT)
    nodes = NodeBatch(np.arange(len(seeds)), roots, roots, roots, roots)
    generators = [np.random.default_rng(seed) for own in seeds for seed in own]
    sampled = np.empty((len(generators), think.max_tokens), np.int64)
    live, finished = np.arange(len(generators)), {}
    rows = live // think.n  # Each live thought's row of `nodes`.
    for depth in range(think.max_tokens):
        draws = np.array([generators[number].random() for number in live], np.float32)
        tokens = sampled[live, depth] = _next_tokens(runner, nodes, head, rows, draws, think)
        ends = np.isin(tokens, (think.until, *eos_token_ids)) | (depth + 1 == think.max_tokens)
        for number, node in zip(live[ends].tolist(), nodes.nodes[rows[ends]].tolist(), strict=True):
            whole = think.closed(sampled[number, : depth + 1].tolist(), eos_token_ids)
            finished[number] = Thought(number // think.n, whole, node, depth)
        if isinstance(runner, TreeRunner):
            runner.slots.hold(nodes.keys()[rows[ends]])
        if ends.all():
            break
        moves, rows = np.unique((rows << 32 | tokens)[~ends], return_inverse=True)
        live, above = live[~ends], nodes.take(moves >> 32)
        numbers = nodes.nodes.max() + 1 + np.arange(len(moves))
        nodes = NodeBatch(above.prompts, numbers, above.nodes, moves & 0xFFFFFFFF, above.depths + 1)
    ordered = [finished[number] for number in sorted(finished)]
    return list({(each.prompt, *each.tokens): each for each in ordered}.values())


def _next_tokens(
    runner: Runner, nodes: NodeBatch, head: Head, rows: Array, draws: Array, think: Think
) -> Array:
    """int64 [thoughts]: run the nodes, and pick a token at each of `rows` by its uniform draw."""
    tokens = np.empty(len(rows), np.int64)
    for part, logits in with_rows(runner.run(nodes, head)):
        own = np.flatnonzero((part.start <= rows) & (rows < part.stop))
        values = logits[send(rows[own] - part.start, logits.device)].float()
        if think.temperature < _GREEDY_BELOW:
            picked = values.argmax(1)
        else:
            sums = (values / think.temperature).softmax(1).cumsum(1)
            wanted = send(draws[own], sums.device)[:, None] * sums[:, -1:]
            picked = torch.searchsorted(sums, wanted, right=True)[:, 0].clamp(max=sums.shape[1] - 1)
        with runner.waiting():
            tokens[own] = fetch(picked)
    return tokens


class AfterThoughts(Runner):
    """A runner whose prompts are thoughts. It hangs each search's tree from its thought's end.

    Args:
        runner: The one that sampled the thoughts. It must be able to look ahead, since thoughts of
            different lengths put nodes of different depths in one batch.
        keeps: Whether the searches are exact, and so come back to nodes of earlier passes.
    """

    def __init__(self, runner: TreeRunner, thoughts: Sequence[Thought], *, keeps: bool) -> None:
        self._runner, self._thoughts, self._keeps = runner, thoughts, keeps
        self.device, self.dtype, self.vocab_size = runner.device, runner.dtype, runner.vocab_size
        self.can_narrow, self.look_ahead = runner.can_narrow, runner.look_ahead
        self._prompts = np.array([thought.prompt for thought in thoughts])
        self._lengths = np.array([len(thought.tokens) for thought in thoughts])
        # `runner` knows nodes by numbers of our own, which only rise, so that batches stay sorted.
        self._numbers: dict[int, int] = {}  # By each node's key in its search.
        self._free = max(thought.node for thought in thoughts) + 1

    @property
    def working_bytes(self) -> int:
        return self._runner.working_bytes

    def waiting(self) -> AbstractContextManager[Any]:
        return self._runner.waiting()

    def output_layer(self, columns: Columns | None) -> Head:
        return self._runner.output_layer(columns)

    def run_prompts(self, roots: NodeBatch, head: Head) -> Iterator[Tensor]:
        """Run what is left of each thought. Its last token is the root of its search."""
        chains = []
        for number, key in zip(roots.prompts.tolist(), roots.keys().tolist(), strict=True):
            prompt, tokens, node, depth = self._thoughts[number]
            nodes = self._new_numbers(len(tokens) - depth)
            parents, depths = np.append(node, nodes[:-1]), np.arange(depth, len(tokens)) + 1
            owners = np.full(len(nodes), prompt)
            chains.append(NodeBatch(owners, nodes, parents, np.array(tokens[depth:]), depths))
            self._numbers[key] = int(nodes[-1])
        lasts = np.cumsum([chain.size for chain in chains]) - 1
        for part, logits in with_rows(self._run(NodeBatch.join(chains), head)):
            if len(own := lasts[(part.start <= lasts) & (lasts < part.stop)]):
                yield logits[send(own - part.start, logits.device)]

    def run_nodes(self, nodes: NodeBatch, head: Head) -> Iterator[Tensor]:
        numbers = self._new_numbers(nodes.size)
        self._numbers.update(zip(nodes.keys().tolist(), numbers.tolist(), strict=True))
        parents = np.array([self._numbers[key] for key in nodes.parent_keys().tolist()])
        prompts, depths = self._prompts[nodes.prompts], nodes.depths + self._lengths[nodes.prompts]
        return self._run(NodeBatch(prompts, numbers, parents, nodes.tokens, depths), head)

    def _run(self, nodes: NodeBatch, head: Head) -> Iterator[Tensor]:
        if self._keeps:
            self._runner.slots.hold(nodes.keys())
        return self._runner.run_nodes(nodes, head)

    def _new_numbers(self, count: int) -> Array:
        self._free += count
        return np.arange(self._free - count, self._free)
