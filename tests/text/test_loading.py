"""Tokenizers given by name or path, against AutoTokenizer and each format's own library."""

import json
import os
import shutil
import subprocess
import sys
from base64 import b64encode
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from gen_plugins import Detokenizer, Trie
from gen_plugins.rows.encoder import Encoder
from gen_plugins.rows.fingerprint import Fingerprint
from gen_plugins.text import files
from gen_plugins.trie.fit import check_tokenizer
from gen_plugins.trie.trie import contents_of, from_contents
from tests.oracles import refused
from tests.text import families
from tests.text.families import BERT, GPT2, LLAMA3, LLAMA4, QWEN, SMOL, T5, TEKKEN, V1, hub_file

TEXTS = ["Paris", "New  York's 12345 iPhone", "don'T a/b.\n/c", "café   1", "x  2"]


def tokens_of(tokenizer, texts=TEXTS, **options):
    return [tokens for _, tokens in Trie.from_strings(texts, tokenizer, **options).items()]


@contextmanager
def without_transformers():
    with patch.dict(sys.modules, transformers=None):
        yield


def old_llama(folder, *, configured=True):
    """As transformers 4 saved it: a normalizer puts a space before every text."""
    families.llama_v1().save_pretrained(folder)
    document = json.loads((folder / "tokenizer.json").read_text())
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = [{"type": "Prepend", "prepend": "▁"}, spaces]
    document |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    (folder / "tokenizer.json").write_text(json.dumps(document))
    config = {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if not configured:
        (folder / "tokenizer_config.json").unlink()
    return folder


def old_qwen(folder):
    from transformers import Qwen2Tokenizer

    parts = {
        name: hub_file(GPT2, f"{name}.{kind}")
        for name, kind in (("vocab", "json"), ("merges", "txt"))
    }
    Qwen2Tokenizer(**{name: str(path) for name, path in parts.items()}).save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    return folder


def with_a_token_in_its_config(folder):
    shutil.copy(hub_file(GPT2), folder)
    added = {"added_tokens_decoder": {"50257": {"content": "<a_1>", "special": False}}}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(added | {"tokenizer_class": "GPT2Tokenizer"})
    )
    return folder


def saved_anew(folder):
    families.llama_v1().save_pretrained(folder)
    return folder


SOURCES = [GPT2, T5, SMOL, BERT, "FacebookAI/roberta-base", "openai/whisper-tiny"]
SOURCES += [old_qwen, old_llama, saved_anew, with_a_token_in_its_config]


@pytest.mark.engine
@pytest.mark.filterwarnings("error:.*tokenizer.json")
@pytest.mark.parametrize("source", SOURCES)
def test_a_name_or_folder_is_what_auto_tokenizer_gives(source, tmp_path):
    name = source if isinstance(source, str) else str(source(tmp_path))
    own = families.auto(name)
    rows = [own.encode(" " + text, add_special_tokens=False) for text in TEXTS]
    ids = [*rows[1], len(own) - 1, *rows[3]]
    text = own.decode(ids, clean_up_tokenization_spaces=False)
    assert Detokenizer.from_pretrained(name).decode(ids) == text
    assert tokens_of(name, prefix=" ") == rows


@pytest.mark.parametrize("name", [SMOL, BERT, T5, "openai/whisper-tiny"])
def test_without_transformers_the_file_serves_with_one_warning(name):
    files._warn_once.cache_clear()
    with without_transformers(), pytest.warns(UserWarning) as caught:
        assert tokens_of(name) == tokens_of(name) == tokens_of(families.rust(name))
        assert Detokenizer.from_pretrained(name).decode(tokens_of(name, ["paris"])[0]) == "paris"
    assert sum("class may split text differently" in str(each.message) for each in caught) == 1


def llama_forms(folder):
    """One vocabulary: by its folder, as its file alone, as a live tokenizer and as a .model."""
    from tokenizers import Tokenizer

    bare = old_llama(folder / "bare", configured=False) / "tokenizer.json"
    return [
        old_llama(folder / "old"),
        bare,
        Tokenizer.from_file(str(bare)),
        families.llama_v1(),
        V1,
    ]


@pytest.mark.engine
def test_items_continue_a_text(tmp_path):
    model = families.processor(V1)
    lead = len(model.encode("Answer"))
    for tokenizer in llama_forms(tmp_path):
        for prefix in "\n", "\n\n", "[", " ", " [", "\n- ":
            expected = model.encode(f"Answer{prefix}Paris")[lead:]
            assert tokens_of(tokenizer, ["Paris"], prefix=prefix) == [expected]
        after_newline = model.encode("Answer\nParis")[lead + 1 :]
        assert tokens_of(tokenizer, ["Paris"], mid_text=True) == [after_newline]
        assert tokens_of(tokenizer, ["Paris"]) == [model.encode("Paris")]


def test_text_around_codes_has_no_stray_space(tmp_path):
    (path := tmp_path / "a.json").write_text("[[500, 600]]")
    newline = families.processor(V1).piece_to_id("<0x0A>")
    trie = Trie.from_catalog(path, tokenizer=V1, prefix="\n", suffix="\n")
    assert list(trie.items()) == [(0, [newline, 500, 600, newline])]


def test_other_tokenizers_keep_their_own_start():
    gpt2, t5 = families.rust(GPT2), families.rust(T5)
    assert tokens_of(gpt2, mid_text=True) == tokens_of(gpt2)
    assert tokens_of(t5, ["Paris"], prefix="city: ") == tokens_of(t5, ["city: Paris"])
    with refused("--mid-text does not apply"):
        tokens_of(t5, mid_text=True)


@pytest.mark.engine
@pytest.mark.parametrize("configured", [True, False])
def test_an_older_llama_file_starts_no_item_with_a_stray_space(tmp_path, configured):
    path = old_llama(tmp_path, configured=configured) / "tokenizer.json"
    assert tokens_of(path, ["Paris"], prefix=" ") == tokens_of(path, ["Paris"]) == [[5465]]


def test_a_sentencepiece_model():
    expected = families.processor(V1).encode(TEXTS)
    assert tokens_of(V1) == tokens_of(V1, prefix=" ") == expected
    with refused("row 0: the item holds the EOS"):
        Trie.from_sequences([[2]], tokenizer=V1)


@pytest.mark.engine
def test_a_sentencepiece_model_is_numbered_as_its_class_does(tmp_path):
    for name in ("sentencepiece.bpe.model", "tokenizer_config.json", "config.json"):
        shutil.copy(hub_file("FacebookAI/xlm-roberta-base", name), tmp_path)
    assert tokens_of(tmp_path / "sentencepiece.bpe.model", ["Hello world"]) == [[35378, 8999]]


@pytest.mark.parametrize(
    ("path", "module", "name"),
    [
        (LLAMA3, "llama3/tokenizer.py", "pat_str"),
        (LLAMA4, "llama4/tokenizer.py", "O200K_PATTERN"),
        (QWEN, "tokenizers/qwen_tokenizer.py", "PAT_STR"),
    ],
)
def test_a_rank_file_cuts_words_as_its_makers_do(path, module, name):
    source = (path.parents[1] / module).read_text()
    pattern = source.partition(f"{name} = r")[2].partition("  #")[0].strip('"')
    own = families.encoding(path, pattern=pattern)
    texts = [*TEXTS, "日本語のHTMLParser"]
    assert tokens_of(path, texts, prefix=" ") == [own.encode(" " + text) for text in texts]


def test_a_rank_file_has_the_fingerprint_of_the_same_tokenizer_json(tmp_path):
    pieces = map(families.load("gpt2").detok.token_bytes, range(50256))
    lines = (b"%s %d\n" % (b64encode(piece), rank) for rank, piece in enumerate(pieces))
    (path := tmp_path / "r50k.tiktoken").write_bytes(b"".join(lines))
    assert tokens_of(path) == tokens_of(families.rust(GPT2))
    check_tokenizer(Trie.from_strings([*TEXTS, "日本"], path), families.rust(GPT2))


def test_an_unknown_rank_file_is_not_guessed_at(tmp_path):
    pieces = [b"1", b"2", b"a", b"b", b"ab", b"12"]
    (path := tmp_path / "own.tiktoken").write_bytes(
        b"".join(b"%s %d\n" % (b64encode(piece), rank) for rank, piece in enumerate(pieces))
    )
    assert tokens_of(path, ["ab1"]) == [[4, 0]]
    for text, cause in ("12", "does not say how to cut words"), ("abc", "no token for byte 99"):
        with refused(cause):
            tokens_of(path, [text])


def test_kimi_s_added_tokens_are_whole():
    path = families.kimi_folder() / "tiktoken.model"
    assert tokens_of(path, ["a<|tool_call_begin|>"]) == [[64, 151645]]


@pytest.mark.engine
def test_every_kind_of_mistral_tokenizer_takes_the_others_tries(tmp_path):
    from transformers import MistralCommonBackend
    from vllm.tokenizers.mistral import MistralTokenizer

    shutil.copy(TEKKEN, tmp_path / "tekken.json")
    live = [
        kind.from_pretrained(str(tmp_path)) for kind in (MistralCommonBackend, MistralTokenizer)
    ]
    texts = [" the end", "\U0001f9a6"]  # The second is in parts of a character.
    by_file = Trie.from_strings(texts, TEKKEN)
    assert tokens_of(TEKKEN) == tokens_of(live[0]) == tokens_of(live[1])
    assert "Ġend" in contents_of(by_file).fingerprint.table().values()
    tries, encoders = [by_file], [Encoder(each) for each in (TEKKEN, *live)]
    for own in live:  # As earlier releases spelled them.
        tokens = contents_of(by_file).fingerprint.tokens
        old = Fingerprint.of(tokens, lambda t, own=own: str(own.convert_ids_to_tokens([t])[0]))
        tries.append(from_contents(contents_of(by_file)._replace(fingerprint=old)))
    assert len({contents_of(trie).fingerprint.digest for trie in tries}) == 3
    for trie in tries:
        for encoder in encoders:
            check_tokenizer(trie, encoder)
        check_tokenizer(trie.merge(by_file, tokenizer=encoders[0]), encoders[2])
        with refused("another tokenizer"):
            check_tokenizer(trie, families.rust(GPT2))
    with refused("Give merge the tokenizer"):
        tries[1].merge(by_file)


@pytest.mark.engine
@pytest.mark.parametrize("separate", [False, True])
def test_marian_items_are_in_the_target_s_pieces(tmp_path, separate):
    from transformers import MarianTokenizer

    models = [hub_file(T5, "spiece.model"), V1]
    pieces = [families.processor(path).id_to_piece(list(range(32000))) for path in models]
    lists = [pieces[0][:20_000], pieces[1]] if separate else [pieces[0] + pieces[1]] * 2
    for name, own in zip(("vocab.json", "target.json"), lists, strict=True):
        names = dict.fromkeys(["</s>", "<unk>", "<pad>", *own])
        (tmp_path / name).write_text(json.dumps({text: n for n, text in enumerate(names)}))
    paths = map(str, [*models, tmp_path / "vocab.json", tmp_path / "target.json"])
    tokenizer = MarianTokenizer(*paths, separate_vocabs=separate)
    text = "Straßenbahn Xylophon"
    source = tokenizer.encode(text, add_special_tokens=False)
    target = tokenizer(text_target=text, add_special_tokens=False).input_ids
    tokenizer.save_pretrained(tmp_path / "saved")
    assert tokens_of(tokenizer, [text]) == tokens_of(tmp_path / "saved", [text]) == [target]
    assert tokenizer.encode(text, add_special_tokens=False) == source != target


def test_a_character_that_the_tokenizer_would_drop_is_refused():
    with refused(r"row 1: 'a\\x04b' .* a character that the tokenizer drops"):
        Trie.from_strings(["ab", "a\x04b"], families.rust(SMOL))


def test_a_revision_reaches_the_hub(tmp_path):
    (path := tmp_path / "a.txt").write_text("Paris")
    commit = files.locate(GPT2, None).name
    assert [40313] in Trie.from_catalog(path, tokenizer=GPT2, revision=commit)
    with refused("cannot load the tokenizer"):
        Trie.from_catalog(path, tokenizer=GPT2, revision="no-such-branch")
    with refused("--revision is for a tokenizer that is given by its name"):
        Trie.from_catalog(path, tokenizer=families.rust(GPT2), revision="main")


@pytest.mark.parametrize("kept", [(), ("config.json", "tokenizer_config.json")])
def test_offline_a_cached_tokenizer_json_is_enough(tmp_path, kept):
    snapshot = files.locate(GPT2, None)
    shutil.copytree(snapshot.parents[1], own := tmp_path / snapshot.parents[1].name, symlinks=True)
    for file in own.glob("snapshots/*/*"):
        if file.name not in ("tokenizer.json", *kept):
            file.unlink()
    code = f"""if True:
        from gen_plugins import Detokenizer, Trie
        ((_, tokens),) = Trie.from_strings(["Paris"], {GPT2!r}).items()
        print(Detokenizer.from_pretrained({GPT2!r}).decode(tokens))
    """
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"Paris\n"
