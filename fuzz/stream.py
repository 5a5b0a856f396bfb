"""Random vocabularies, ids, chunks and stops through the stream, against a slow twin."""

import pickle
import random
from pathlib import Path

from gen_plugins import GenPluginsError
from gen_plugins.text import Detokenizer
from gen_plugins.text.vocabulary import Vocabulary

TEXT = "ab é你😀\ufffd\0".encode()
BYTES = TEXT + b"\xed\xa0\xc0\xe0\xf4\x90\xff"
FAR_IDS = [-1, -(2**63), 2**30, 2**31, 2**32, 2**64, 10**40]
NOT_IDS = [None, 1.5, "1", b"1", [1], object()]


def fuzz_one(rng: random.Random, folder: Path) -> None:
    vocabulary = random_vocabulary(rng)
    detok = Detokenizer(vocabulary)
    if rng.random() < 0.1:
        detok = pickle.loads(pickle.dumps(detok))
    pool = [*range(len(vocabulary.pieces) + 2)] * 3 + rng.choices(FAR_IDS, k=2)
    ids = rng.choices(pool, k=rng.choice([0, 1, 5, 20, 20, 256, 600]))
    skip = rng.random() < 0.5
    whole = slow_decode(vocabulary, ids, skip)
    expect(detok.decode(ids, skip_special_tokens=skip), whole)

    cut = rng.randint(0, len(ids))
    said = detok.stream(skip_special_tokens=skip).push(ids[:cut]).text
    stops = [
        "".join(rng.choices("ab é\ufffd", k=rng.randint(1, 4))) for _ in range(rng.randrange(4))
    ]
    include = rng.random() < 0.5
    stream = detok.stream(
        prompt_ids=ids[:cut], skip_special_tokens=skip, stop=stops, include_stop=include
    )
    text, rest = "", ids[cut:]
    while rest:
        size = rng.randint(1, 8)
        chunk, rest = rest[:size], rest[size:]
        if rng.random() < 0.1:
            expect_refusal(rng.choice([stream.push, detok.decode]), [*chunk, rng.choice(NOT_IDS)])
        if rng.random() < 0.5:
            text += "".join(map(stream.step, chunk))
        else:
            text += stream.push(chunk, logprobs=rng.choice([None, [0] * len(chunk)])).text
    expect(said + text + stream.finish(), said + slow_stop(whole[len(said) :], stops, include))


def random_vocabulary(rng: random.Random) -> Vocabulary:
    def piece() -> bytes:
        size = rng.choice([0, 1, 1, 1, 2, 2, 3, 4, 15, 16, 17, 253, 254, 256, 257, 700])
        if rng.random() < 0.3:
            return bytes(rng.choices(BYTES, k=size))
        return (TEXT * 50)[(start := rng.randrange(len(TEXT))) : start + size]

    pieces = [piece() for _ in range(rng.randint(0, 20))]
    # Like a real decoder, an opener drops or changes ASCII, and keeps its piece's ending.
    openers = [rng.choice([each, each.lstrip(b"ab "), each.replace(b" ", b"#")]) for each in pieces]
    special = set(rng.choices(range(24), k=3))
    return Vocabulary(pieces, special, rng.choice([None, openers]), rng.random() < 0.5)


def slow_decode(vocabulary: Vocabulary, ids: list[int], skip: bool) -> str:
    data, started = b"", not vocabulary.openers
    for i in ids:
        known = 0 <= i < len(vocabulary.pieces) and vocabulary.pieces[i]
        if known and not (skip and i in vocabulary.special):
            data += vocabulary.pieces[i] if started else vocabulary.openers[i]
            started = bool(data) or not vocabulary.opens_until_text
    return data.decode(errors="replace")


def slow_stop(text: str, stops: list[str], include: bool) -> str:
    found = [(text.find(stop) + len(stop), stop) for stop in stops if stop in text]
    end, stop = min(found, key=lambda pair: pair[0], default=(len(text), ""))
    return text[: end if include else end - len(stop)]


def expect(actual: str, right: str) -> None:
    if actual != right:
        raise AssertionError(f"got {actual!r}, not {right!r}")


def expect_refusal(call, ids: list) -> None:
    try:
        call(ids)
    except GenPluginsError:
        return
    raise AssertionError(f"{ids!r} was accepted")
