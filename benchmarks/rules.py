"""Filters by attribute, boosts, caps and merges, on 10 million items."""

from itertools import count

import numpy as np

from benchmarks.timing import Table, Target, duration, race, show
from benchmarks.workloads import EOS, semantic_ids
from gen_plugins import Trie
from gen_plugins.beam.request import Request
from gen_plugins.beam.search import BeamSearch
from gen_plugins.trie.filters import masked
from gen_plugins.trie.trie import contents_of

ITEMS = 10_000_000
RNG = np.random.default_rng(0)


def some(size):
    return RNG.integers(0, ITEMS, size)


def half(turn=0):
    """Each turn makes a filter that no cache holds."""
    return {"stock": True, "price": {"$lt": 62.5 + turn * 1e-6}}


def row(table, name, ours, rival_name, rival, limit=None):
    table.rows.append([name, duration(ours), rival_name, duration(rival), f"{ours / rival:.2f}×"])
    if limit:
        table.targets.append(Target(f"{name}, against {rival_name}", ours / rival, limit, True))


def filters(table, trie, columns):
    turns, (nodes, items) = count(1), contents_of(trie)[:2]

    def by_numpy():
        return columns["stock"] & (columns["price"] < 62.5)

    kept = by_numpy()
    assert len(trie.filter(where=half())) == len(trie.filter(include=np.flatnonzero(kept)))
    took = race(
        {
            "ours": lambda: trie.filter(where=half(next(turns))).max_length,
            "numpy": by_numpy,
            "nodes": lambda: masked(nodes, items, kept),
        }
    )
    row(table, "A `where` that keeps half, first use", took["ours"], "NumPy", took["numpy"], 10)
    row(table, "Of that, marking the nodes", took["nodes"], "NumPy", took["numpy"])
    narrowed = trie.filter(exclude=some(900_000))
    took = race(
        {
            "alone": lambda: trie.filter(exclude=some(200)).max_length,
            "where": lambda: trie.filter(where=half(), exclude=some(200)).max_length,
            "large": lambda: narrowed.filter(exclude=some(200)).max_length,
        },
        calls=50,
        warm=True,
    )
    row(
        table,
        "That `where` again, with 200 exclusions",
        took["where"],
        "those alone",
        took["alone"],
        2,
    )
    row(table, "200 exclusions on top of 900,000", took["large"], "those alone", took["alone"], 2)


def searches(table, trie, width):
    logits = -np.random.default_rng(1).exponential(4, (width, 2048)).astype(np.float32)

    def search(where=None, boost=None, cap=None):
        request = Request.of({"num_beams": width, "max_per_prefix": cap, "boost": boost})
        found = BeamSearch(request.queries([trie.filter(where=where)]), (EOS,))
        while not found.done:
            ranker, rows = found.ranker(step := found.step()), found.live.size
            ranker.add_logits(logits[:rows], np.zeros(rows, np.float32), None)
            found.advance(step, *ranker.finish())
        assert len(found.found(0).hits(found.queries[0].trie)) == width

    took = race(
        {
            "plain": search,
            "rules": lambda: search(half(), dict.fromkeys(some(100).tolist(), 2.0), (1, 8)),
        },
        calls=10,
        warm=True,
    )
    name = f"A search's own work with a filter, 100 boosts and a cap, {width:,} beams"
    row(table, name, took["rules"], "none", took["plain"], 2)


def merging(table, trie, codes, columns):
    ids = np.concatenate([np.arange(5000) * 1000, ITEMS + np.arange(5000)])
    news = semantic_ids(len(ids), seed=1)
    own = {name: column[: len(ids)] for name, column in columns.items()}
    kept = np.delete(np.arange(ITEMS), ids[:5000])
    all_codes, all_ids = np.concatenate([codes[kept], news]), np.concatenate([kept, ids])
    joined = {name: np.concatenate([columns[name][kept], own[name]]) for name in columns}

    def merge():
        return trie.merge(Trie.from_sequences(news, item_ids=ids, attributes=own))

    def build():
        return Trie.from_sequences(all_codes, item_ids=all_ids, attributes=joined)

    assert np.array_equal(contents_of(merge()).items.nodes, contents_of(build()).items.nodes)
    took = race({"merge": merge, "build": build}, rounds=3)
    row(table, "Merging 10,000 items in", took["merge"], "building from arrays", took["build"], 1)


def run():
    codes = semantic_ids(ITEMS)
    columns = {"stock": RNG.random(ITEMS) < 0.8, "price": 100 * RNG.random(ITEMS)}
    trie = Trie.from_sequences(codes, attributes=columns)
    table = Table(
        "Business rules",
        "10 million IDs. The filter tests a boolean and a number. Ids differ in every call. The "
        "searches take ready scores and run no model, and their time includes making the boosts. "
        "Half of the merged items replace old ones.",
        ["", "Time", "Against", "Its time", "Ratio"],
    )
    filters(table, trie, columns)
    for width in (128, 1024):
        searches(table, trie, width)
    merging(table, trie, codes, columns)
    yield table


if __name__ == "__main__":
    show(run())
