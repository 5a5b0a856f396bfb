"""Both attentions over a tree, against a loop over each node's own sequence."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gen_plugins.kernels import triton_backend
from gen_plugins.kernels.attention import choice, torch_twin, triton_launch
from gen_plugins.kernels.attention.choice import FP8, Variant, attend, triton_attend
from gen_plugins.kernels.attention.inputs import Layer, Tree, TreeShape, pack, spans_of
from tests.kernels.conftest import DEVICE

KERNELS = {"torch": torch_twin.attend, "triton": triton_attend()}
# Triton's interpreter has no bfloat16.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE.type == "cuda" else [])]
POSITIONS, SLOTS, EARLIER = 336, 120, 16


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).to(DEVICE)


def batch_of(seed, counts, depth=3, is_nested=False):
    """The arguments of `pack`. The first slots hold the nodes of earlier batches."""
    rng, rows = np.random.default_rng(seed), sum(counts)
    prompts = np.repeat(rng.permutation(3)[: len(counts)], counts)
    ranges = np.column_stack([rng.integers(0, 30, 3), rng.permutation([31, 200, POSITIONS])])
    depths, own = rng.integers(1, max(depth, 1) + 1, rows), EARLIER + rng.permutation(rows)
    ancestors = rng.integers(0, EARLIER + rows * is_nested, (rows, depth))
    paths = np.where(np.arange(depth) < depths[:, None] - 1, ancestors, own[:, None])
    return prompts, ranges, paths, depths


def tree_of(batch, shape):
    buffer = torch.from_numpy(pack(shape, *batch)).to(DEVICE)
    return Tree.over(buffer, shape, spans_of(*batch[:2]))


def inputs_of(rows, group=2, sizes=(16, 16), dtype=torch.float32, block_size=16, cache_dtype=None):
    """Queries, a layer with two key heads, and `out`. The new keys are views, as in a model."""
    torch.manual_seed(0)
    blocks = 3 * POSITIONS // (block_size or POSITIONS)
    new = noise(rows, 2, sum(sizes), dtype=dtype).split(sizes, 2)
    layer = Layer(
        *(noise(blocks, 2, block_size or POSITIONS, n, dtype=cache_dtype or dtype) for n in sizes),
        *(noise(2, SLOTS, size, dtype=dtype) for size in sizes),
        scale=sizes[0] ** -0.5,
        table=torch.randperm(blocks).int().view(3, -1).to(DEVICE) if block_size else None,
        new_keys=new[0],
        new_values=new[1],
    )
    queries, out = (noise(rows, 2 * group, size, dtype=dtype) for size in sizes)
    return queries, layer, out


def by_hand(queries, layer, batch, padded_rows, out):
    """What `out` and the slots must hold afterwards, in float64."""
    out, *nodes = (part.to(torch.float64, copy=True) for part in (out, *layer[2:4]))
    prompts, ranges, paths, depths = batch
    group = queries.shape[1] // layer.keys.shape[1]
    out[len(prompts) : padded_rows] = 0
    for row in range(len(prompts) if layer.new_keys is not None else 0):
        nodes[0][:, paths[row, -1]] = layer.new_keys[row]
        nodes[1][:, paths[row, -1]] = layer.new_values[row]
    caches = [
        part.double() * (1 if scale is None else scale.view(-1, 1, 1))
        for part, scale in ((layer.keys, layer.key_scale), (layer.values, layer.value_scale))
    ]
    for row, prompt in enumerate(prompts.tolist()):
        blocks = [prompt] if layer.table is None else layer.table[prompt].tolist()
        (first, end), path = ranges[prompt], paths[row, : depths[row]].tolist()
        own = end + len(path) - 1
        seen = [
            position - layer.dropped
            for position in range(max(first, layer.dropped), own + 1)
            if not layer.window or own - position < layer.window
            if not layer.chunk or (position - first) // layer.chunk == (own - first) // layer.chunk
        ]
        keys, values = (
            torch.cat(
                [torch.cat(list(cache[blocks]), 1)[:, : end - layer.dropped], slots[:, path]], 1
            )[:, seen].repeat_interleave(group, 0)
            for cache, slots in zip(caches, nodes, strict=True)
        )
        scores = (keys * queries[row, :, None]).sum(2) * layer.scale
        if layer.softcap:
            scores = (scores / layer.softcap).tanh() * layer.softcap
        if layer.bias is not None:
            scores += layer.bias[:, : keys.shape[1]].flip(1)
        sinks = 0 if layer.sinks is None else layer.sinks.double().exp()[:, None]
        weights = scores.exp() / (scores.exp().sum(1, keepdim=True) + sinks)
        out[row] = (weights[:, :, None] * values).sum(1)
    return out, *nodes


def assert_written(expected, layer, out):
    tolerance = max(4 * torch.finfo(out.dtype).eps, 1e-4)
    torch.testing.assert_close(out.double(), expected[0], atol=tolerance, rtol=tolerance)
    assert torch.equal(layer.node_keys.double(), expected[1])
    assert torch.equal(layer.node_values.double(), expected[2])


def check(way, queries, layer, batch, out, shape=None):
    shape = shape or TreeShape.of(batch[0], batch[2])
    expected, tree = by_hand(queries, layer, batch, shape.rows, out), tree_of(batch, shape)
    way(queries, layer, tree, out)
    assert_written(expected, layer, out)
    assert not tree.counters.any()


@pytest.mark.parametrize("kernel", KERNELS)
@settings(max_examples=25)
@given(st.integers(0, 2**32))
def test_equals_attention_over_each_node_s_sequence(kernel, seed):
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    counts, depth = one_of([1], [5, 2], [70, 3]), one_of(0, 1, 3, 3, 5)
    batch = batch_of(seed, counts, depth, is_nested=one_of(False, True))
    shape = TreeShape.of(batch[0], batch[2])
    if one_of(False, True):
        shape = TreeShape.padded(shape.rows + one_of(1, 70), 2 * depth, 3, shape.is_nested)
    group, dtype, cache_dtype = one_of(1, 3), one_of(*DTYPES), one_of(None, None, None, *FP8)
    sizes, block_size = (one_of(8, 20, 80, 128), one_of(16, 24)), one_of(None, 16, 48)
    queries, layer, out = inputs_of(shape.rows + 2, group, sizes, dtype, block_size, cache_dtype)
    layer = layer._replace(
        softcap=one_of(None, 2.0), sinks=one_of(None, noise(2 * group, dtype=dtype))
    )
    if cache_dtype:
        scales = (0.5 + noise(*one_of((), (1,), (2,))).sigmoid() for _ in "kv")
        layer = layer._replace(key_scale=next(scales), value_scale=next(scales))
    if depth:
        layer = layer._replace(
            window=one_of(None, None, 1, 2, 170),
            chunk=one_of(None, None, 2, 190),
            bias=one_of(None, noise(2 * group, POSITIONS + depth, dtype=dtype)),
        )
    if not depth or one_of(False, False, True):
        layer = layer._replace(new_keys=None, new_values=None)
    if not block_size and one_of(False, True):
        keys, values = layer.keys[:, :, 20:], layer.values[:, :, 20:]
        layer = layer._replace(keys=keys, values=values, dropped=20)
    check(KERNELS[kernel], queries, layer, batch, out, shape)


@pytest.mark.parametrize("kernel", KERNELS)
def test_what_lies_beside_a_prompt_or_in_a_free_slot_is_never_read(kernel, monkeypatch):
    monkeypatch.setattr(torch_twin, "CHUNK_ON_CPU", 5000)
    batch, (queries, layer, out) = batch_of(0, [20, 3]), inputs_of(23)
    for (prompt, (first, end)), at in itertools.product(enumerate(batch[1]), range(POSITIONS)):
        if not first <= at < end:
            for part in layer[:2]:
                part[layer.table[prompt, at // 16], :, at % 16] = np.nan
    for part in layer[2:4]:
        part[:, EARLIER : EARLIER + 23] = np.nan
    check(KERNELS[kernel], queries, layer, batch, out)


@pytest.mark.parametrize("kernel", KERNELS)
def test_latent_attention_s_values_are_a_view_of_its_keys(kernel):
    queries, layer, out = inputs_of(3, 10, (576, 512), torch.float16)
    keys, nodes, new = layer.keys[:, :1], layer.node_keys[:1], layer.new_keys[:, :1]
    layer = Layer(keys, keys[..., :512], nodes, nodes[..., :512], *layer[4:6], window=150)
    layer = layer._replace(new_keys=new, new_values=new[..., :512])
    check(KERNELS[kernel], queries, layer, batch_of(1, [3]), out)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_recorded_launch_follows_a_refilled_buffer(is_nested, monkeypatch):
    shape, recorded = TreeShape.padded(80, 4, 3, is_nested), []
    buffer = torch.from_numpy(pack(shape, *batch_of(0, []))).to(DEVICE)
    queries, layer, out = inputs_of(80)
    with monkeypatch.context() as patch:
        patch.setattr(triton_backend, "run_launches", lambda _, new: recorded.extend(new))
        triton_attend()(queries, layer, Tree.over(buffer, shape, []), out)
    assert len(recorded) == 1 + is_nested
    for seed, (counts, depth) in enumerate([([66, 1, 13], 4), ([2], 1), ([], 0), ([4, 9], 2)]):
        batch = batch_of(seed, counts, depth, is_nested)
        expected = by_hand(queries, layer, batch, 80, out)
        buffer.copy_(torch.from_numpy(pack(shape, *batch)))
        triton_backend.run_launches(DEVICE, recorded)
        assert_written(expected, layer, out)


@given(st.lists(st.integers(1, 200), max_size=3), st.integers(0, 70), st.booleans())
def test_a_padded_shape_holds_every_batch_within_its_limits(counts, spare, is_nested):
    prompts, _, paths, depths = batch = batch_of(spare, counts, 3, is_nested)
    tight = TreeShape.of(prompts, paths)
    own = set(paths[:, -1].tolist())
    ancestors = (set(path) - {path[-1]} for path in paths.tolist())
    assert tight.is_nested == any(each & own for each in ancestors)
    shape = TreeShape.padded(sum(counts) + spare, 4, max(len(counts), 1), is_nested)
    assert shape.holds(tight)
    tree = tree_of(batch, shape)
    assert tree.paths[: tight.rows].tolist() == paths[:, [0, 1, 2, 2]].tolist()
    assert tree.depths.tolist() == depths.tolist() + [0] * spare
    covered = [prompt for first, end, prompt, *_ in tree.tiles.tolist() for _ in range(first, end)]
    assert covered == prompts.tolist()


@pytest.mark.parametrize("rows", [32, 96, 256, 512])
def test_a_graph_s_padding_does_not_stop_the_splitting_of_the_prompt(rows):
    """With the heads of Qwen3-1.7B, and room for 32 prompts."""
    _, layer, _, _ = choice.sample(Variant(DEVICE, torch.float16, 2, 128, 128))
    layer = layer._replace(keys=layer.keys[:, :1].expand(-1, 8, -1, -1))
    queries, batch = noise(rows, 16, 128, dtype=torch.float16), batch_of(0, [])
    padded, tight = (TreeShape.padded(rows, 4, prompts, False) for prompts in (32, 1))
    splits = [
        triton_launch.launches(queries, layer, tree_of(batch, shape), queries)[0].grid[2]
        for shape in (padded, tight)
    ]
    assert splits[0] == splits[1] > 1


def test_a_shape_refuses_what_it_cannot_hold():
    shape = TreeShape(8, 3, 2, False)
    for change in {"rows": 9}, {"depth": 4}, {"depth": 0}, {"tiles": 3}, {"is_nested": True}:
        assert not shape.holds(shape._replace(**change))
    with pytest.raises(ValueError, match="does not fit"):
        pack(shape, *batch_of(0, [1, 1, 1]))


def test_the_kernel_is_used_only_if_it_agrees_with_the_twin(monkeypatch):
    variant, checked = Variant(DEVICE, torch.float32, 1, 16, 16), choice.checked.__wrapped__
    assert checked(variant) is triton_attend()

    def forgets_to_store(queries, layer, tree, out):
        torch_twin.attend(queries, layer._replace(node_values=layer.node_values.clone()), tree, out)

    for wrong in (lambda *inputs: inputs[-1].zero_()), forgets_to_store:
        monkeypatch.setattr(choice, "triton_attend", lambda wrong=wrong: wrong)
        with pytest.warns(RuntimeWarning, match="cannot use its Triton attention"):
            assert checked(variant) is torch_twin.attend


def test_a_switch_chooses_triton_on_a_cpu_but_never_for_gradients(monkeypatch):
    (queries, layer, out), batch, calls = inputs_of(3), batch_of(0, [3]), []
    launches = triton_launch.launches
    choice.checked(Variant.of(queries, layer))
    monkeypatch.setattr(triton_launch, "launches", lambda *a: calls.append(a) or launches(*a))
    monkeypatch.setenv("GEN_PLUGINS_ENABLE", "graphs, triton")
    check(attend, queries, layer, batch, out)
    assert len(calls) == 1
    check(attend, queries.requires_grad_(), layer, batch, out)
    assert len(calls) == 1
