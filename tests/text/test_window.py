"""The fallback for decoders without a table, and the check that chooses it."""

import random

import pytest
from tokenizers import Regex, Tokenizer, decoders, models

from gen_plugins import GenPluginsError
from gen_plugins.text import Chunk, Detokenizer, window
from gen_plugins.text.source import Source
from gen_plugins.text.vocabulary import Vocabulary
from tests.text.families import load, ready
from tests.text.scenarios import TEXTS, stepped

TOKENS = ["a", "b", "▁", "▁a", "▁▁b▁", "##a", "##", ".", "'", "n't", "a</w>", "|", "<pad>", "Ġa"]
TOKENS += ["<0x20>", "<0x41>", "<s>"]
SPACES, FUSE = decoders.Replace("▁", " "), decoders.Fuse()


@pytest.mark.parametrize(
    ("steps", "has_table"),
    [
        (None, True),
        ([decoders.ByteLevel()], True),
        ([decoders.Metaspace()], True),
        ([decoders.Metaspace(prepend_scheme="never")], True),
        ([decoders.WordPiece()], True),
        ([decoders.WordPiece(cleanup=False), decoders.Metaspace()], True),
        ([SPACES, decoders.ByteFallback(), FUSE], True),
        ([SPACES, decoders.ByteFallback(), FUSE, decoders.Strip(" ", 1, 0)], True),
        ([SPACES, FUSE, decoders.Strip(" ", 2, 0)], False),
        ([SPACES, decoders.Strip(" ", 1, 0)], False),
        ([FUSE, decoders.Replace("ab", "X")], False),
        ([FUSE, decoders.Replace(Regex("a.?b"), "")], False),
        ([decoders.BPEDecoder()], False),
        ([decoders.CTC()], False),
    ],
)
def test_a_decoder_is_right_on_either_path(steps, has_table):
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(TOKENS)}, []))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.decoder = steps and decoders.Sequence(steps)
    detok, own, rng = Detokenizer.from_tokenizer(tokenizer), ready(tokenizer), random.Random(0)
    assert (detok.fallback_reason is None) == has_table
    for length in [*range(6)] * 20 + [150] * 4:
        ids, skip = rng.choices(range(len(TOKENS) + 1), k=length), rng.random() < 0.5
        text = own.decode(ids, skip_special_tokens=skip)
        assert detok.decode(ids, skip_special_tokens=skip) == text
        assert "".join(stepped(detok.stream(skip_special_tokens=skip), ids)) == text


def test_text_follows_a_prompt_cut_anywhere(windowed):
    ids = windowed.encode(" ".join(TEXTS).replace("e t", "e, t"))
    whole = windowed.detok.decode(ids)
    for cut in range(0, len(ids), 3):
        before = windowed.detok.decode(ids[:cut])
        if whole.startswith(before):
            assert (
                before + "".join(stepped(windowed.detok.stream(prompt_ids=ids[:cut]), ids[cut:]))
                == whole
            )


def test_a_long_silence_keeps_its_context(windowed):
    first, second = windowed.encode("THE LITTLE"), windowed.encode("TREE")
    ids = [*first, *[windowed.special, -1] * 300, *second]
    text = "".join(stepped(windowed.detok.stream(skip_special_tokens=True), ids))
    assert text == windowed.decode(first + second)


def test_a_character_that_the_prompt_began_comes_out_whole():
    ids = [22557, *(byte + 3 for byte in "你😀".encode())]
    for cut in range(1, len(ids)):
        text = "".join(stepped(load("rewriting").detok.stream(prompt_ids=ids[:cut]), ids[cut:]))
        assert text == ("你😀" if cut < 4 else "😀")


class Letters:
    """A tokenizer in which 0 is silent, 1 is invalid, and 9 raises."""

    def __init__(self):
        self.longest = 0

    def __call__(self, ids, skip_special_tokens):
        self.longest = max(self.longest, len(ids))
        if 9 in ids:
            raise RuntimeError("no nines")
        return "".join(["", "\ufffd", "a", "b"][token_id] for token_id in ids)


@pytest.mark.parametrize("token_id", [0, 1, 2, 77])
def test_the_window_is_bounded_and_does_not_stall(token_id):
    decode = Letters()
    steps = stepped(Detokenizer(Source(decode, [0, 1, 2, 3])).stream(), [3] + [token_id] * 1000)
    assert decode.longest <= window.LONG + 4
    assert "".join(steps) == decode([3] + [token_id % 77] * 1000, False)
    assert len(steps[-1]) <= 3


def test_a_wrong_guess_is_caught_by_the_check():
    guesses = [Vocabulary([b"", b"", b"a", piece], ()) for piece in (b"B", b"b")]
    assert Detokenizer(Source(Letters(), [2, 3], guesses)).fallback_reason is None
    detok = Detokenizer(Source(Letters(), [2, 3], guesses[:1]))
    assert "no table decodes" in detok.fallback_reason
    assert detok.decode([2, 3]) == "ab"


def test_a_decoder_that_raises_closes_only_its_stream():
    detok = Detokenizer(Source(Letters(), [2, 3, 9]))
    stream, other = detok.stream(stop="bb"), detok.stream()
    assert stream.push([2, 3, 9, 2]) == Chunk("ab", [2, 3], None, "error")
    assert "no nines" in stream.stop_reason
    assert (stream.step(2), stream.finish(), other.step(2)) == ("", "", "a")
    assert (other.step(9), other.finish_reason) == ("", "error")
    assert detok.token_text(9) == ""
    with pytest.raises(GenPluginsError, match="no nines"):
        detok.decode([9])
