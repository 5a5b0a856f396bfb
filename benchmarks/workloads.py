"""The catalogs that the trie's benchmarks share, and the rivals that constrain by them."""

import random
from functools import cache

import numpy as np

CODES, LEVELS, FIRST_TOKEN = 256, 4, 1000
WIDE_VOCABULARY = 151_936
EOS = 2
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def semantic_ids(count, seed=0):
    """Random 4-token IDs, unsorted, with 256 tokens of its own for each level."""
    codes = np.random.default_rng(seed).integers(0, CODES, (count, LEVELS), dtype=np.int32)
    codes += FIRST_TOKEN + CODES * np.arange(LEVELS, dtype=np.int32)
    return codes


def dict_trie(sequences):
    root = {}
    for sequence in sequences:
        node = root
        for token in sequence:
            node = node.setdefault(token, {})
    return root


def allowed_tokens_fn(root, prompt_length, eos):
    """The usual `prefix_allowed_tokens_fn` over a dict trie."""

    def allowed(_, row):
        node = root
        for token in row[prompt_length:].tolist():
            node = node.get(token, {})
        return list(node) or [eos]

    return allowed


@cache
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(TOKENIZER)


def titles(count, seed=0):
    """Distinct made-up names of three words, drawn from a few thousand of the tokenizer's own."""
    vocabulary = tokenizer().convert_ids_to_tokens(list(range(1000, 6000)))
    words = [w[1:] for w in vocabulary if w[0] == "Ġ" and w[1:].isascii() and w[1:].isalpha()]
    rng = random.Random(seed)
    return list(dict.fromkeys(" ".join(rng.choices(words, k=3)) for _ in range(2 * count)))[:count]
