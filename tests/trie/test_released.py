"""Files that a release has written. Every later release must open them, whole."""

from pathlib import Path

import pytest

from gen_plugins import Trie
from gen_plugins.trie.fit import check_tokenizer
from tests.oracles import refused

GPT2 = "openai-community/gpt2"
FOLDER = Path(__file__).with_name("released")
SEQUENCES = [[6342], [968, 1971], [968], [968, 1971], [10598, 0, 50255]]
IDS = {
    "rows": [0, 1, 2, 3, 4],
    "int64": [-5, 17, 2**63 - 1, 3, 17],
    "uint64": [2**64 - 1, 17, 0, 3, 17],
    "text": ["Paris", 17, "007", "né😀", 17],
}


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("kind", IDS)
def test_format_version_1_opens_whole(kind, mmap):
    trie, ids = Trie.load(FOLDER / f"v1-{kind}.trie", mmap=mmap), IDS[kind]
    assert (len(trie), trie.max_length, trie.next_tokens([])) == (4, 3, [968, 6342, 10598])
    assert [trie.lookup(tokens) for tokens in SEQUENCES] == [
        [ids[row] for row in rows] for rows in ([0], [1, 3], [2], [1, 3], [4])
    ]
    for item, tokens in zip(ids, SEQUENCES, strict=True):
        assert trie.filter(include=[item]).lookup(tokens) == [item]


def test_format_version_1_still_knows_its_tokenizer():
    trie = Trie.load(FOLDER / "v1-text.trie")
    check_tokenizer(trie, GPT2)
    with refused("another tokenizer"):
        check_tokenizer(trie, "google-t5/t5-small")


@pytest.mark.parametrize("mmap", [False, True])
def test_attributes_of_format_version_1_open_whole(mmap):
    trie = Trie.load(FOLDER / "v1-attributes.trie", mmap=mmap)
    assert list(trie.items()) == list(zip("abcde", SEQUENCES, strict=True))

    def having(**where):
        return "".join(name for name, _ in trie.filter(where=where).items())

    assert [having(brand=value) for value in ("Acme", "né😀", "", None)] == ["ae", "b", "c", "d"]
    assert [having(price=value) for value in (19.99, -0.5, 1e300, None)] == ["ab", "c", "d", "e"]
    assert [having(stock=value) for value in (0, -(2**62), 7, None)] == ["a", "b", "cd", "e"]
    assert [having(new=value) for value in (True, False, None)] == ["ac", "bd", "e"]
    assert [having(tags=value) for value in ("red", "big", None)] == ["ab", "be", "d"]
    assert having(note=None) == "abcde"
    check_tokenizer(trie.merge(Trie.from_strings(["Oslo"], GPT2)), GPT2)
