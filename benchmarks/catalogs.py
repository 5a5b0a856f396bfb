"""Reading catalogs: the cost over the encoder's own, and 73M rows.

Each build runs in a process of its own, on one thread, so that its peak memory is its own.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.timing import Table, Target, duration, resident, show
from gen_plugins import Trie
from gen_plugins.catalog.collect import read_catalog
from gen_plugins.catalog.options import Options
from gen_plugins.rows.encoder import BATCH_ITEMS
from gen_plugins.trie.trie import build_trie

ROOT = Path(__file__).parents[1]
TOKENIZER = "openai-community/gpt2"
TITLES, HUGE = 1_000_000, 73_000_000
OFFSETS = [0, 256, 512, 768]
CODES = {"column": "codes", "id_column": "id", "offsets": OFFSETS}


def run():
    with tempfile.TemporaryDirectory() as folder:
        yield titles(Path(folder))
        yield huge(Path(folder))


def titles(folder):
    table = Table(
        "A million titles",
        "Random titles of 3 to 9 words and a part number, one a line, with GPT-2's tokenizer. "
        "The encoder's time is that of its batch call alone, on strings already in memory. The "
        "build reads the file, encodes, checks, and builds the trie and its index of ids. "
        "Both are CPU time.",
        ["tokenizers", "Encoder alone", "Whole build", "Added"],
    )
    write_titles(folder / "titles.txt", TITLES)
    for python in (sys.executable, ROOT / ".venv-tokenizers1/bin/python"):
        version, encoder, build = in_process(python, time_titles, folder / "titles.txt")
        added = 100 * (build / encoder - 1)
        table.rows.append([version, duration(encoder), duration(build), f"{added:.0f}%"])
        if version.startswith("0."):
            name = f"A text build, over the encoder's time on tokenizers {version}"
            table.targets.append(Target(name, added, 20, at_most=True, unit="%"))
    return table


def huge(folder):
    write_parquet(path := folder / "huge.parquet", HUGE)
    result = in_process(sys.executable, time_codes, path)
    peak = result["peak"] / 1e9
    return Table(
        "73 million rows of Parquet",
        "A list of four codes and a random 64-bit id in each row.",
        ["Distinct sequences", "Build", "Peak memory"],
        [[f"{result['sequences']:,}", duration(result["seconds"]), f"{peak:.1f} GB"]],
        [Target("Peak memory for 73M rows of Parquet", peak, 12, at_most=True, unit="GB")],
    )


def write_titles(path, count):
    from tokenizers import Tokenizer

    vocabulary = json.loads(Tokenizer.from_pretrained(TOKENIZER).to_str())["model"]["vocab"]
    by_frequency = sorted(vocabulary, key=vocabulary.get)
    words = [word[1:].title() for word in by_frequency if re.fullmatch("Ġ[a-z]{3,}", word)]
    rng = np.random.default_rng(0)
    lengths = rng.integers(3, 10, count)
    drawn = (words[at] for at in (len(words) * rng.random(lengths.sum()) ** 3).astype(int).tolist())
    with open(path, "w") as file:
        for length, part in zip(lengths, rng.integers(0, 10_000, count), strict=True):
            file.write(f"{' '.join(islice(drawn, length))} {part}\n")


def random_rows(count):
    rng = np.random.default_rng(0)
    for first in range(0, count, 1_000_000):
        rows = min(count - first, 1_000_000)
        yield rng.integers(0, 2**63, rows), rng.integers(0, 256, (rows, 4), np.int32)


def write_parquet(path, count):
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema({"id": pa.int64(), "codes": pa.list_(pa.int32())})
    with pq.ParquetWriter(path, schema) as writer:
        for ids, codes in random_rows(count):
            lists = pa.ListArray.from_arrays(np.arange(len(ids) + 1) * 4, codes.ravel())
            writer.write_table(pa.table([ids, lists], schema=schema))


def in_process(python, function, *arguments):
    call = f"{function.__name__}(*{[a if isinstance(a, int) else str(a) for a in arguments]})"
    code = f"from benchmarks.catalogs import *; print(json.dumps({call}))"
    environment = os.environ | {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    output = subprocess.check_output([python, "-c", code], cwd=ROOT, env=environment)
    return json.loads(output)


def cpu_time(function):
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


def time_titles(path):
    import tokenizers

    lines = Path(path).read_text().splitlines()
    ours, theirs = (tokenizers.Tokenizer.from_pretrained(TOKENIZER) for _ in range(2))
    if hasattr(theirs, "compile"):
        tokenizers.set_max_threads(1)
        encode = theirs.compile().encode_batch
    else:
        encode = theirs.encode_batch_fast

    times = []

    def keep_pace(_, done):
        """The encoder runs between the build's batches, so a slow spell hits them both."""
        while (at := len(times) * BATCH_ITEMS) < (done or 1) * len(lines):
            start = time.process_time()
            encode(lines[at : at + BATCH_ITEMS], add_special_tokens=False)
            times.append(time.process_time() - start)

    both, _ = cpu_time(
        lambda: build_trie(read_catalog(Path(path), ours, Options(), keep_pace), keep_pace)
    )
    return tokenizers.__version__, sum(times), both - sum(times)


def time_codes(path):
    seconds, sequences = cpu_time(lambda: len(Trie.from_catalog(path, **CODES)))
    return {"seconds": seconds, "sequences": sequences, "peak": resident("VmHWM")}


if __name__ == "__main__":
    show(run())
