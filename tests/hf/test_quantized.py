"""A model that quantizes its activations takes the fast paths, and faults are still caught."""

import logging
import re
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from benchmarks.quantized import fp8_inputs
from gen_plugins import Trie
from gen_plugins.hf import plan, search
from gen_plugins.hf.runners.tree import TreeModelRunner
from gen_plugins.runtime.noise import jittered
from gen_plugins.runtime.slots import Slots
from tests.hf.models import MIXED, PROMPT, random_ids, subject

TRIE = Trie.from_sequences(MIXED)


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "gen_plugins.hf")
    return caplog


@pytest.fixture
def fp8():
    """SmolLM2 with FP8 activations. As on a GPU, its last bits depend on the batch's shape."""
    it = subject("smollm")
    with (
        patch.dict(plan._checked, clear=True),
        it.model.model.layers[0].register_forward_hook(lambda _, __, x: jittered(x, torch.half)),
        fp8_inputs(it.model),
    ):
        yield it


def test_smollm2_in_fp8_takes_the_tree_and_is_allowed_its_noise(fp8, log):
    trie = Trie.from_sequences(random_ids(9, length=2, codes=3))
    (hits,) = search(fp8.model, trie, [PROMPT], num_beams=len(trie))
    assert "takes the tree path, and looks ahead" in log.text
    (checked,) = plan._checked[fp8.model].values()
    assert checked.why_no_padding is checked.why_no_narrow_head is None
    after = fp8.logprobs()
    errors = [
        abs(logprob - after(tuple(hit.token_ids[:depth]))[hit.token_ids[depth]])
        for hit in hits
        for depth, logprob in enumerate(hit.token_logprobs)
    ]
    assert 0.01 < max(errors) < checked.rounding(fp8.model) < 3
    # With three beams or more, no first token is pruned, so only the nearest rival is in doubt.
    gap, count = min((hits[n - 1].score - hits[n].score, n) for n in range(3, len(hits)))
    (best,) = search(fp8.model, trie, [PROMPT], num_beams=count)
    assert 0.01 < gap < 2 and not best[-1].proven


def wrong_position(shift, stock=TreeModelRunner._inputs):
    def shifted(*args):
        inputs = stock(*args)
        return inputs | {"position_ids": inputs["position_ids"] + shift}

    return patch.object(TreeModelRunner, "_inputs", shifted)


def lost_ancestor(stock=Slots.assign):
    def without_the_first(slots, nodes):
        paths = stock(slots, nodes).copy()
        paths[:, 0] = paths[:, -1]
        return paths

    return patch.object(Slots, "assign", without_the_first)


def another_cache(stock=TreeModelRunner.run_prompts):
    def mixed_up(runner, roots, head):
        own, right = runner._prompts, list(stock(runner, roots, head))
        runner._prompts = replace(own.with_new_cache(head), input_ids=own.input_ids + 1000)
        list(stock(runner, roots, head))
        return iter(right)

    return patch.object(TreeModelRunner, "run_prompts", mixed_up)


@pytest.mark.parametrize(
    "fault",
    [wrong_position(1), wrong_position(-1), lost_ancestor(), another_cache()],
    ids=["one too far", "one too near", "lost ancestor", "another cache"],
)
def test_smollm2_s_noise_in_fp8_hides_no_fault(fp8, fault, log):
    with fault:
        search(fp8.model, Trie.from_sequences([[50], [51]]), [PROMPT], num_beams=1)
    (message,) = (line for line in log.messages if "plain path, as a self-check gave other" in line)
    error, limit = map(float, re.search(r"error is ([\d.]+) .* limit (\d\.\d+)", message).groups())
    assert error >= limit > 0.05


def widths_of_logits(model, **options):
    """The hits, and how many logits the output layer gave in the last pass."""
    widths, head = [], model.get_output_embeddings()
    with head.register_forward_hook(lambda _, __, logits: widths.append(logits.shape[-1])):
        (hits,) = search(model, TRIE, [PROMPT], renormalize="catalog", **options)
    return [hit.score for hit in hits], widths[-1]


def test_the_output_layer_is_narrowed_under_accelerate_s_hooks():
    hooks = pytest.importorskip("accelerate.hooks")
    expected, narrow = widths_of_logits(model := subject.__wrapped__("tiny-llama").model)
    for module in model.modules():
        hook = hooks.AlignDevicesHook("cpu", io_same_device=module is model)
        hooks.add_hook_to_module(module, hook)
    del plan._checked[model]
    scores, width = widths_of_logits(model)
    assert width == narrow < 20
    np.testing.assert_allclose(scores, expected, atol=1e-5)


class FP8Head(torch.nn.Module):
    """Its scale is for each block of 100 rows, so rows cannot be cut from its weight alone."""

    def __init__(self, plain):
        super().__init__()
        self.register_buffer("weight", plain.weight.detach().to(torch.float8_e4m3fn))
        self.register_buffer("scales", torch.ones(3))

    def forward(self, hidden):
        assert len(self.weight) == 300, "on CUDA, this would end the process"
        return hidden @ self.weight.float().T * self.scales.repeat_interleave(100)


@pytest.mark.parametrize("kind", ["quantized", "offloaded"])
def test_an_output_layer_that_is_not_plain_runs_whole_and_the_log_says_why(kind, log):
    model = subject.__wrapped__("tiny-llama").model
    if kind == "quantized":
        model.lm_head = FP8Head(model.lm_head)
    else:
        pytest.importorskip("accelerate").cpu_offload(model.lm_head, torch.device("cpu"))
    assert widths_of_logits(model)[1] == 300
    assert "whole output layer runs, as its output layer is quantized, sharded or" in log.text
