"""What we rely on in transformers."""

import pytest

from gen_plugins import Trie
from gen_plugins.hf import ledger, search
from tests.oracles import refused

pytestmark = pytest.mark.engine


def test_a_private_member_that_moves_gives_a_clear_error(monkeypatch):
    from transformers import GPT2Config, GPT2LMHeadModel
    from transformers.cache_utils import DynamicLayer

    assert ledger.misfit() is None
    model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1)).eval()
    monkeypatch.delattr("transformers.cache_utils.DynamicLayer")
    monkeypatch.setattr("gen_plugins.hf.model.misfit", ledger.misfit.__wrapped__)
    with refused(f"do not fit transformers .*{DynamicLayer.__name__}"):
        search(model, Trie.from_sequences([[1]]), [[2]])
