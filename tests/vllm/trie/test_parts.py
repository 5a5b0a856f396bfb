"""The parts of the backend that need vLLM's classes but no engine."""

import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from gen_plugins import Trie
from gen_plugins.serving import choices
from gen_plugins.serving.constraint import Recipe, Tries
from gen_plugins.serving.snapshots import Snapshot
from gen_plugins.vllm.engine.grammar import TrieGrammar
from gen_plugins.vllm.frontend import beam_text as texts
from tests import oracles
from tests.oracles import catalogs, refused

pytestmark = pytest.mark.engine

EOS = (5, 37)


@given(catalogs(), st.data())
def test_the_grammar_equals_brute_force_through_accepts_and_rollbacks(sequences, data):
    gone = data.draw(st.sets(st.integers(1, 30)))
    grammar = TrieGrammar(Trie.from_sequences(sequences).filter(exclude=gone), EOS)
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


def choices_for(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    return tokenizer, choices.Choices(tokenizer, (len(tokenizer),), len(tokenizer) + 1)


def test_a_choice_gets_no_space_in_front_and_one_that_is_altered_is_left_to_vllm():
    tokenizer, made = choices_for("google-t5/t5-small")
    first = made.constraint(["ing", " house"]).trie.next_tokens([])
    assert sorted(tokenizer.convert_ids_to_tokens(first)) == ["ing", "▁house"]
    assert made.constraint(["日本"]) is None
    assert choices_for("google-bert/bert-base-uncased")[1].constraint(["Paris"]) is None


def test_a_beam_s_text_keeps_the_space_that_follows_its_prompt():
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    prompt, *tokens = tokenizer.convert_tokens_to_ids(["▁Say", "▁yes", "▁no"])
    assert texts.text_after(tokenizer, [prompt], tokens, skip=True) == " yes no"
    assert texts.token_texts(tokenizer, [prompt], tokens) == [" yes", " no"]


def test_the_cache_of_choices_is_bounded(monkeypatch):
    monkeypatch.setattr(choices, "CACHE_BYTES", 30_000)
    made = choices_for("openai-community/gpt2")[1]
    first = made.constraint(["a"])
    assert made.constraint(["a"]) is first
    for other in "bcde":
        made.constraint([other])
    assert made.constraint(["a"]) is not first


def test_a_snapshot_lasts_while_anyone_holds_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    first = Snapshot.take(Trie.from_sequences([[1]]))
    second, other = Snapshot(first.version), Snapshot.take(Trie.from_sequences([[2]]))
    del first, other
    assert [path.stem for path in tmp_path.glob("*/*")] == [second.version]
    del second
    assert not list(tmp_path.glob("*/*"))


def test_another_machine_reads_its_own_copy_and_refuses_another_version(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Trie.from_sequences([[1], [2]]).save(path := tmp_path / "a.trie")
    recipe = Recipe("a", Snapshot.take(path).version, str(path), exclude=[0]).pack()
    assert not list(tmp_path.glob("*/*"))
    assert Tries().get(recipe).next_tokens([]) == [2]
    Trie.from_sequences([[3]]).save(path)
    with refused("does not have version"):
        Tries().get(recipe)
