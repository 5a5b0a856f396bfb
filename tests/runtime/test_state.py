"""Each kind of layer on a tree, against the same layer run token by token along each path."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from gen_plugins.kernels.attention.inputs import Tree, TreeShape, pack, spans_of
from gen_plugins.runtime.state import recurrence
from gen_plugins.runtime.state.convolution import ConvolutionCache
from gen_plugins.runtime.state.latent import LatentCache
from gen_plugins.runtime.state.recurrence import RecurrenceCache

NODES, PROMPTS, LIKE = 36, 3, {"dtype": torch.float64, "device": "cpu"}
RANGES = np.array([[0, 5], [3, 5], [1, 5]])


def noise(*shape):
    return torch.randn(shape, **LIKE, requires_grad=True)


class Convolution:
    def __init__(self, width=4):
        self.inputs, self.cache = [noise(NODES, 5)], ConvolutionCache.empty(5, 0, **LIKE)
        self.given = noise(PROMPTS, 5, width), noise(5, width), noise(5)

    def on_tree(self, tree, inputs):
        tails, *rest = self.given
        return self.cache.convolve(tree, inputs, lambda span: tails[span.prompt], *rest)

    def on_path(self, prompt, inputs):
        tails, weight, bias = self.given
        window = torch.cat([tails[prompt], inputs.T], 1)[:, -weight.shape[1] :]
        return (window * weight).sum(1) + bias


class GatedDelta:
    def __init__(self):
        self.inputs = [noise(NODES, *shape) for shape in [(2, 3), (2, 3), (4, 5), (4,), (4,)]]
        self.cache = RecurrenceCache.empty((2, 4), 0, (3, 5), **LIKE)
        self.given = (noise(PROMPTS, 4, 3, 5),)

    def on_tree(self, tree, q, k, v, g, beta):
        states = self.given[0]
        return self.cache.gated_delta(tree, q, k, v, -g.abs(), beta, lambda s: states[s.prompt])

    def on_path(self, prompt, *inputs):
        state = self.given[0][prompt]
        for q, k, v, g, beta in zip(*inputs, strict=True):
            q, k = (x * (x.square().sum(1, True) + 1e-6).rsqrt() for x in (q, k))
            q, k = q.repeat_interleave(2, 0), k.repeat_interleave(2, 0)
            state = state * (-g.abs()).exp()[:, None, None]
            update = beta[:, None] * (v - torch.einsum("hk,hkv->hv", k, state))
            state = state + k[:, :, None] * update[:, None]
        return torch.einsum("hk,hkv->hv", q, state) / 3**0.5


class Mamba2:
    def __init__(self):
        self.inputs = [noise(NODES, *shape) for shape in [(2, 3), (2, 3), (4, 5), (4,)]]
        self.cache = RecurrenceCache.empty((2, 4), 0, (3, 5), **LIKE)
        self.given = noise(PROMPTS, 4, 5, 3), noise(4), noise(4)

    def on_tree(self, tree, c, b, x, dt):
        states, a, d = self.given
        return self.cache.mamba2(
            tree, c, b, x, dt.abs(), -a.exp(), d, lambda s: states[s.prompt].mT
        )

    def on_path(self, prompt, *inputs):
        states, a, d = self.given
        state = states[prompt]
        for c, b, x, dt in zip(*inputs, strict=True):
            c, b, dt = c.repeat_interleave(2, 0), b.repeat_interleave(2, 0), dt.abs()[:, None, None]
            state = state * (-dt * a.exp()[:, None, None]).exp() + dt * x[:, :, None] * b[:, None]
        return torch.einsum("hvk,hk->hv", state, c) + d[:, None] * x


class Latent:
    def __init__(self):
        self.inputs = [noise(NODES, 4, 3 + 2), noise(NODES, 6 + 2)]
        self.cache = LatentCache.empty(6 + 2, 0, **LIKE)
        self.given = noise(PROMPTS, 1, 5, 6 + 2), noise(4, 3, 6), noise(4, 7, 6)

    def on_tree(self, tree, queries, latents):
        return self.cache.attend(tree, queries, latents, self.given[0], self.given[1:], 0.3)

    def on_path(self, prompt, queries, latents):
        latents = torch.cat([self.given[0][prompt, 0, RANGES[prompt, 0] :], latents])
        keys, values = (latents[:, :6] @ up.mT for up in self.given[1:])
        keys = torch.cat([keys, latents[:, 6:].expand(4, -1, -1)], 2)
        return ((0.3 * queries[-1][:, None] @ keys.mT).softmax(2) @ values)[:, 0]


KINDS = [Convolution, lambda: Convolution(1), lambda: Convolution(2), GatedDelta, Mamba2, Latent]


def forest(rng):
    """Each node's prompt, and its path of nodes. Most nodes continue the last of their prompt."""
    prompts, paths = rng.integers(0, PROMPTS, NODES), []
    for node, prompt in enumerate(prompts):
        above = [[], *(paths[other] for other in np.flatnonzero(prompts[:node] == prompt))]
        paths.append([*above[-1 if rng.random() < 0.7 else rng.integers(len(above))], node])
    return prompts, paths


def tree_of(prompts, paths, slots, padding):
    depths = np.array([len(path) for path in paths])
    table = slots[np.array([np.pad(path, (0, depths.max() - len(path)), "edge") for path in paths])]
    shape = TreeShape.of(prompts, table)
    shape = shape._replace(rows=shape.rows + padding, depth=shape.depth + padding)
    buffer = torch.from_numpy(pack(shape, prompts, RANGES, table, depths))
    return Tree.over(buffer, shape, spans_of(prompts, RANGES))


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("batches", ["levels", "whole", "mixed", "single"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_node_gets_what_its_own_sequence_would(kind, batches, gradients, monkeypatch):
    monkeypatch.setattr(recurrence, "CHUNK_ON_CPU", 500)
    torch.manual_seed(0)
    layer, rng = kind(), np.random.default_rng(0)
    (prompts, paths), slots = forest(rng), rng.permutation(NODES)
    turns = {
        "levels": np.array([len(path) for path in paths]),
        "whole": np.zeros(NODES),
        "mixed": np.arange(NODES) // 10,
        "single": np.arange(NODES),
    }[batches]
    found, padding = torch.zeros(0), 2 * (batches == "mixed")
    order = np.lexsort((prompts, turns))
    with torch.set_grad_enabled(gradients):
        for turn in np.unique(turns):
            rows = order[turns[order] == turn]
            tree = tree_of(prompts[rows], [paths[row] for row in rows], slots, padding)
            before = layer.cache = layer.cache.with_room(slots[turns <= turn].max() + 1)
            inputs = (each[np.pad(rows, (0, padding))] for each in layer.inputs)
            out, layer.cache = layer.on_tree(tree, *inputs)
            assert all((a is b) != gradients for a, b in zip(before, layer.cache, strict=True))
            found = torch.cat([found, out])
    expected = torch.stack(
        [layer.on_path(prompts[n], *(each[paths[n]] for each in layer.inputs)) for n in order]
    )
    torch.testing.assert_close(found, expected)
    assert sum(table.nbytes for table in layer.cache) == (
        layer.cache.slot_bytes * layer.cache[0].shape[-2]
    )
    if gradients:
        leaves, weights = [*layer.inputs, *layer.given], normalize(torch.randn_like(found))
        both = (
            torch.autograd.grad(out, leaves, weights, materialize_grads=True)
            for out in (found, expected)
        )
        torch.testing.assert_close(*both)
