"""Both attentions over a tree, against a loop over each node's own sequence."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gen_plugins.kernels.attention import choice, torch_twin
from gen_plugins.kernels.attention.choice import Variant, sample, triton_attend
from tests.kernels.conftest import DEVICE


def by_hand(queries, layer, tree):
    rows, group = [], queries.shape[1] // layer.keys.shape[1]
    for span in tree.spans:
        blocks = [span.prompt] if layer.table is None else layer.table[span.prompt].tolist()
        first, end = max(span.first - layer.dropped, 0), span.end - layer.dropped
        prompt = [torch.cat(list(part[blocks]), 1)[:, first:end] for part in layer[:2]]
        for row in range(span.first_row, span.end_row):
            path = tree.paths[row, : tree.depths[row]].tolist()
            keys, values = (
                torch.cat([own, nodes[:, path]], 1)[:, -(layer.window or 999) :]
                .repeat_interleave(group, 0)
                .double()
                for own, nodes in zip(prompt, layer[2:4], strict=True)
            )
            scores = (keys * queries[row, :, None]).sum(2) * layer.scale
            if layer.softcap:
                scores = (scores / layer.softcap).tanh() * layer.softcap
            if layer.bias is not None:
                scores += layer.bias[:, : keys.shape[1]].flip(1)
            sinks = 0 if layer.sinks is None else layer.sinks.double().exp()[:, None]
            weights = scores.exp() / (scores.exp().sum(1, keepdim=True) + sinks)
            rows.append((weights[:, :, None] * values).sum(1))
    return torch.stack(rows)


# Triton's interpreter has no bfloat16.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE.type == "cuda" else [])]
VARIANTS = st.builds(
    Variant,
    st.just(DEVICE),
    st.sampled_from(DTYPES),
    *(st.sampled_from(sizes) for sizes in ([1, 3], [8, 20, 128], [16, 24])),
    *[st.booleans()] * 4,
)


@pytest.mark.parametrize("kernel", ["torch", "triton"])
@settings(max_examples=20)
@given(VARIANTS, st.sampled_from([None, 1, 2, 70]), st.booleans(), st.booleans())
def test_equals_attention_over_each_node_s_sequence(kernel, variant, window, crosses, drops):
    queries, layer, tree, out = sample(variant)
    layer = layer._replace(window=window)
    if crosses:
        layer, tree.paths = layer._replace(window=None, bias=None), tree.paths[:, :0]
    if drops and not variant.paged:
        layer = layer._replace(
            keys=layer.keys[:, :, 20:], values=layer.values[:, :, 20:], dropped=20
        )
    (torch_twin.attend if kernel == "torch" else triton_attend())(queries, layer, tree, out)
    tolerance = max(4 * torch.finfo(variant.dtype).eps, 1e-4)
    expected = by_hand(queries, layer, tree)
    torch.testing.assert_close(out.double(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("kernel", ["torch", "triton"])
def test_what_lies_beside_a_prompt_in_its_blocks_is_never_read(kernel, monkeypatch):
    monkeypatch.setattr(torch_twin, "CHUNK_ON_CPU", 5000)
    queries, layer, tree, out = sample(Variant(DEVICE, torch.float32, 2, 16, 16, paged=True))
    expected = by_hand(queries, layer, tree)
    for span, position in itertools.product(tree.spans, range(160)):
        if not span.first <= position < span.end:
            for part in layer[:2]:
                part[layer.table[span.prompt, position // 16], :, position % 16] = np.nan
    (torch_twin.attend if kernel == "torch" else triton_attend())(queries, layer, tree, out)
    torch.testing.assert_close(out.double(), expected, atol=1e-4, rtol=1e-4)


def test_the_kernel_is_used_only_if_it_agrees_with_the_twin(monkeypatch):
    variant, check = Variant(DEVICE, torch.float32, 1, 16, 16), choice.checked.__wrapped__
    assert check(variant) is triton_attend()
    monkeypatch.setattr(choice, "triton_attend", lambda: lambda *inputs: inputs[-1].zero_())
    with pytest.warns(RuntimeWarning, match="cannot use its Triton attention"):
        assert check(variant) is torch_twin.attend
