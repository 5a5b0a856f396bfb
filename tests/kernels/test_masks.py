"""Every backend against brute force, bit for bit. Without a GPU, Triton's runs interpreted."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gen_plugins import Trie
from gen_plugins.kernels import apply_bitmask, mask_logits
from gen_plugins.kernels.api import mask_rows
from gen_plugins.kernels.backends import choose
from gen_plugins.kernels.bits import as_bits
from gen_plugins.trie.trie import contents_of
from tests import oracles
from tests.oracles import FILTER_FORMS, catalogs, refused

DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
LAYOUTS = st.sampled_from(["plain", "inset", "transposed"])


def canvas(rows, columns, dtype, layout, device):
    """Random storage, and a function that finds the logits in it. The rest must stay as it is."""
    shape, view = {
        "plain": ((rows, columns), lambda storage: storage),
        "inset": ((rows + 2, columns + 7), lambda storage: storage[1:-1, 3:-4]),
        "transposed": ((columns, rows), lambda storage: storage.T),
    }[layout]
    storage = torch.randn(shape, generator=torch.Generator().manual_seed(columns)).to(dtype)
    storage[storage < -0.5], storage[storage > 1.8] = -torch.inf, torch.nan
    return storage.to(device), view


def assert_same_bits(actual, expected):
    assert torch.equal(as_bits(actual.cpu())[0], as_bits(expected.cpu())[0])


def masked_by_hand(logits, sequences, histories, eos):
    for row, history in zip(logits, histories, strict=True):
        keep = oracles.allowed(sequences, history, eos)
        values = row[keep]
        row[:] = -torch.inf
        row[keep] = 0 if values.isneginf().all() else values


def padded(histories, device, dtype=torch.int64):
    width = max(map(len, histories))
    tokens = [[*history, *[1] * (width - len(history))] for history in histories]
    lengths = list(map(len, histories))
    return (torch.tensor(values, dtype=dtype, device=device) for values in (tokens, lengths))


@settings(max_examples=25)
@given(data=st.data(), dtype=DTYPES, layout=LAYOUTS, columns=st.sampled_from([40, 64, 8200]))
def test_mask_logits_equals_brute_force(backend, device, data, dtype, layout, columns):
    token = st.sampled_from([0, 1, 31, 32, columns - 1])
    sequences = data.draw(catalogs(token, longest=4))
    gone = data.draw(st.sets(st.integers(1, 30)))
    with data.draw(FILTER_FORMS):  # In two steps, so that overrides may lie on a reach of its own.
        trie = (
            Trie.from_sequences(sequences).filter(exclude=list(gone)[1:]).filter(exclude=list(gone))
        )
    on_trie = st.sampled_from(sorted(oracles.prefixes(sequences)))
    anything = st.lists(token | st.sampled_from([2, -1, 2**31 - 1]), max_size=6)
    histories = data.draw(st.lists(on_trie | on_trie | anything, min_size=1, max_size=4))
    eos = data.draw(st.sampled_from([[2], [2, columns - 2]]))
    storage, view = canvas(len(histories), columns, dtype, layout, device)
    expected = storage.clone()
    left = [tokens for row, tokens in enumerate(sequences) if row not in gone]
    masked_by_hand(view(expected), left, histories, eos)
    index_type = data.draw(st.sampled_from([torch.int32, torch.int64]))
    mask_logits(view(storage), trie, *padded(histories, device, index_type), eos, backend=backend)
    assert_same_bits(storage, expected)


def test_a_root_with_thousands_of_children_and_chosen_rows(backend, device):
    sequences = [[token, token % 7 + 1] for token in range(1, 16_385, 2)]
    trie = Trie.from_sequences(sequences).filter(exclude=range(0, 8192, 9))
    histories = [[], [3], [16_383], [8193], [1], [4], [3, 4], [], []]
    rows = torch.tensor([8, 0, 2, 3, 7, 5, 4, -1, 9], device=device)
    logits, _ = canvas(9, 16_400, torch.float32, "plain", device)
    expected = logits.clone()
    left = [tokens for row, tokens in enumerate(sequences) if row % 9]
    masked_by_hand([expected[row] for row in rows[:7]], left, histories[:7], [0])
    mask_rows(logits, trie, *padded(histories, device), (0,), rows=rows, backend=backend)
    assert_same_bits(logits, expected)


@settings(max_examples=25)
@given(
    dtype=DTYPES,
    layout=LAYOUTS,
    columns=st.sampled_from([1, 31, 32, 33, 100, 4096, 12_301]),
    spare_words=st.sampled_from([-200, -1, 0, 2]),
    rows=st.none() | st.lists(st.integers(0, 2), max_size=4),
    zeros=st.sampled_from([0.3, 0.995]),
)
def test_apply_bitmask_equals_brute_force(
    backend, device, dtype, layout, columns, spare_words, rows, zeros
):
    rng = np.random.default_rng(columns)
    words = rng.integers(-(2**31), 2**31, (3, max(-(-columns // 32) + spare_words, 0)), np.int32)
    words[rng.random(words.shape) < 0.3] = -1
    words[rng.random(words.shape) < zeros] = 0
    storage, view = canvas(3, columns, dtype, layout, device)
    expected = storage.clone()
    for row in range(3) if rows is None else rows:
        bits = np.unpackbits(words[row].view(np.uint8), bitorder="little")
        banned = [at for at in range(columns) if at >= len(bits) or not bits[at]]
        view(expected)[row, banned] = -torch.inf
    apply_bitmask(view(storage), torch.from_numpy(words).to(device), rows=rows, backend=backend)
    assert_same_bits(storage, expected)


def test_rows_past_two_to_the_31_elements(backend, device):
    # Only the pages that are touched take memory.
    storage = torch.empty(2**31 + 5000, dtype=torch.float16, device=device)
    logits = storage.as_strided((3, 64), (2**30 + 64, 1)).fill_(1)
    bitmask = torch.tensor([[-1, -1], [-1, -1], [0b110, 0]], dtype=torch.int32, device=device)
    apply_bitmask(logits, bitmask, backend=backend)
    assert logits.isfinite().sum(1).tolist() == [64, 64, 2]
    mask_logits(logits, Trie.from_sequences([[2]]), [[2]] * 3, [1, 0, 0], 9, backend=backend)
    assert logits.isfinite().nonzero().tolist() == [[0, 9], [1, 2], [2, 2]]


def test_the_kernels_guard_indices_that_no_one_checked(backend, device):
    """On a device, checking values first would mean waiting for them."""
    kernels, storage = choose(backend, device), torch.ones(5, 64, device=device)
    rows = torch.tensor([-1, 3, 2**40, 1], device=device)
    kernels.apply_bitmask(storage[1:4], torch.zeros(3, 2, dtype=torch.int32, device=device), rows)
    assert storage.isfinite().sum(1).tolist() == [64, 64, 0, 64, 64]
    nodes, storage = contents_of(Trie.from_sequences([[1, 1, 1]])).nodes, storage.fill_(1)
    tokens = torch.ones(3, 2, dtype=torch.int64, device=device)
    lengths = torch.tensor([-1, 3, 2**40], device=device)
    kernels.mask_rows(storage[1:4], nodes, tokens, lengths, (9,), None)
    assert storage[1:4].isfinite().nonzero().tolist() == [[0, 9], [1, 9], [2, 9]]
    assert storage[::4].eq(1).all()


WORDS = torch.zeros(2, 1, dtype=torch.int32)


@pytest.mark.parametrize(
    ("logits", "bitmask", "options", "message", "kind"),
    [
        (np.zeros((2, 8)), WORDS, {}, "logits must be a dense torch tensor", TypeError),
        (torch.zeros(2, 8).long(), WORDS, {}, "logits must be torch.float32", TypeError),
        (torch.zeros(2, 2, 8), WORDS, {}, "logits must have 2 dimensions", ValueError),
        (torch.zeros(8).expand(2, 8), WORDS, {}, "cannot share memory", ValueError),
        (torch.zeros(2, 8), WORDS.long(), {}, "bitmask must be torch.int32", TypeError),
        (torch.zeros(3, 8), WORDS, {}, "bitmask has 2 rows", ValueError),
        (torch.zeros(2, 8), WORDS.to("meta"), {}, "bitmask is on meta", ValueError),
        (torch.zeros(2, 8), WORDS, {"rows": [2]}, "rows must be from 0 to 1, not 2", ValueError),
        (torch.zeros(2, 8), WORDS, {"rows": [0.5]}, "rows must be torch.int32", TypeError),
        (torch.zeros(2, 8), WORDS, {"backend": "gpu"}, "backend must be", ValueError),
    ],
)
def test_bad_bitmask_arguments_are_named(logits, bitmask, options, message, kind):
    with refused(message, kind):
        apply_bitmask(logits, bitmask, **options)


@pytest.mark.parametrize(
    ("tokens", "lengths", "eos", "columns", "message"),
    [
        ([[1], [1]], [1, 2], 0, 8, "lengths must be from 0 to 1, not 2"),
        ([[1], [1]], [1, -1], 0, 8, "not -1"),
        ([[1]], [1], 0, 8, "have 2, 1 and 1 rows"),
        ([[1], [1]], [1, 1], [], 8, "an EOS token id is needed"),
        ([[1], [1]], [1, 1], 8, 8, "EOS token id 8 is beyond"),
        ([[1], [1]], [1, 1], 5, 8, "row 0 holds the EOS token"),
        ([[1], [1]], [1, 1], 0, 4, "row 0 holds token id 5, beyond"),
    ],
)
def test_bad_trie_arguments_are_named(tokens, lengths, eos, columns, message):
    with refused(message):
        mask_logits(torch.zeros(2, columns), Trie.from_sequences([[1, 5]]), tokens, lengths, eos)
