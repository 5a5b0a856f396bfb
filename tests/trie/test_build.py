"""The short cut for IDs of one length gives the same file as the general build."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gen_plugins import Trie
from gen_plugins.trie import build
from tests.oracles import refused


@given(st.integers(1, 300), st.lists(st.integers(0, 31), min_size=1, max_size=5), st.integers(0, 9))
@example(4, [31, 31], 0)  # All 64 bits.
@example(5, [31, 31], 0)  # One too many.
@example(1, [0], 0)
def test_packed_keys_give_the_same_bytes(tmp_path_factory, rows, bits, seed):
    rng, spans = np.random.default_rng(seed), 2 ** np.array(bits)
    matrix = rng.integers(0, spans, (rows, len(bits)))
    matrix[0], matrix[-1] = spans - 1, 0
    matrix = matrix[rng.integers(0, rows, rows) if seed % 2 else slice(None)]  # Collisions.
    matrix += rng.integers(0, 2**31 - spans + 1)
    folder = tmp_path_factory.mktemp("packed")
    (trie := Trie.from_sequences(matrix)).save(folder / "a")
    assert all(row in trie.lookup(tokens) for row, tokens in enumerate(matrix))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "_KEY_BITS", 0)
        Trie.from_sequences(matrix).save(folder / "b")
    assert (folder / "a").read_bytes() == (folder / "b").read_bytes()


@pytest.mark.parametrize("last", [[7, 8, 9], [7, 8]])
def test_too_many_nodes_are_refused(monkeypatch, last):
    monkeypatch.setattr(build, "MAX_NODES", 5)
    with refused("limit of 5 trie nodes"):
        Trie.from_sequences([[1, 2, 3], [4, 5, 6], last])
