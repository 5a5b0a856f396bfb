import json

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from gen_plugins import Trie
from gen_plugins.rows.encoder import Encoder
from gen_plugins.trie.fit import check_tokenizer
from tests.oracles import refused

GPT2, T5 = "openai-community/gpt2", "google-t5/t5-small"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def gpt2():
    return Encoder(GPT2)


def test_items_are_the_tokens_of_prefix_string_and_suffix(gpt2):
    trie = Trie.from_strings(["New York", "New", "New York"], gpt2, prefix=" ", suffix="\n")
    assert len(trie) == 2
    assert trie.lookup([968, 1971, 198]) == ["New York"]
    assert trie.lookup([968, 198]) == ["New"]


def test_no_special_token_is_added_and_ids_can_be_given():
    assert Trie.from_strings(["hello you"], T5, item_ids=[7]).lookup([21820, 25]) == [7]


def test_a_tokenizer_s_truncation_and_padding_are_ignored_and_left_alone():
    source = Tokenizer.from_file(hf_hub_download(GPT2, "tokenizer.json")).to_str()
    cut = '"truncation":{"direction":"Right","max_length":1,"strategy":"LongestFirst","stride":0}'
    tokenizer = Tokenizer.from_str(source.replace('"truncation":null', cut))
    assert [15496, 995] in Trie.from_strings(["Hello world", "a"], tokenizer)
    assert tokenizer.truncation is not None


@pytest.mark.parametrize(
    ("strings", "tokenizer", "message", "kind"),
    [
        (["ok", "日本"], T5, "row 1: '日本' tokenizes to the unknown token", ValueError),
        (["ok", "a<|im_end|>"], SMOL, "row 1: the item holds the EOS token", ValueError),
        (["ok", ""], None, "row 1: the item is empty", ValueError),
        (["ok", "\ud800"], None, "row 1: .* not valid Unicode", ValueError),
        (["ok", 3], None, "row 1: an item must be a string", TypeError),
        ("text", None, "must be a list of strings", TypeError),
        ({"sku-1": "nail"}, None, "give its texts as strings", TypeError),
        ([], None, "catalog is empty", ValueError),
        (["ok"], 5, "tokenizer must be", TypeError),
        (["ok"], "./nowhere", "cannot load the tokenizer ./nowhere", ValueError),
    ],
)
def test_bad_strings_name_the_cause(gpt2, strings, tokenizer, message, kind):
    with refused(message, kind):
        Trie.from_strings(strings, tokenizer or gpt2, prefix=" ")


def test_sequences_are_checked_against_a_tokenizer(gpt2):
    with refused("row 1: token id 60000 is beyond the tokenizer's vocabulary"):
        Trie.from_sequences([[1], [2, 60_000]], tokenizer=gpt2)


def test_a_saved_trie_knows_its_tokenizer_even_when_filtered(gpt2, tmp_path):
    Trie.from_strings(["Paris", "Lyon"], gpt2).filter(exclude=["Lyon"]).save(tmp_path / "a.trie")
    trie = Trie.load(tmp_path / "a.trie")
    check_tokenizer(trie, "distilbert/distilgpt2")
    with refused("built for another tokenizer"):
        check_tokenizer(trie, SMOL)


def test_a_vocabulary_of_words_needs_no_letter_and_no_mark():
    model = {"type": "WordLevel", "vocab": {"hat": 0, "cap": 1}, "unk_token": "?"}
    tokenizer = Tokenizer.from_str(
        json.dumps({"version": "1.0", "added_tokens": [], "model": model})
    )
    assert list(Trie.from_strings(["cap"], tokenizer).items()) == [("cap", [1])]
