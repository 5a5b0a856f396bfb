"""Runs one harness for a while: python -m fuzz.run HARNESS SECONDS [FIRST_SEED]"""

import importlib
import itertools
import random
import sys
import tempfile
import time
from pathlib import Path

HARNESSES = ("trie_files", "filters", "catalog_files", "tokenizer_files", "stream")


def run_case(harness, seed):
    fuzz_one = importlib.import_module(f"fuzz.{harness}").fuzz_one
    with tempfile.TemporaryDirectory() as folder:
        try:
            fuzz_one(random.Random(seed), Path(folder))
        except BaseException as error:
            error.add_note(f"To repeat it: python -m fuzz.run {harness} 0 {seed}")
            raise


def main(harness, seconds, first=None):
    first = random.getrandbits(40) if first is None else int(first)
    print(f"{harness}: from seed {first}", flush=True)  # A sanitizer's abort leaves no note.
    deadline = time.monotonic() + float(seconds)
    for seed in itertools.count(first):
        run_case(harness, seed)
        if time.monotonic() > deadline:
            break
    print(f"{harness}: {seed - first + 1:,} cases, no finding")


if __name__ == "__main__":
    main(*sys.argv[1:])
