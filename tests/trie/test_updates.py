"""A merge or a removal gives the very file that a build of the same items gives."""

import doctest
import random

import numpy as np
import pytest

from gen_plugins import Trie
from gen_plugins.trie import container, splice
from gen_plugins.trie.trie import contents_of
from tests.oracles import filter_form

IDS = {
    "rows": lambda n: n,
    "signed": lambda n: n * 7919 % 10_007 - 5000,
    "unsigned": lambda n: n + 2**63 * (n % 5 == 0),
    "text": lambda n: f"sku{n}" * (1 + n % 3),
    "both": lambda n: n if n % 2 else f"é{n}",
}
VALUES = {
    "stock": lambda rng: rng.random() < 0.5,
    "size": lambda rng: rng.randrange(-2, 3),
    "price": lambda rng: rng.choice([0.5, -1e300, 3, 2**53 + 1]),
    "kind": lambda rng: "".join(rng.choices("abé", k=rng.randrange(4))),
    "tags": lambda rng: [str(rng.randrange(40)) for _ in range(rng.randrange(3))],
}


def random_rows(rng, ids, *, distinct):
    """Rows of an id, its tokens and its attributes. Items are often prefixes of one another."""
    lengths, tokens = sorted(rng.choices(range(1, 7), k=2)), range(rng.choice([2, 3, 30]))
    null_share, rows = rng.choice([0, 0.3]), {}
    for name in ids:
        record = {k: None if rng.random() < null_share else new(rng) for k, new in VALUES.items()}
        for _ in range(1 if distinct else rng.randint(1, 2)):
            rows[name, tuple(rng.choices(tokens, k=rng.randint(*lengths)))] = record
    return [(*key, record) for key, record in rows.items()]


def build(rows):
    ids, sequences, records = zip(*rows, strict=True)
    columns = {name: [record[name] for record in records] for name in VALUES}
    return Trie.from_sequences(sequences, item_ids=ids, attributes=columns)


def assert_is_the_build(trie, rows, path):
    """Types are all that an update may keep and a build not have: they never narrow."""
    trie.save(path)
    items, fresh = contents_of(saved := Trie.load(path)).items, build(rows)
    assert list(saved.items()) == [(name, list(tokens)) for name, tokens, _ in rows]
    found, own = container.read(path, mapped=False)[0], contents_of(fresh).items
    for name, column in items.attributes.items():
        own.attributes[name] = own.attributes[name].widened(column.kind)
    fresh.save(path)
    expected = container.read(path, mapped=False)[0]
    if items.id_type == "int and text" and own.id_type == "int":
        found, expected = (
            {name: each[name] for name in each if "id" not in name.split("_")}
            for each in (found, expected)
        )
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert found[name].dtype == array.dtype and np.array_equal(found[name], array), name


@pytest.mark.parametrize("kind", IDS)
def test_any_chain_of_updates_gives_the_file_of_a_fresh_build(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(container.os, "fsync", lambda _: None)
    for seed in range(60):
        rng = random.Random(f"{kind}{seed}")
        count = rng.choice([1, 3, 10, 30, 30, 1500 if seed < 12 else 5])
        rows = random_rows(rng, map(IDS[kind], range(count)), distinct=kind == "rows")
        trie = build(rows)
        for _ in range(3):
            known = list(dict.fromkeys(name for name, _, _ in rows))
            size = min(rng.choice([0, 1, 3, len(known) // 3]), len(known) - 1)
            gone = known[len(known) - size :] if rng.random() < 0.3 else rng.sample(known, size)
            name = IDS[kind if rng.random() < 0.85 else rng.choice(list(IDS))]
            ids = [*map(name, range(count, count := count + rng.choice([0, 1, 5])))]
            ids += rng.sample(known, min(rng.choice([0, 0, 2]), len(known)))
            new = random_rows(rng, dict.fromkeys(ids), distinct=kind == "rows")
            kept = [row for row in rows if row[0] not in gone]
            with filter_form(rng.choice([0, 0.3, 1])):
                trie = trie.filter(exclude=gone[:1]).filter(exclude=gone[1:])
                trie = trie.merge(build(new)) if new else trie
            was, rows = rows, [row for row in kept if row[0] not in ids] + new
            if not new and 2 * len(rows) < len(contents_of(trie).items):
                rows, trie = was, build(was)  # Saving so few builds them anew, with all the words.
            assert_is_the_build(trie, rows, tmp_path / "a.trie")


def test_ids_that_go_on_counting_rows_are_not_stored(tmp_path):
    codes = np.random.default_rng(0).integers(0, 9, (1000, 3))
    Trie.from_sequences(codes).save(tmp_path / "whole.trie")
    start, rest = Trie.from_sequences(codes[:900]), range(900, 1000)
    with_gap = start.merge(Trie.from_sequences([[1]], item_ids=[5000]))
    for old in start, with_gap.filter(exclude=[5000]):
        old.merge(Trie.from_sequences(codes[900:], item_ids=rest)).save(tmp_path / "merged.trie")
        assert (tmp_path / "merged.trie").read_bytes() == (tmp_path / "whole.trie").read_bytes()


def test_the_example_of_a_splice():
    assert doctest.testmod(splice) == (0, 2)
