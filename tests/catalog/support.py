"""A tiny tokenizer, a tiny catalog, and the comparison with a trie made directly."""

import csv
import io

from tokenizers import Tokenizer

from fuzz.catalog_files import tokenizer_json
from gen_plugins.rows.encoder import Encoder

ENCODER = Encoder(Tokenizer.from_str(tokenizer_json()))
TITLES = ["Café crème", "007", "NA", '9" nail, steel', "a;b", "null", "日本 [bold]", "007"]
CODES = [[3, 9, 1], [3, 9, 2], [0, 0, 0], [7, 1, 4], [3, 9, 1], [1, 1, 1], [2, 5, 8], [9, 9, 9]]
TOKENS = [[f"<s_{level}_{code}>" for level, code in enumerate(row)] for row in CODES]
SEQUENCES = [[ENCODER.token_id(token) for token in row] for row in TOKENS]
IDS = [17, 5, 2**63 + 1, 0, 18, 99, 100, 3]
TEMPLATE = "<s_{level}_{code}>"


def items_of(trie, prefix=()):
    """`{tokens: ids}` for the whole trie."""
    found = {prefix: trie.lookup(prefix)} if prefix in trie else {}
    for token in trie.next_tokens(prefix):
        found |= items_of(trie, (*prefix, token))
    return found


def table(rows, delimiter=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()
