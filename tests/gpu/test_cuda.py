"""`make test-gpu`. Plain unittest, so that a GPU machine needs no test packages.

Without a GPU, the comparisons run in Triton's interpreter and what only CUDA can show is skipped.
"""

import itertools
import os
import unittest
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

from gen_plugins import Trie
from gen_plugins.hf import TrieLogitsProcessor, score, search
from gen_plugins.kernels import apply_bitmask, mask_logits, token_logprobs
from gen_plugins.kernels.attention.choice import Variant, checked, triton_attend
from gen_plugins.kernels.backends import automatic
from gen_plugins.kernels.bits import MINUS_INFINITY
from gen_plugins.kernels.shortlist import Candidates, shortlist
from tests.hf.models import MIXED, PROMPT, TINY, random_ids, subject

ON_GPU = bool(os.environ.get("GEN_PLUGINS_TEST_GPU"))
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
ITEMS = np.random.default_rng(0).integers(4, [8990, 8, 8], (20_000, 3))
TRIE = Trie.from_sequences([*ITEMS.tolist(), *ITEMS[::3, :2].tolist()]).filter(
    exclude=range(0, 99, 2)
)
EOS = (2, 3)
WIDE_IDS = np.random.default_rng(0).integers(4, 300, (200_000, 4))


@contextmanager
def synchronisation(mode):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def batch(seed, dtype=torch.float32, columns=9008):
    """Rows at every depth, some on filtered items, and half of the logits already -inf."""
    torch.manual_seed(seed)
    rows = 64 if ON_GPU else 6
    logits = torch.randn(rows, columns).to(dtype)
    logits[logits < 0] = -torch.inf
    return logits, torch.from_numpy(ITEMS[seed : seed + rows]), torch.randint(0, 4, (rows,))


def masked_on_the_host(logits, tokens, lengths):
    mask_logits(logits, TRIE, tokens, lengths, EOS)
    return logits


def on_device(tensors):
    return [tensor.to(DEVICE, copy=True) for tensor in tensors]


class Equality(unittest.TestCase):
    def test_both_kernels_equal_the_cpu_s(self):
        for seed, dtype in enumerate(MINUS_INFINITY):
            for backend, columns in ("triton", 9008), ("triton", 9001), ("torch", 9001):
                with self.subTest(dtype=dtype, backend=backend, columns=columns):
                    expected, *history = inputs = batch(seed, dtype, columns)
                    logits, *sent = on_device(inputs)
                    words = torch.randint(-(2**31), 2**31, (len(logits), 270), dtype=torch.int32)
                    words[:, 128:256] = 0
                    apply_bitmask(expected, words, rows=[3, 1])
                    apply_bitmask(logits, words.to(DEVICE), rows=[3, 1], backend=backend)
                    self.assertTrue(torch.equal(logits.cpu(), expected))
                    mask_logits(logits, TRIE, *sent, EOS, backend=backend)
                    self.assertTrue(
                        torch.equal(logits.cpu(), masked_on_the_host(expected, *history))
                    )

    def test_attention_over_a_tree_equals_its_twin(self):
        sizes = [(2, 128), (3, 64), (1, 80), (8, 256)] if ON_GPU else [(2, 16)]
        dtypes = MINUS_INFINITY if ON_GPU else [torch.float16]
        for dtype, (group, size), paged in itertools.product(dtypes, sizes, (False, True)):
            variant = Variant(DEVICE, dtype, group, size, size, paged, *[not paged] * 3)
            with self.subTest(str(variant)):
                self.assertIs(checked(variant), triton_attend())

    def test_a_search_after_a_long_prompt_equals_the_plain_path(self):
        length, width = (1000, 128) if ON_GPU else (100, 8)
        model, trie = subject("tiny-llama").model.to(DEVICE), Trie.from_sequences(WIDE_IDS)
        prompts = [np.random.default_rng(n).integers(4, 300, length - n).tolist() for n in (0, 40)]
        for options in {}, {"renormalize": "catalog"}, {"do_sample": True, "seed": 1}:
            with self.subTest(**options), self.assertLogs("gen_plugins.hf") as logs:
                found = search(model, trie, prompts, num_beams=width, **options)
                self.assertIn("tree path, and looks ahead", logs.output[0])
                with patch.dict(os.environ, GEN_PLUGINS_DISABLE="tree"):
                    expected = search(model, trie, prompts, num_beams=width, **options)
                scores = (
                    [[hit.score for hit in hits] for hits in each] for each in (found, expected)
                )
                np.testing.assert_allclose(*scores, atol=1e-3)

    def test_scores_and_their_gradients_equal_the_host_s(self):
        for name in TINY:
            found = []
            for device in ("cpu", DEVICE):
                model = subject(name).model.to(device)
                scores = score(model, Trie.from_sequences(MIXED), [PROMPT, PROMPT[:2]])
                (gradient,) = torch.autograd.grad(scores.sum(), model.get_input_embeddings().weight)
                found.append((scores.cpu(), gradient.cpu()))
            torch.testing.assert_close(*found, atol=1e-2, rtol=1e-3)


@unittest.skipUnless(ON_GPU, "needs a GPU: make test-gpu")
class OnCuda(unittest.TestCase):
    def test_cuda_gets_the_triton_backend(self):
        self.assertEqual(automatic(DEVICE), "triton")

    def test_masking_never_synchronises(self):
        for backend in ("triton", "torch"):
            logits, tokens, lengths = on_device(batch(0))
            bitmask = torch.full((len(logits), 282), -1, dtype=torch.int32, device=DEVICE)
            rows = torch.arange(4, device=DEVICE)
            mask_logits(logits.clone(), TRIE, tokens, lengths, EOS)  # Uploads the trie.
            with self.subTest(backend), synchronisation("error"):
                mask_logits(logits, TRIE, tokens, lengths, EOS, backend=backend)
                apply_bitmask(logits, bitmask, rows=rows, backend=backend)
            self.assertTrue(torch.equal(logits.cpu(), masked_on_the_host(*batch(0))))

    def test_token_logprobs_never_synchronises(self):
        tokens, lengths = torch.from_numpy(ITEMS[100:164]), torch.arange(64) % 4
        expected = token_logprobs(logits := torch.randn(64, 3, 9008), TRIE, tokens, lengths, EOS)
        logits, *history = on_device([logits, tokens, lengths])
        token_logprobs(logits, TRIE, *history, EOS)  # Uploads the trie.
        with synchronisation("error"):
            found = token_logprobs(logits, TRIE, *history, EOS)
        torch.testing.assert_close(found.cpu(), expected)

    def test_a_captured_graph_follows_new_tokens(self):
        logits, tokens, lengths = inputs = on_device(batch(0))
        mask_logits(logits, TRIE, tokens, lengths, EOS)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            mask_logits(logits, TRIE, tokens, lengths, EOS)
        for seed in (1, 2):
            for target, source in zip(inputs, batch(seed), strict=True):
                target.copy_(source)
            graph.replay()
            self.assertTrue(torch.equal(logits.cpu(), masked_on_the_host(*batch(seed))))

    def test_the_processor_and_the_shortlist_never_synchronise(self):
        ids, scores = on_device([torch.tensor([[9, 50, 61]]), torch.zeros(1, 300)])
        processor = TrieLogitsProcessor(Trie.from_sequences(MIXED), EOS)
        processor(ids[:, :1], scores)
        with synchronisation("error"):
            steps = [processor(ids[:, :length], scores) for length in (2, 3, 2)]
            places, _ = shortlist(scores, scores[:, 0], [Candidates(np.arange(9), 1, 3)])
        allowed = [step[0].isfinite().nonzero().flatten().tolist() for step in steps]
        self.assertEqual(allowed, [[2, 3, 60, 61], [2, 3], [2, 3, 60, 61]])
        self.assertEqual(places.tolist(), [[0, 1, 2]])

    def test_a_step_of_a_search_synchronises_once(self):
        model, trie = subject("tiny-llama").model.to(DEVICE), Trie.from_sequences(WIDE_IDS)
        prompts, counts = random_ids(99, length=5)[:64], []
        search(model, trie, prompts, num_beams=32)
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            model.register_forward_pre_hook(lambda *_: counts.append(len(caught))),
            synchronisation("warn"),
        ):
            search(model, trie, prompts, num_beams=32, batch_size=64)
        self.assertEqual(set(np.diff(counts[1:]).tolist()), {1})

    def test_search_equals_the_host_s(self):
        trie = Trie.from_sequences(MIXED + random_ids(500)).filter(exclude=[1, 20])
        for name in TINY:
            for options in {}, {"renormalize": True}, {"do_sample": True, "seed": 1}:
                with self.subTest(name, **options):
                    (expected,), (hits,) = (
                        search(subject(name).model.to(device), trie, [PROMPT], **options)
                        for device in ("cpu", DEVICE)
                    )
                    self.assertEqual([h.items for h in hits], [h.items for h in expected])
                    scores = ([hit.score for hit in found] for found in (hits, expected))
                    np.testing.assert_allclose(*scores, atol=1e-3)
