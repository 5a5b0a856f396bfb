"""Small changes to 10 million items, from the merge until they are served, and heavy filters."""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import Table, Target, duration, show
from benchmarks.workloads import semantic_ids
from gen_plugins import Trie

ITEMS, CHANGES, SELLERS = 10_000_000, 1000, 200_000
# The peak that `getrusage` gives would include this process's, which a child inherits.
COMMAND = """
import atexit, re
from gen_plugins.entrypoints.cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
main()
"""
LOAD_AND_SAVE = "import sys, gen_plugins; gen_plugins.Trie.load(sys.argv[1]).save(sys.argv[1])"


def seller(number):
    return f"seller-{number:07}"


def write_catalogs(folder):
    """One file whose ids are its row numbers, and one that stores them, as it has lost an item."""
    from gen_plugins.rows.attributes import Attribute, Words, as_attributes
    from gen_plugins.rows.sequences import as_sequences
    from gen_plugins.trie.trie import assemble

    rng = np.random.default_rng(0)
    columns = as_attributes({"stock": rng.random(ITEMS) < 0.8, "price": rng.random(ITEMS)}, ITEMS)
    words = Words.of([seller(2 * n).encode() for n in range(SELLERS)])
    columns["seller"] = Attribute("string", rng.integers(0, SELLERS, ITEMS, np.int32), words=words)
    trie = assemble(as_sequences(semantic_ids(ITEMS)), None, None, columns)
    trie.save(folder / "rows.trie")
    trie.filter(exclude=[0]).save(folder / "ids.trie")


def changes(replaced):
    """The ids, tokens and attributes of the new items. The first `replaced` have old ids."""
    ids = [*range(7, 7 + 9973 * replaced, 9973), *range(ITEMS, ITEMS + CHANGES - replaced)]
    columns = {"stock": [True] * CHANGES, "price": [0.5] * CHANGES}
    columns["seller"] = [seller(397 * n) for n in range(CHANGES)]  # Half are new.
    return ids, semantic_ids(CHANGES, seed=1), columns


def long_list():
    """100,000 strings, half of which some item has."""
    return {"seller": {"$in": [seller(n) for n in range(100_000)]}}


def run_python(code, *arguments):
    """The CPU time of a new process, and what it prints."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.check_output([sys.executable, "-c", code, *map(str, arguments)])
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2]), output


def one_update(source, served, arguments):
    """The CPU time of a load and save, and the command's CPU time, peak and time until live."""
    from gen_plugins.vllm.catalogs.store import TrieStore

    shutil.copyfile(source, served)
    plain, _ = run_python(LOAD_AND_SAVE, served)
    store = TrieStore({"items": str(served)})
    store.start(lambda _: None, 1.0)
    version, start = store.get("items").version, time.perf_counter()
    took, output = run_python(COMMAND, *arguments)
    while store.get("items").version == version:
        assert time.perf_counter() - start < 120, "the change never went live"
        time.sleep(0.02)
    return plain, took, 1024 * int(output.split()[-1]), time.perf_counter() - start


def commands(folder):
    for name, replaced in ("added.csv", 0), ("changed.csv", 500):
        ids, codes, columns = changes(replaced)
        rows = zip(ids, (" ".join(map(str, row)) for row in codes), *columns.values(), strict=True)
        lines = [("id", "code", *columns), *rows]
        (folder / name).write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    (folder / "gone.txt").write_text("\n".join(map(str, changes(CHANGES)[0])))
    served = folder / "served.trie"
    onto = "--onto", served, "--id-column", "id", "--column", "code"
    remove = "remove", served, folder / "gone.txt"
    cases = [
        ("`build --onto`, 1,000 new items", "rows", ("build", folder / "added.csv", *onto)),
        ("`build --onto`, half of them changed", "ids", ("build", folder / "changed.csv", *onto)),
        ("`remove`, 1,000 items", "ids", remove),
        ("`remove`, the first time, which makes the file store its ids", "rows", remove),
    ]
    table = Table(
        "From a command until the change is live",
        "10 million IDs with a boolean, a number, and a string that has 200,000 values. "
        "The best of 2 turns. The command and the plain load and save are each a "
        "new process, so their CPU times include Python's start. The last column is by the clock, "
        "from the command's start until a server's store, which looks at the file every second, "
        "has copied, checked and swapped it.",
        ["", "File", "CPU time", "Load and save", "Peak memory", "Until live"],
    )
    for name, source, arguments in cases:
        path = folder / f"{source}.trie"
        plain, took, peak, live = np.min([one_update(path, served, arguments) for _ in range(2)], 0)
        before, size = path.stat().st_size, served.stat().st_size
        sizes = f"{before / 1e6:.0f} to {size / 1e6:.0f} MB"
        cells = sizes, duration(took), duration(plain), f"{peak / 1e6:,.0f} MB", duration(live)
        table.rows.append([name, *cells])
        table.targets += [
            Target(f"{name}, against loading and saving", took / plain, 4, True),
            Target(f"{name}, memory against the file written", peak / size, 2.5, True),
        ]
    return table


def longest_hold(function):
    """The CPU time of a function, and the most of it that passed with no turn for another thread.

    Both threads share one core, so that the figure leaves out the time that other programs take.
    """
    cores, ticks = os.sched_getaffinity(0), [time.process_time()]
    os.sched_setaffinity(0, {min(cores)})
    (worker := threading.Thread(target=function)).start()
    while worker.is_alive():
        ticks.append(time.process_time())
        time.sleep(0.001)
    ticks.append(time.process_time())
    os.sched_setaffinity(0, cores)
    return ticks[-1] - ticks[0], np.diff(ticks).max()


def filters(folder):
    trie, prices = Trie.load(folder / "ids.trie"), np.random.default_rng(0).random(2 * ITEMS)
    wheres = {
        "Keeps 40%, so the nodes are marked": {"stock": True, "price": {"$lt": 0.5}},
        "Keeps 3%, so a small trie is built": {"price": {"$lt": 0.03}},
        "`$in` of 100,000 strings": long_list(),
        "`$in` of 100,000 numbers": {"price": {"$in": prices[-100_000:].tolist()}},
    }
    table = Table(
        "A new filter beside other threads",
        "The same catalog. A second thread asks for the GIL every millisecond. CPU time, one run.",
        ["`where`", "Time", "The other thread's longest wait"],
    )
    for name, where in wheres.items():
        took, held = longest_hold(lambda where=where: trie.filter(where=where).max_length)
        table.rows.append([name, duration(took), duration(held)])
        table.targets.append(Target(f"{name}: longest wait", 1e3 * held, 100, True, " ms"))
    return table


def run():
    with tempfile.TemporaryDirectory() as name:
        write_catalogs(folder := Path(name))
        yield commands(folder)
        yield filters(folder)


if __name__ == "__main__":
    show(run())
