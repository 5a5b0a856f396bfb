"""`token_logprobs` against a dense mask, and the gradients of what the masks have changed."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from gen_plugins import Trie
from gen_plugins.kernels import apply_bitmask, mask_logits, token_logprobs
from tests import oracles
from tests.kernels.conftest import DEVICE
from tests.oracles import FILTER_FORMS, catalogs, refused

TRIE = Trie.from_sequences([[1, 2], [1, 3], [4]])


@settings(max_examples=60)
@given(
    data=st.data(),
    sequences=catalogs(longest=4),
    eos=st.sampled_from([[7], [5, 7]]),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16]),
)
def test_values_and_gradients_equal_a_dense_mask_s(data, sequences, eos, dtype):
    gone = data.draw(st.sets(st.integers(1, 30)))
    with data.draw(FILTER_FORMS):
        trie = Trie.from_sequences(sequences).filter(exclude=gone)
    left = [tokens for number, tokens in enumerate(sequences) if number not in gone]
    rows = [[*row, *eos[::-1]] for row in data.draw(st.lists(st.sampled_from(left), min_size=1))]
    lengths = [data.draw(st.integers(0, len(row))) for row in rows]
    tokens = [[*row[:n], *[-100] * (7 - n)] for row, n in zip(rows, lengths, strict=True)]
    storage = torch.randn(8, len(rows), 9, dtype=dtype, device=DEVICE, requires_grad=True)
    logits = storage.transpose(0, 1)[:, :-1]
    expected = torch.zeros(len(rows), 7, dtype=torch.float64, device=DEVICE) + 0 * logits.sum()
    is_read = torch.zeros_like(logits, dtype=torch.bool)
    for row, length in enumerate(lengths):
        for at in range(length):
            allowed = oracles.allowed(left, tokens[row][:at], eos)
            is_read[row, at, allowed] = True
            own = logits[row, at].double()
            expected[row, at] = own[tokens[row][at]] - own[allowed].logsumexp(0)
    on_device = (torch.tensor(each, device=DEVICE) for each in (tokens, lengths))
    spoilt = logits.masked_fill(~is_read, torch.nan)
    weights = torch.rand_like(expected)
    (right,) = torch.autograd.grad((expected * weights).sum(), storage)
    for arguments in (tokens, lengths), on_device:
        found = token_logprobs(spoilt, trie, *arguments, eos)
        assert found.dtype == torch.promote_types(dtype, torch.float32)
        torch.testing.assert_close(found.double(), expected, atol=1e-5, rtol=0)
        (gradient,) = torch.autograd.grad((found * weights).sum(), storage, retain_graph=True)
        torch.testing.assert_close(
            gradient, right, atol=1e-2 if dtype.itemsize == 2 else 1e-5, rtol=0
        )


def test_the_way_of_a_device_gives_the_same_and_marks_a_token_off_the_trie(monkeypatch):
    logits = torch.randn(3, 3, 8, requires_grad=True)
    tokens = torch.tensor([[1, 3, 7], [4, 7, 0], [1, 4, 7]])
    expected = token_logprobs(logits, TRIE, tokens, [3, 2, 1], 7)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    found = token_logprobs(logits, TRIE, tokens, torch.tensor([3, 2, 2]), 7)
    assert found[2, 1] == -torch.inf
    found = found.masked_fill(found.isinf(), 0)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), logits) for x in (found, expected)))


def test_nothing_is_read_back_from_a_device():
    logits = torch.empty(2, 3, 8, device="meta", requires_grad=True)
    tokens = torch.tensor([[1, 2, 7], [4, 7, 0]])
    for where in ("cpu", "meta"):
        token_logprobs(logits, TRIE, tokens.to(where), [3, 2], 7).sum().backward()
        assert logits.grad.shape == logits.shape


@pytest.mark.parametrize(
    ("tokens", "lengths", "message"),
    [
        ([[1, 2], [1, 4]], [2, 2], r"row 1, position 1: .* not allow token 4 after \[1\]"),
        ([[1, 7], [4, 7]], [2, 2], "row 0, position 1"),
        ([[1, 2], [4, -100]], [2, 2], "leave out the padding"),
        ([[1, 2], [4, 7]], [2, 3], "lengths must be from 0 to 2, not 3"),
        ([[1, 2, 7], [4, 7, 7]], [2, 2], r"not \(2, 2, 8\), \(2, 3\) and \(2,\)"),
        ([1, 2], [2, 2], "tokens must have 2 dimensions"),
    ],
)
def test_bad_input_is_refused(tokens, lengths, message):
    with refused(message):
        token_logprobs(torch.zeros(2, 2, 8), TRIE, tokens, lengths, 7)


def test_huge_logits_lose_no_precision():
    found = token_logprobs(torch.full((1, 1, 8), -1e9), TRIE, [[4]], [1], 7)
    assert found.exp().item() == pytest.approx(0.5)


def test_no_rows_or_no_positions():
    for shape in (0, 3), (2, 0):
        tokens, lengths = torch.zeros(shape).long(), [0] * shape[0]
        assert token_logprobs(torch.zeros(*shape, 8), TRIE, tokens, lengths, 7).shape == shape


def by_trie(logits, **options):
    mask_logits(logits, TRIE, [[0], [1]], [0, 1], 7, **options)


def by_bitmask(logits, **options):
    words = torch.tensor([[0b10010], [0b1100]], dtype=torch.int32, device=logits.device)
    apply_bitmask(logits, words, **options)


ALLOWED = torch.tensor([[0, 1, 0, 0, 1, 0, 0, 0], [0, 0, 1, 1, 0, 0, 0, 0]]) == 1
MAKERS = {
    "tanh": lambda x: x[:, 0].tanh(),
    "a view of tanh": lambda x: x.tanh()[:, -1],
    "transposed": lambda x: x[:, 0].T.contiguous().exp().T,
    "log_softmax": lambda x: x[:, 0].log_softmax(1),
    "a product": lambda x: x[:, 0] * 2,
}


@pytest.mark.parametrize("mask", [by_trie, by_bitmask])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_masks_give_the_gradient_of_masked_fill(mask, make, backend, device):
    x = torch.randn(2, 3, 8, device=device, requires_grad=True)
    logits, expected = make(x), make(x).masked_fill(~ALLOWED.to(device), -torch.inf)
    mask(logits, backend=backend)
    assert torch.equal(logits, expected)
    weights = torch.rand_like(logits)  # Not 0 where masked, as a softmax's would be.
    torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in (logits, expected)))


@pytest.mark.parametrize("mask", [by_trie, by_bitmask])
def test_what_autograd_cannot_follow_is_masked_and_its_gradient_refused(mask):
    x = torch.randn(2, 8, requires_grad=True)
    for logits in x.tanh().split(2)[0], checkpoint(torch.tanh, x, use_reentrant=False):
        mask(logits)
        assert torch.equal(logits.isfinite(), ALLOWED)
        with refused("Mask logits.clone"):
            logits.logsumexp(1).sum().backward()
    logits = x.tanh()
    mask(logits.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        logits.logsumexp(1).sum().backward()


@pytest.mark.parametrize("mask", [by_trie, by_bitmask])
def test_a_leaf_and_an_inference_tensor_are_masked(mask):
    with torch.inference_mode():
        inferred = torch.zeros(2, 8)
    for logits in torch.zeros(2, 8, requires_grad=True), inferred:
        mask(logits)
        assert torch.equal(logits.isfinite(), ALLOWED)
