"""Broken and split characters, and the faults that other detokenizers have with them."""

import itertools

import pytest

from gen_plugins.text import Detokenizer
from tests.text.families import GPT2, load, rust
from tests.text.scenarios import byte_ids, stepped

WITH_BYTES = ["gpt2", "byte-fallback", "sentencepiece-bpe", "tiktoken", "kimi-folder"]


@pytest.fixture(params=[*WITH_BYTES, pytest.param("tekken", marks=pytest.mark.engine)])
def spelled(request):
    """A family, and a function from bytes to one id for each."""
    family = load(request.param)
    ids = byte_ids(family.detok, family.size)
    return family, lambda data: [ids[byte] for byte in data]


@pytest.mark.parametrize("character", "é你😀\ufffd")
def test_a_character_comes_out_with_its_last_byte(spelled, character):
    family, spell = spelled
    ids = spell(character.encode())
    assert stepped(family.detok.stream(), ids) == [""] * (len(ids) - 1) + [character, ""]
    for cut in range(1, len(ids)):
        assert stepped(family.detok.stream(), ids[:cut]) == [""] * cut + ["\ufffd"]
        assert "".join(stepped(family.detok.stream(prompt_ids=ids[:cut]), ids[cut:])) == character


def test_a_shown_special_token_breaks_a_character(spelled):
    family, spell = spelled
    ids = [*spell(b"\xe4\xbd"), family.special, *spell(b"\xa0")]
    name = family.detok.token_text(family.special)
    assert stepped(family.detok.stream(), ids) == ["", "", "\ufffd" + name, "\ufffd", ""]


def test_invalid_bytes_come_out_as_soon_as_nothing_can_complete_them(gpt2):
    ids = byte_ids(gpt2, 256)
    endings = [bytes([first, 0x80, 0x80][:size]) for first in (0x80, 0xA0) for size in (1, 2, 3)]
    edges = b"a\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xe0\xe1\xed\xf0\xf4\xf5"
    for data in map(bytes, itertools.product(edges, repeat=3)):
        text = data.decode(errors="replace")
        completes = any((data + end).decode(errors="replace")[-1] != "\ufffd" for end in endings)
        *steps, last = stepped(gpt2.stream(), [ids[byte] for byte in data])
        assert ("".join(steps), last) == ((text[:-1], "\ufffd") if completes else (text, "")), data


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(gpt2):
    stream = gpt2.stream(prompt_ids=[15496, 995, 172, 253])
    assert stepped(stream, [246, 222, 0]) == ["", "😀", "!", ""]


@pytest.mark.parametrize("name", ["byte-fallback", "sentencepiece-bpe"])
def test_a_stray_byte_spoils_only_itself(name):
    assert stepped(load(name).detok.stream(), [264, 13, 131, 287]) == [
        "a",
        "\n",
        "\ufffd",
        " b",
        "",
    ]


def test_a_run_of_invalid_bytes_does_not_stall(gpt2):
    assert stepped(gpt2.stream(), [100] * 4000) == ["\ufffd"] * 4000 + [""]


def test_real_replacement_characters_are_text(gpt2):
    assert stepped(gpt2.stream(), [15496, 4210, 4210]) == ["Hello", "\ufffd", "\ufffd", ""]


def test_an_added_token_reads_as_it_was_written():
    tokenizer = rust(GPT2)
    tokenizer.add_tokens(["đem", "Ġé x", "长" * 200])
    detok = Detokenizer.from_tokenizer(tokenizer)
    assert detok.fallback_reason is None
    assert detok.decode([50257, 50258, 50259]) == "đemĠé x" + "长" * 200
    assert stepped(detok.stream(), [160, 50259]) == ["", "\ufffd" + "长" * 200, ""]


def test_a_tokens_bytes_and_text_are_its_own(gpt2):
    assert [list(gpt2.token_bytes(i)) for i in (47249, 232)] == [[240, 159, 152], [138]]
    assert [gpt2.token_text(i) for i in (160, 161, 8582, 995)] == [
        r"bytes:\xe4",
        r"bytes:\xe5",
        r"bytes:\xf0\x9f",
        " world",
    ]


@pytest.mark.parametrize("name", ["byte-fallback", "rewriting"])
def test_token_text_keeps_a_leading_space_and_an_unknown_id_is_empty(name):
    detok = load(name).detok
    assert [detok.token_text(i) for i in (1526, -1, 32005, 2**64)] == [" world", "", "", ""]
    assert "".join(stepped(detok.stream(prompt_ids=[22557]), [1526])) == " world"
