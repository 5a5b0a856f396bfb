"""Damages a trie file and mends its checksum, so that the structure checks are what is tried."""

import json
import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from fuzz.filters import COLUMNS
from gen_plugins import GenPluginsError, Trie
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.query import Query
from gen_plugins.beam.search import BeamSearch
from gen_plugins.trie.bonuses import Booster
from gen_plugins.trie.fit import check_model
from gen_plugins.trie.trie import contents_of

EDGES = [-(2**31), -1, 0, 1, 2, 7, 255, 65_535, 2**31 - 1]
ODD_JSON = [None, -1, 2**70, 1.5, "", "I64", "U8", "text", "int64", "rows", [], [0], [8, 0], {}]
ID_KINDS = [None, lambda n: n * 7 - 20, lambda n: f"sku{n % 9}", lambda n: n if n % 2 else str(n)]


def fuzz_one(rng: random.Random, folder: Path) -> None:
    rows = [rng.choices(range(5), k=rng.randint(1, 4)) for _ in range(rng.randint(1, 30))]
    name = rng.choice(ID_KINDS)
    ids = name and [name(n) for n in range(len(rows))]
    own = [len(str(each)) + ord(str(each)[-1]) for each in ids or range(len(rows))]
    columns = {key: [values[n % len(values)] for n in own] for key, values in COLUMNS.items()}
    attributes = dict(rng.sample(list(columns.items()), rng.choice([0, 1, 6])))
    Trie.from_sequences(rows, item_ids=ids, attributes=attributes).save(
        path := folder / "fuzzed.trie"
    )
    path.write_bytes(mutated(rng, path.read_bytes()))
    with suppress(GenPluginsError):
        use(rng, Trie.load(path, mmap=rng.random() < 0.3), rows, ids or range(len(rows)), folder)


def mutated(rng: random.Random, whole: bytes) -> bytes:
    length = int.from_bytes(whole[:8], "little")
    header, data = json.loads(whole[8 : 8 + length]), bytearray(whole[8 + length :])
    metadata = header.pop("__metadata__") | {"checksum": "0" * 32}
    for _ in range(rng.randint(1, 3)):
        entry = rng.choice(list(header.values()))
        low, high = entry["data_offsets"]
        values = np.frombuffer(data, f"i{int(entry['dtype'][1:]) // 8}", entry["shape"][0], low)
        if not len(values):
            continue
        at, other = rng.randrange(len(values)), rng.randrange(len(values))
        new = rng.choice([rng.choice(EDGES), int(values[at]) + rng.choice([-1, 1]), values[other]])
        values[at] = np.int64(new if abs(int(new)) < 2**63 else 0).astype(values.dtype)
        if rng.random() < 0.03:
            data[low:high] = rng.randbytes(high - low)
    if rng.random() < 0.2:
        first, second = rng.sample(list(header), 2)
        if rng.random() < 0.3:
            header[first], header[second] = header[second], header[first]
        else:
            part = rng.choice([metadata, header[first]])
            part[rng.choice(list(part))] = rng.choice(ODD_JSON)
    text = json.dumps({"__metadata__": metadata, **header}).encode()
    blank = len(text).to_bytes(8, "little") + text + data
    return blank.replace(b"0" * 32, xxhash.xxh3_128_hexdigest(blank).encode(), 1)


def use(rng: random.Random, whole: Trie, rows: list, ids: list, folder: Path) -> None:
    """A file that loads may hold other items, but must be consistent and safe to use."""
    some = rng.sample(ids, rng.randint(0, len(ids) - 1))
    for name, values in COLUMNS.items():
        value = "b" if name == "l" else values[0]
        with suppress(GenPluginsError):
            narrowed = whole.filter(where={name: {rng.choice(["$ne", "$eq"]): value}})
            list(narrowed.merge(whole.filter(include=some)).items())
        with suppress(GenPluginsError):
            Booster(name).on(whole, 3)
    for make in (
        lambda: whole,
        lambda: whole.filter(exclude=some),
        lambda: whole.filter(include=some),
    ):
        trie = make()
        for row in rows:
            following = trie.next_tokens(row[:-1])
            assert following == sorted(set(following))
            assert row not in trie or row[-1] in following
            trie.lookup(row)
        nodes, bitmask = contents_of(trie).nodes, np.zeros((1, 1), np.int32)
        for node in range(len(nodes.tokens)):
            nodes.walker.fill_bitmask(bitmask, 0, node, (9,))
        search = BeamSearch([Query(trie, SearchOptions(num_beams=99))], (9,))
        while not search.done:
            search.advance_by(-1.0 * (search.moves(search.live).tokens % 3))
        hits = search.found(0).hits(trie)
        assert all(hit.token_ids in trie for hit in hits)
        has_aliases = search.queries[0].most_sequences > 1  # An id is listed once.
        assert len(hits) <= len(trie) if has_aliases else len(hits) == len(trie)
        trie.save(folder / "again.trie")
        with suppress(GenPluginsError):
            check_model(trie, (3,), 4)
