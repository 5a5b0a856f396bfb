"""Long lists of values in a `where`, and the reading of times, against plain Python."""

import datetime
import random

import numpy as np
import pytest

from gen_plugins import Trie
from gen_plugins.rows.attributes import Words
from tests.oracles import refused


def a_time(rng):
    zone = datetime.timezone(datetime.timedelta(minutes=rng.randrange(-1439, 1440)))
    time = datetime.datetime(1, 1, 3) + datetime.timedelta(seconds=rng.uniform(0, 3.15e11))
    return time.replace(tzinfo=rng.choice([zone, datetime.UTC]))


MAKERS = {
    "words": lambda rng: "".join(rng.choices("ab\0é😀", k=rng.randrange(7))),
    "close integers": lambda rng: rng.randrange(-900, 900),
    "far integers": lambda rng: rng.randrange(-(2**63), 2**63),
    "floats": lambda rng: rng.choice([0.0, -0.0, np.inf, rng.random(), rng.random() * 1e30]),
    "large numbers": lambda rng: rng.choice([0.5, 2**60 + rng.randrange(5000)]),
    "times": lambda rng: a_time(rng).isoformat(),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_a_long_list_keeps_the_items_that_a_set_would(kind):
    rng = random.Random(kind)
    values = [None if rng.random() < 0.1 else MAKERS[kind](rng) for _ in range(3000)]
    trie = Trie.from_sequences([[n] for n in range(len(values))], attributes={"v": values})
    wanted = rng.sample([v for v in values if v is not None], 300)
    wanted += [MAKERS[kind](rng) for _ in range(700)]
    for asked in wanted, [None, *wanted], wanted[:9]:
        for operator in "$in", "$nin":
            kept, known = trie.filter(where={"v": {operator: asked}}), set(asked)
            expected = [n for n, v in enumerate(values) if (v in known) == (operator == "$in")]
            assert [n for n, _ in kept.items()] == expected


def test_each_value_of_a_long_list_is_checked():
    trie = Trie.from_sequences([[1]], attributes={"kind": ["a"], "size": [1]})
    with refused("kind holds strings, not 5", TypeError):
        trie.filter(where={"kind": {"$in": ["a"] * 50 + [5]}})
    with refused("size holds numbers, not 'a'", TypeError):
        trie.filter(where={"size": {"$in": ["a"] * 50}})
    assert len(trie.filter(where={"kind": {"$in": {"a", "\ud800"}}})) == 1


def instants(texts):
    return Words.of([text.encode() for text in texts]).instants.tolist()


def test_times_are_read_as_python_reads_them():
    rng, texts = (
        random.Random(0),
        ["2000-02-29", "2020-01-01T00:00+09", "2020-01-01 00:00-01:02:03"],
    )
    for _ in range(3000):
        precision = rng.choice(["minutes", "seconds", "milliseconds", "microseconds"])
        text = a_time(rng).isoformat(rng.choice("T "), precision)
        zones = text[-6:], text[-6:].replace(":", ""), "Z", ""
        texts.append(text[:10] if rng.random() < 0.1 else text[:-6] + rng.choice(zones))
    texts += [f"{year}-{month:02}-{day}" for year in (1900, 2023, 2024) for month in range(14)
              for day in (28, 29, 30, 31, 32)]  # fmt: skip
    for text, found in zip(texts, instants(texts), strict=True):
        try:
            time = datetime.datetime.fromisoformat(text)
        except ValueError:
            assert np.isnan(found), text
        else:
            whole = time.replace(microsecond=0, tzinfo=time.tzinfo or datetime.UTC)
            assert found == complex(whole.timestamp(), time.microsecond / 1e6), text


def test_other_spellings_of_a_time_and_what_is_none():
    same = ["1970-01-01t00:01:00,25z", "1970-01-01 01:01:00.250000000000000000 +0100"]
    assert instants(same) == [60 + 0.25j] * 2
    ends = ["Z", " ", "T", "T10", "T24:00", "T10:60", "T10:00:00.", "T10:00+", "T10:00+24", "T1:00"]
    texts = ["", "2020", "0000-01-01", "2020-1-1", *(f"2020-01-01{end}" for end in ends)]
    assert np.isnan(instants(texts)).all()
