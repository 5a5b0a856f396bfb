"""The parts of the backend that need vLLM's classes but no engine."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from gen_plugins import Trie
from gen_plugins.vllm.engine.grammar import TrieGrammar
from gen_plugins.vllm.frontend import beam_text as texts
from tests import oracles
from tests.oracles import catalogs

pytestmark = pytest.mark.engine

EOS = (5, 37)


@given(catalogs(), st.data())
def test_the_grammar_equals_brute_force_through_accepts_and_rollbacks(sequences, data):
    gone = data.draw(st.sets(st.integers(1, 30)))
    grammar = TrieGrammar.of_trie(Trie.from_sequences(sequences).filter(exclude=gone), EOS)
    left, history = [s for row, s in enumerate(sequences) if row not in gone], []
    bitmask = torch.full((2, 2), -1, dtype=torch.int32)
    for _ in range(8):
        tokens, valid = data.draw(st.lists(st.integers(0, 5), max_size=3)), []
        for token in tokens:
            if 5 in history + valid or token not in oracles.allowed(left, history + valid, EOS):
                break
            valid.append(token)
        assert grammar.validate_tokens(tokens) == valid
        accepted = valid == tokens or 5 in history + valid
        assert grammar.accept_tokens("request", tokens) == accepted
        history += valid if accepted else []
        back = data.draw(st.integers(0, min(len(history), 1)))
        grammar.rollback(back)
        del history[len(history) - back :]
        assert grammar.is_terminated() == (5 in history)
        grammar.fill_bitmask(bitmask, 1)
        bits = np.unpackbits(bitmask[1].numpy().view(np.uint8), bitorder="little")
        assert bits.nonzero()[0].tolist() == oracles.allowed(left, history, EOS)
        assert bitmask[0].eq(-1).all()


def test_a_beam_s_text_keeps_the_space_that_follows_its_prompt():
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    prompt, *tokens = tokenizer.convert_tokens_to_ids(["▁Say", "▁yes", "▁no"])
    assert texts.text_after(tokenizer, [prompt], tokens, skip=True) == " yes no"
