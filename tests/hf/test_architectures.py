"""Each kind of cache and of positions, against uncached passes. A new kind is one more line."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from gen_plugins import Trie
from gen_plugins.hf import TrieBeamSearch, search
from tests import oracles
from tests.hf.models import MIXED, PROMPT, Subject
from tests.oracles import assert_hits

pytestmark = pytest.mark.engine

SMALL = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
SMALL |= {"eos_token_id": 2, "pad_token_id": 0, "bos_token_id": 1, "initializer_range": 0.3}
KINDS = {
    "gemma2": {"sliding_window": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 32, "attention_window_size": 4},
    "rwkv": {},
    "minimax": {"num_local_experts": 2, "block_size": 4},
    "bart": {"decoder_layers": 1, "decoder_ffn_dim": 32, "decoder_attention_heads": 2},
}


@pytest.mark.parametrize("kind", KINDS)
def test_both_searches_equal_the_plain_search_on_a_batch(kind):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SMALL | KINDS[kind]))
    it, trie = Subject(model.eval(), [2], None), Trie.from_sequences(MIXED)
    prompts = [PROMPT, [20, 21], PROMPT[::-1]]
    expected = [oracles.beam_search(MIXED, it.logprobs(prompt), it.eos, 3) for prompt in prompts]
    for hits, right in zip(search(model, trie, prompts, num_beams=3), expected, strict=True):
        assert_hits(hits, right, 1e-4)
    sequences = model.generate(
        torch.tensor(prompts[::2]),
        num_beams=3,
        num_return_sequences=3,
        max_new_tokens=5,
        custom_generate=TrieBeamSearch(trie),
    )
    assert it.items(sequences) == [tokens for right in expected[::2] for tokens, *_ in right]
