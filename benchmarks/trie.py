"""Building, storing and loading a trie."""

import mmap
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.timing import Table, Target, duration, race, show
from benchmarks.workloads import dict_trie, product_titles, semantic_ids, titles, tokenizer
from gen_plugins import Trie
from gen_plugins.trie.facts import describe

LARGE = 73_000_000


def build():
    ids = semantic_ids(1_000_000)
    lists = ids.tolist()
    root, trie = dict_trie(lists), Trie.from_sequences(ids)
    for a, b, c, _ in lists[:1000]:
        assert trie.next_tokens([a, b, c]) == sorted(root[a][b][c])
    del root
    kept = []  # So that freeing a dict trie is not counted as building it.
    times = race(
        {
            "dict trie, from lists": lambda: kept.append(dict_trie(lists)),
            "`Trie.from_sequences`, from an array": lambda: Trie.from_sequences(ids),
            "`Trie.from_sequences`, from lists": lambda: Trie.from_sequences(lists),
        },
        rounds=5,
    )
    rival, ours, _ = times.values()
    return Table(
        "Building a trie",
        "1 million unsorted IDs. The target gives us an array, and the dict the lists that it "
        "needs. The last row has the same input as the dict.",
        ["", "Time", "Against the dict"],
        [[name, duration(seconds), f"{rival / seconds:.1f}×"] for name, seconds in times.items()],
        [Target("Build from an array, against a dict trie from lists", rival / ours, 30)],
    )


def sizes():
    wide = np.random.default_rng(0).integers(0, 8192, (10_000_000, 3)) + 8192 * np.arange(3)
    catalogs = {
        "1 million IDs of 4 × 256 codes": lambda: Trie.from_sequences(semantic_ids(1_000_000)),
        "10 million IDs of 3 × 8,192 codes": lambda: Trie.from_sequences(wide),
        "1 million names of three words, each its own id": lambda: Trie.from_strings(
            titles(1_000_000), tokenizer(), prefix=" "
        ),
        "100,000 titles of 20 to 40 tokens": lambda: Trie.from_strings(
            product_titles(100_000), tokenizer(), item_ids=range(100_000)
        ),
    }
    table = Table(
        "Bytes an item",
        "A node takes 10 bytes, or 4 at the deepest level, so the size follows how much the items "
        "share. All catalogs are made up, with row numbers as ids unless it says otherwise. The "
        "densest is [73 million IDs](#73-million-ids).",
        ["Catalog", "Nodes an item", "Arrays that decoding walks", "Whole file"],
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, make in catalogs.items():
            make().save(path := Path(folder, "a.trie"))
            facts = describe(path)
            each = (facts[key] / facts["items"] for key in ("nodes", "walked_bytes", "file_bytes"))
            table.rows.append([name, *(f"{value:.1f}" for value in each)])
    return table


def build_large(path):
    """In a process of its own, so that its peak is its own."""
    ids = semantic_ids(LARGE)
    start = time.perf_counter()
    trie = Trie.from_sequences(ids)
    seconds = time.perf_counter() - start
    trie.save(path)
    assert all(row in trie.lookup(ids[row]) for row in range(0, LARGE, 100_003))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return seconds, describe(path)["walked_bytes"], peak


def read_aligned(path, size):
    """Some CPUs copy slowly to an address just past the start of a page, where malloc puts it."""
    array = np.empty(size + mmap.PAGESIZE, np.uint8)
    with open(path, "rb", buffering=0) as file:
        assert file.readinto(array[-array.ctypes.data % mmap.PAGESIZE :]) == size


def large():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "large.trie")
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
            seconds, walked, peak = process.submit(build_large, path).result()
        size = path.stat().st_size
        times = race(
            {
                "`Path.read_bytes`": path.read_bytes,
                "`readinto` a new, page-aligned array": lambda: read_aligned(path, size),
                "`Trie.load`, with every check": lambda: Trie.load(path),
                "`Trie.load(mmap=True)`, with every check": lambda: Trie.load(path, mmap=True),
            },
            rounds=5,
            warm=True,
        )
    *reads, load, _ = times.values()
    return Table(
        "73 million IDs",
        "Row numbers as ids. The peak includes the int32 input. The file is in the page cache, and "
        "the load is held against the faster of the two plain reads.",
        ["", "Measured"],
        [
            ["Build", f"{duration(seconds)}, peak {peak / 1e9:.1f} GB"],
            ["Arrays that decoding walks", f"{walked / LARGE:.2f} bytes an item"],
            ["Whole file", f"{size / LARGE:.2f} bytes an item"],
            *([name, duration(seconds)] for name, seconds in times.items()),
        ],
        [
            Target("73M IDs: walked bytes an item", walked / LARGE, 6.5, True, " B"),
            Target("73M IDs: file bytes an item", size / LARGE, 15, True, " B"),
            Target("73M IDs: peak memory of the build", peak / 1e9, 8, True, " GB"),
            Target("73M IDs: checked load, against a read", load / min(reads), 2, True),
        ],
    )


def run():
    yield from (benchmark() for benchmark in (build, sizes, large))


if __name__ == "__main__":
    show(run())
