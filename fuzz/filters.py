"""Gives `where` nested nonsense. It must be refused with our own error, or be obeyed."""

import random
from contextlib import suppress
from pathlib import Path
from typing import Any

from gen_plugins import GenPluginsError, Trie

COLUMNS = {
    "n": [1, -(2**63), None, 2**63 - 1],
    "x": [0.5, None, float("inf"), -1.0],
    "b": [True, False, None, True],
    "s": ["", "é", None, "a\0"],
    "l": [["a", "b"], [], None, ["b"]],
    "none": [None] * 4,
}
KEYS = [*COLUMNS, *"$and $or $eq $ne $in $nin $lt $lte $gt $gte $not $".split(), "", 3, None, ()]
ATOMS = [None, True, 0, 1, -1, 0.5, 2**63, -(2**70), 10**400, 1e308, "", "a", "\ud800", b"a", 1j]
ATOMS += [float("nan"), float("inf"), -float("inf")]
TRIE = Trie.from_sequences([[0], [1], [1, 2], [3]], attributes=COLUMNS)


def nonsense(rng: random.Random, depth: int) -> Any:
    if not depth or rng.random() < 0.3:
        return rng.choice(ATOMS)
    parts = [nonsense(rng, depth - 1) for _ in range(rng.choice([0, 1, 1, 1, 2, 9]))]
    return parts if rng.random() < 0.4 else {rng.choice(KEYS): part for part in parts}


def fuzz_one(rng: random.Random, _: Path) -> None:
    for _round in range(20):
        name, given = rng.choice(list(COLUMNS)), nonsense(rng, rng.choice([0, 1, 1, 3]))
        values = rng.choices(ATOMS[: rng.randint(1, len(ATOMS))], k=rng.choice([1, 12]))
        for where in given, {name: given}, {name: {rng.choice(KEYS[6:16]): given}}:
            with suppress(GenPluginsError):
                assert 1 <= len(TRIE.filter(where=where)) <= len(TRIE)
        with suppress(GenPluginsError):
            inside, outside = (TRIE.filter(where={name: {key: values}}) for key in ("$in", "$nin"))
            assert sorted([*inside.items(), *outside.items()]) == list(TRIE.items())
