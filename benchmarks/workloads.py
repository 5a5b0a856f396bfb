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


def _words():
    vocabulary = tokenizer().convert_ids_to_tokens(list(range(1000, 6000)))
    return [w[1:] for w in vocabulary if w[0] == "Ġ" and w[1:].isascii() and w[1:].isalpha()]


def product_titles(count, seed=0):
    """Made-up titles of 20 to 40 tokens. As in a shop, they share brands, lines and variants."""
    rng, words, found = random.Random(seed), _words(), {}
    brands = [rng.choices(words, k=rng.randint(1, 2)) for _ in range(count // 8)]
    weights = [1 / rank for rank in range(1, len(brands) + 1)]
    while len(found) < count:
        (brand,) = rng.choices(brands, weights)
        line = random.Random(f"{brand}{rng.randrange(6)}").choices(words, k=rng.randint(0, 3))
        title = [*brand, *line, *rng.choices(words, k=40)][: rng.randint(20, 40)]
        for _ in range(rng.choice([1, 1, 1, 2, 3])):  # Sizes or colours.
            found[" " + " ".join(title[:-2] + rng.choices(words, k=2))] = None
    return list(found)[:count]


def titles(count, seed=0):
    """Distinct made-up names of three words, drawn from a few thousand of the tokenizer's own."""
    rng, words = random.Random(seed), _words()
    return list(dict.fromkeys(" ".join(rng.choices(words, k=3)) for _ in range(2 * count)))[:count]


def prompt(length, seed=0):
    """Random token ids, which cost a model what any others do."""
    return np.random.default_rng(seed).integers(3000, 30_000, length).tolist()
