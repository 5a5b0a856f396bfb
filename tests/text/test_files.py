"""Finding and reading tokenizer files, whole and broken."""

import json
import shutil

import pytest

from gen_plugins import GenPluginsError
from gen_plugins.text import Detokenizer, limits
from tests.text.families import GPT2, KIMI_ADDED, V1, hub_file, load

RANKS = "5A== 0\nvQ== 1\noA== 2\n"
TEKKEN = {
    "config": {"default_vocab_size": 4, "default_num_special_tokens": 3},
    "vocab": [{"rank": 0, "token_bytes": "aGk="}],
}


def tokenizer_json(vocab, **fields):
    return json.dumps({"model": {"type": "BPE", "vocab": vocab, "merges": []}, **fields})


def test_a_hub_name_is_downloaded():
    assert Detokenizer.from_pretrained(GPT2).decode([15496, 995]) == "Hello world"


@pytest.mark.parametrize(
    "data",
    [
        RANKS.encode(),
        RANKS.replace("\n", "\r\n").encode("utf-8-sig"),
        RANKS.encode("utf-16"),
        b"\n\noA==\t2\n\n 5A==  0\nvQ== 1",
    ],
)
def test_a_rank_file_however_it_was_saved(tmp_path, data):
    (tmp_path / "any.tiktoken").write_bytes(data)
    stream = Detokenizer.from_pretrained(tmp_path).stream()
    assert [stream.step(token_id) for token_id in range(3)] == ["", "", "你"]


def test_kimi_keeps_tokens_that_are_added_but_not_special():
    detok = load("kimi-folder").detok
    assert detok.decode(KIMI_ADDED) == "[BOS][EOS]<|tool_call_begin|>"
    assert detok.decode(KIMI_ADDED, skip_special_tokens=True) == "<|tool_call_begin|>"


@pytest.mark.parametrize(
    ("listed", "text"),
    [(None, "<unk><s></s>hi"), ([{"token_str": "<a>"}], "<a><SPECIAL_1><SPECIAL_2>hi")],
)
def test_tekken_names_its_special_tokens(tmp_path, listed, text):
    (tmp_path / "tekken.json").write_text(json.dumps({**TEKKEN, "special_tokens": listed}))
    assert Detokenizer.from_pretrained(tmp_path).decode(range(4)) == text


def test_a_folder_with_only_a_sentencepiece_model(tmp_path):
    shutil.copy(V1, tmp_path)
    assert Detokenizer.from_pretrained(tmp_path).decode([1, 22557]) == "<s> Hello"


@pytest.mark.engine
def test_a_folder_that_only_transformers_can_read(tmp_path):
    assert Detokenizer.from_pretrained("facebook/wav2vec2-base-960h").decode([11, 11, 10]) == "HI"
    for name in ("sentencepiece.bpe.model", "tokenizer_config.json", "config.json"):
        shutil.copy(hub_file("FacebookAI/xlm-roberta-base", name), tmp_path)
    assert Detokenizer.from_pretrained(tmp_path).decode([35378, 8999]) == "Hello world"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no tokens"),
        (RANKS + "5A==\n", "line 4 is not base64 and a rank"),
        (RANKS + "5%== 3\n", "line 4 is not base64 and a rank"),
        (RANKS + "5A== 1\n", "line 4 repeats rank 1"),
        (RANKS + "5A== -1\n", "token id -1 is not between"),
        (f"5A== {limits.MAX_VOCABULARY}\n", "not between 0 and 4,194,303"),
        ("AAAA" * 21846 + " 0", "the limit is 65,535"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x80\x04pickle", "neither a SentencePiece model nor UTF-8"),
        (V1.read_bytes()[:1000], "ParseFromArray|parse"),
        ('{"model": {"vo', "not valid JSON"),
        ("[" * 100_000, "recursion|Stack overflow"),
        ("[]", "not a JSON object"),
        ('{"hidden_size": 8}', "neither a tokenizer.json nor a tekken.json"),
        ('{"model": {}}', "the field 'vocab' is missing"),
        ('{"model": 3}', "wrong type"),
        (tokenizer_json({"a": 4_000_000_000}), "not between 0 and"),
        (tokenizer_json({"a": "0"}), "token id '0' is not an integer"),
        (json.dumps(TEKKEN).replace("4", "null"), "counts, None and 3, must be integers"),
        (tokenizer_json({}), "vocabulary is empty"),
        (tokenizer_json({"a": 0}, decoder={"type": "Novel"}), "(?i)decoder|Novel"),
        (json.dumps({**TEKKEN, "vocab": []}), "declares 4 tokens, 3 special, but lists 0"),
        (json.dumps({**TEKKEN, "vocab": [{"rank": 5}]}), "has rank 5"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_broken_file_is_named_with_its_cause(tmp_path, content, cause):
    path = tmp_path / "broken"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(GenPluginsError, match=cause) as caught:
        Detokenizer.from_pretrained(path)
    assert isinstance(caught.value, ValueError)
    assert str(path) in str(caught.value)


def test_a_broken_configuration_is_the_file_that_is_named(tmp_path):
    (tmp_path / "tiktoken.model").write_text(RANKS)
    (tmp_path / "tokenizer_config.json").write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer_config\.json .* not valid JSON"):
        Detokenizer.from_pretrained(tmp_path)


def test_a_file_named_as_json_is_judged_as_json(tmp_path):
    (tmp_path / "tokenizer.json").write_text("// exported\n{}")
    with pytest.raises(ValueError, match="not valid JSON"):
        Detokenizer.from_pretrained(tmp_path)


def test_a_missing_or_oversized_file(tmp_path):
    for missing in (tmp_path, tmp_path / "nothing", "nothing/tokenizer.json"):
        with pytest.raises(FileNotFoundError, match=str(missing)):
            Detokenizer.from_pretrained(missing)
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(GenPluginsError, match="at most 536,870,912 bytes"):
        Detokenizer.from_pretrained(tmp_path / "huge")
