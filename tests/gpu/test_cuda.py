"""What only a GPU can show. `make test-gpu` runs these, and the kernel tests on the GPU too."""

from contextlib import contextmanager

import pytest
import torch

from gen_plugins import Trie
from gen_plugins.hf import TrieLogitsProcessor, search
from gen_plugins.kernels import apply_bitmask, mask_logits
from gen_plugins.kernels.backends import automatic
from gen_plugins.kernels.shortlist import Candidates, shortlist
from tests.hf.models import MIXED, PROMPT, TINY, random_ids, subject
from tests.kernels.conftest import DEVICE
from tests.oracles import assert_hits

TRIE = Trie.from_sequences(MIXED + random_ids(500)).filter(exclude=[1, 20])
EOS = (2, 3)


@contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def batch(seed):
    torch.manual_seed(seed)
    tokens = torch.tensor(random_ids(500, seed=seed)[::7][:32])
    return torch.randn(32, 9000), tokens, torch.randint(0, 4, (32,))


def masked_on_the_host(logits, tokens, lengths):
    mask_logits(logits, TRIE, tokens, lengths, EOS)
    return logits


def test_cuda_gets_the_triton_backend():
    assert automatic(DEVICE) == "triton"


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_masking_never_synchronises(backend):
    logits, tokens, lengths = (tensor.to(DEVICE) for tensor in batch(0))
    bitmask = torch.full((32, 282), -1, dtype=torch.int32, device=DEVICE)
    rows = torch.arange(4, device=DEVICE)
    mask_logits(logits.clone(), TRIE, tokens, lengths, EOS, backend=backend)  # Uploads the trie.
    with no_synchronisation():
        mask_logits(logits, TRIE, tokens, lengths, EOS, backend=backend)
        apply_bitmask(logits, bitmask, rows=rows, backend=backend)
    assert torch.equal(logits.cpu(), masked_on_the_host(*batch(0)))


def test_a_captured_graph_follows_new_tokens():
    logits, tokens, lengths = inputs = [tensor.to(DEVICE) for tensor in batch(0)]
    mask_logits(logits, TRIE, tokens, lengths, EOS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mask_logits(logits, TRIE, tokens, lengths, EOS)
    for seed in (1, 2):
        for target, source in zip(inputs, batch(seed), strict=True):
            target.copy_(source)
        graph.replay()
        assert torch.equal(logits.cpu(), masked_on_the_host(*batch(seed)))


def test_the_processor_and_the_shortlist_never_synchronise():
    ids, scores = torch.tensor([[9, 50, 61]], device=DEVICE), torch.zeros(1, 300, device=DEVICE)
    processor = TrieLogitsProcessor(TRIE, EOS)
    processor(ids[:, :1], scores)
    with no_synchronisation():
        steps = [processor(ids[:, :length], scores) for length in (2, 3, 2)]
        places, _ = shortlist(scores, scores[:, 0], [Candidates(torch.arange(9).numpy(), 1, 3)])
    allowed = [step[0].isfinite().nonzero().flatten().tolist() for step in steps]
    assert allowed == [[2, 3, 60, 61], [2, 3], [2, 3, 60, 61]]
    assert places.tolist() == [[8, 0, 1]]


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("options", [{}, {"renormalize": True}, {"do_sample": True, "seed": 1}])
def test_search_equals_the_host_s(name, options):
    model = subject(name).model
    (expected,) = search(model.cpu(), TRIE, [PROMPT], num_beams=16, **options)
    (hits,) = search(model.to(DEVICE), TRIE, [PROMPT], num_beams=16, **options)
    assert_hits(hits, [(hit.token_ids, hit.logprob, hit.score) for hit in expected], 1e-3)
