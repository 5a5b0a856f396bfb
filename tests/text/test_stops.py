"""Stop strings, stop tokens, chunks and the logprob gate."""

import random

import numpy as np
import pytest

from gen_plugins import GenPluginsError
from gen_plugins.text import Chunk, Token, _stream, limits
from tests.text.families import load
from tests.text.scenarios import in_chunks, stepped

HELLO, WORLD, BANG, END = 15496, 995, 0, 50256


def brute_force(texts, stops, include, minimum):
    """What each step releases, and the stop string, by searching all the text so far."""
    text, sent, steps = "", 0, []
    for count, fresh in enumerate(texts, 1):
        for character in fresh:
            text += character
            if count > minimum and (found := [stop for stop in stops if text.endswith(stop)]):
                return [*steps, text[sent : len(text) - (0 if include else len(found[0]))]], found[
                    0
                ]
        starts = [n for stop in stops for n in range(len(stop)) if text.endswith(stop[:n])]
        clear = len(text) - (0 if include else max(starts))
        steps.append(text[sent:clear])
        sent = clear
    return steps, None


def test_stop_strings_equal_brute_force():
    rng, family = random.Random(0), load("gpt2")
    words = [family.encode(word) for word in ("a", "b", "ab", "aa", "aba", " a", "你", "š")]
    stopped = 0
    for _ in range(1500):
        ids = [i for word in rng.choices(words, k=rng.randint(1, 12)) for i in word]
        stops = ["".join(rng.choices("aab 你š", k=rng.randint(1, 5))) for _ in range(3)]
        include, minimum = rng.random() < 0.3, rng.choice([0, 0, 2, 5])
        texts = stepped(family.detok.stream(), ids)[:-1]
        steps, found = brute_force(texts, stops, include, minimum)
        stopped += found is not None

        options = {"stop": stops, "include_stop": include, "min_tokens": minimum}
        stream = family.detok.stream(**options)
        *ours, rest = stepped(stream, ids)
        assert ours == steps + [""] * (len(ids) - len(steps))
        assert (stream.finish_reason, stream.stop_reason) == (found and "stop", found)
        assert rest == ("" if found else "".join(texts).removeprefix("".join(steps)))

        stream = family.detok.stream(**options)
        chunks = [stream.push(part, logprobs=[0] * len(part)) for part in in_chunks(ids, rng)]
        assert "".join(chunk.text for chunk in chunks) == "".join(steps)
        assert [i for chunk in chunks for i in chunk.token_ids] == ids[: len(steps)]
        assert [token.id for chunk in chunks for token in chunk.tokens] == ids[: len(steps)]
    assert 300 < stopped < 1200


def test_a_stop_string_ends_every_family(family):
    stream = family.detok.stream(stop=["TR", "tre", "tr"], skip_special_tokens=True)
    ids = family.encode("THE LITTLE TREE the tree")
    text = "".join(stepped(stream, ids))
    assert text == family.decode(ids).partition(stream.stop_reason)[0]


@pytest.mark.parametrize(("include", "shown"), [(False, ""), (True, "!")])
def test_a_stop_token_is_hidden_or_shown(gpt2, include, shown):
    stream = gpt2.stream(stop="lo there", stop_token_ids=BANG, include_stop=include)
    chunk = stream.push([HELLO, BANG, WORLD], logprobs=[-1, -2, -3])
    tokens = [Token(HELLO, "Hello", b"Hello", -1), Token(BANG, shown, b"!", -2)]
    assert chunk == Chunk("Hello" + shown, [HELLO, BANG], tokens, "stop")
    assert stream.stop_reason == BANG
    assert stream.push([WORLD], logprobs=[0]) == Chunk("", [], [], "stop")


def test_a_stop_token_waits_for_min_tokens_and_ends_an_unfinished_character(gpt2):
    stream = gpt2.stream(stop_token_ids={BANG}, min_tokens=2)
    assert stepped(stream, [BANG, BANG, 160, BANG, HELLO]) == ["!", "!", "", "\ufffd", "", ""]


def test_a_stop_string_in_the_prompt_does_not_count(gpt2):
    assert gpt2.stream(prompt_ids=[HELLO], stop="o w").step(WORLD) == " world"


def test_what_finish_releases_can_complete_a_stop_string(gpt2):
    stream = gpt2.stream(prompt_ids=[160], stop="\ufffd")
    assert (stream.finish(), stream.finish_reason) == ("", "stop")


def test_a_token_has_the_text_that_it_completes_and_its_own_bytes(gpt2):
    chunk = gpt2.stream().push(np.array([47249, 232, -1]), logprobs=np.array([-0.5, -1, -2]))
    assert chunk.tokens == [
        Token(47249, "", b"\xf0\x9f\x98", -0.5),
        Token(232, "😊", b"\x8a", -1),
        Token(-1, "", b"", -2),
    ]


def test_only_a_chunk_with_logprobs_does_work_for_each_token(gpt2, monkeypatch):
    made = []
    monkeypatch.setattr(_stream, "Token", lambda *fields: made.append(fields[0]))
    stream = gpt2.stream()
    assert stream.push([HELLO]).tokens is None
    assert len(stream.push([WORLD, BANG], logprobs=[-1, -2]).tokens) == 2
    assert stream.push([END]).tokens is None
    assert made == [WORLD, BANG]


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda d: d.decode("Hello"), TypeError, "sequence of integers, not str"),
        (lambda d: d.decode(5), TypeError, "sequence of integers, not int"),
        (lambda d: d.decode([[1]]), TypeError, "integer, not list"),
        (lambda d: d.decode(np.ones(2)), TypeError, "integer, not float"),
        (lambda d: d.token_text(None), TypeError, "integer, not NoneType"),
        (lambda d: d.stream().step(1.0), TypeError, "integer, not float"),
        (lambda d: d.stream().push([1, 2], logprobs=[0]), ValueError, "1 logprobs for 2 ids"),
        (lambda d: d.stream().push([1], logprobs=["x"]), TypeError, "sequence of numbers"),
        (lambda d: d.stream(prompt_ids="Hi"), TypeError, "not str"),
        (lambda d: d.stream(stop=[""]), ValueError, "must not be empty"),
        (lambda d: d.stream(stop=[3]), TypeError, "must be a str"),
        (lambda d: d.stream(stop=["a"] * (limits.MAX_STOPS + 1)), ValueError, "limit is 4,096"),
        (lambda d: d.stream(stop="a" * (limits.MAX_STOP_CHARACTERS + 1)), ValueError, "limit"),
        (lambda d: d.stream(stop_token_ids=["a"]), TypeError, "integer, not str"),
        (lambda d: d.stream(min_tokens=-1), ValueError, "negative"),
        (lambda d: d.stream(min_tokens=1.5), TypeError, "integer"),
        (lambda d: d.from_tokenizer("gpt2"), TypeError, "use from_pretrained"),
        (lambda d: d.from_pretrained(None), TypeError, "name or a path"),
        (lambda d: type(d)("gpt2"), TypeError, "from_tokenizer"),
    ],
)
def test_bad_input_names_its_cause(gpt2, call, kind, cause):
    with pytest.raises(GenPluginsError, match=cause) as caught:
        call(gpt2)
    assert isinstance(caught.value, kind)


def test_a_refused_chunk_leaves_the_stream_as_it_was(gpt2):
    stream = gpt2.stream(prompt_ids=[47249])
    with pytest.raises(TypeError):
        stream.push([HELLO, "x"])
    assert (stream.step(232), stream.finish_reason) == ("😊", None)
