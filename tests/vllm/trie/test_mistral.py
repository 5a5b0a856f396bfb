"""Mistral's tokenizer and tool parser, which gives every plain chat a grammar of its own."""

import json

import pytest
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from transformers import LlamaConfig, LlamaForCausalLM

from gen_plugins import Trie
from tests.rig import serve
from tests.text.families import TEKKEN
from tests.vllm.trie.world import call

pytestmark = pytest.mark.engine

FIRST_BYTE = 1000


def small_tekken():
    """Version 11, the first for which the parser writes grammars."""
    whole = json.loads(TEKKEN.read_text())
    names = [token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    return {
        "config": whole["config"] | {"version": "v11", "default_vocab_size": 2000},
        "vocab": whole["vocab"][:1000],
        "special_tokens": [
            {"rank": rank, "token_str": name, "is_control": True}
            for rank, name in enumerate([*names, "[ARGS]", "[CALL_ID]"])
        ],
    }


def test_chats_keep_to_the_default_trie_and_to_a_choice(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=2000, num_hidden_layers=1, **sizes)
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    (tmp_path / "tekken.json").write_text(json.dumps(small_tekken()))
    Trie.from_sequences([[FIRST_BYTE + byte for byte in b"Lyon"]]).save(trie := tmp_path / "a.trie")
    flags = "--guided-decoding-trie-path", trie, "--enable-auto-tool-choice"
    with serve(tmp_path, *flags, tokenizer_mode="mistral", tool_call_parser="mistral") as server:

        def answer(**body):
            body["messages"] = [{"role": "user", "content": "Hi"}]
            return call(server, "/v1/chat/completions", body)[1]["choices"][0]["message"]["content"]

        assert answer() == answer(use_beam_search=True) == "Lyon"
        assert answer(structured_outputs={"choice": ["Nice"]}) == "Nice"
