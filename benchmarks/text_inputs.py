"""The tokenizers and token sequences that the text benchmarks share."""

import random
from functools import cache
from pydoc_data.topics import topics

from tests.text import families
from tests.text.scenarios import TEXTS

TOKENS = 20_000
USUAL = "byte-level BPE"

# A tokenizer.json for each family, which is what the rivals from Hugging Face read.
JSON_FAMILIES = {
    "byte-level BPE": ("gpt2", lambda: families.hub_file(families.GPT2)),
    "byte-fallback BPE": ("byte-fallback", families.byte_fallback_file),
    "Unigram": ("unigram", lambda: families.hub_file(families.T5)),
    "WordPiece": ("wordpiece", lambda: families.hub_file(families.BERT)),
}


def english():
    """Python's own reference manual, which comes with the interpreter."""
    return " ".join(" ".join(topics[name] for name in sorted(topics)).split()[:TOKENS])


def mixed_scripts():
    words = " ".join([TEXTS[0], *TEXTS[2:6], "東京は日本の首都です Москва столица"]).split()
    return " ".join(random.Random(0).choices(words, k=TOKENS // 2))


@cache
def workloads(name):
    """`TOKENS` ids of each kind."""
    family = families.load(name)
    texts = {"English": english(), "mixed scripts": mixed_scripts()}
    ids = {kind: (family.encode(text) * 2)[:TOKENS] for kind, text in texts.items()}
    for sequence in ids.values():
        while family.detok.decode(sequence[-8:]).endswith("\ufffd"):
            sequence.pop()
    known = [token_id for token_id in range(family.size) if family.detok.token_bytes(token_id)]
    # Ints that are made in order lie in order in memory, as an engine's do.
    ids["random ids"] = [int(str(i)) for i in random.Random(0).choices(known, k=TOKENS)]
    return ids


def trim(table, ratios):
    """Keep the rows of the usual family, and of the worst other one by `{row's case: ratio}`."""
    others = {case: ratio for case, ratio in ratios.items() if not case.startswith(USUAL)}
    worst = min(others, key=others.get).partition(",")[0]
    table.rows = [row for row in table.rows if row[0].startswith((USUAL, worst))]
    return table


def check_same(rival, workload, theirs, ours):
    """Rivals differ among themselves on invalid bytes, so random ids are not compared."""
    if workload != "random ids" and theirs != ours:
        raise AssertionError(f"{rival} gives another text on {workload}")
