"""Turns a `choice` list into a trie whose items decode to exactly those strings."""

import hashlib
import json
import threading
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from cachetools import LRUCache
from tokenizers import Tokenizer

from gen_plugins.errors import GenPluginsError, InputError, InputTypeError
from gen_plugins.rows.arrays import Ragged
from gen_plugins.rows.encoder import Encoder
from gen_plugins.serving.constraint import Constraint, Recipe
from gen_plugins.trie.fit import check_model
from gen_plugins.trie.trie import assemble
from gen_plugins.vllm.settings import MAX_CHOICE_CHARACTERS, MAX_CHOICES
from gen_plugins.vllm.text.tables import backend_of, detokenizer_for

CACHE_BYTES = 256 << 20


def _size(constraint: Constraint | None) -> int:
    """The trie takes about 10 bytes a token, and the recipe 4."""
    return 8192 + (0 if constraint is None else 4 * len(constraint.recipe))


class Choices:
    def __init__(self, tokenizer: Any, eos_token_ids: tuple[int, ...], vocab_size: int) -> None:
        self._tokenizer, self._model = tokenizer, (eos_token_ids, vocab_size)
        self._cache = LRUCache[bytes, Constraint | None](CACHE_BYTES, _size)
        self._lock = threading.Lock()

    def constraint(self, choices: Any) -> Constraint | None:
        """None if the tokenizer changes some choice, as one that lowercases does."""
        key = _checked_digest(choices)
        with self._lock:
            if key in self._cache:
                return self._cache[key]
        made = self._make(choices)
        if _size(made) <= CACHE_BYTES:
            with self._lock:
                self._cache[key] = made
        return made

    def _make(self, choices: list[str]) -> Constraint | None:
        try:
            rows = self._encoder.encode(choices)
            trie = assemble(rows, None, None)
            check_model(trie, *self._model)
        except GenPluginsError:
            return None
        if not self._decodes_to(rows, choices):
            return None
        lengths = rows.lengths.astype(np.int32)
        recipe = Recipe(choice_tokens=rows.values.tobytes(), choice_lengths=lengths.tobytes())
        return Constraint("(choice)", trie, recipe.pack())

    @cached_property
    def _encoder(self) -> Encoder:
        """A copy of the tokenizer that puts no space in front, and reads `<s>` as plain text."""
        if (backend := backend_of(self._tokenizer)) is None:
            return Encoder(self._tokenizer)
        parts = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
        for stage in ("normalizer", "pre_tokenizer"):
            parts[stage] = json.loads(json.dumps(parts[stage]), object_hook=_without_prefix)
        copy = Tokenizer.from_str(json.dumps(parts))
        copy.encode_special_tokens = True
        return Encoder(copy)

    def _decodes_to(self, rows: Ragged, choices: list[str]) -> bool:
        if (detokenizer := detokenizer_for(self._tokenizer)) is None:
            return False
        lead = self._encoder.encode(["a"]).values  # At the very start, decoders drop a space.
        text = detokenizer.decode(np.concatenate([lead, rows.values]), skip_special_tokens=True)
        return text == "a" + "".join(choices)


def _without_prefix(step: dict[str, Any]) -> dict[str, Any]:
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    if step.get("type") == "WhitespaceSplit":  # It drops spaces, which the prefix put back.
        return {"type": "Sequence", "pretokenizers": []}
    off = {"add_prefix_space": False, "prepend_scheme": "never"}
    return step | {name: value for name, value in off.items() if name in step}


def _checked_digest(choices: Any) -> bytes:
    if not isinstance(choices, list | tuple) or not set(map(type, choices)) <= {str}:
        raise InputTypeError("choice must be a list of strings")
    if len(choices) > MAX_CHOICES:
        raise InputError(f"choice has {len(choices):,} strings, and the limit is {MAX_CHOICES:,}")
    if not choices or not all(choices):
        raise InputError("choice cannot be empty or hold an empty string")
    if (total := sum(map(len, choices))) > MAX_CHOICE_CHARACTERS:
        raise InputError(f"choice has {total:,} characters; the limit is {MAX_CHOICE_CHARACTERS:,}")
    try:
        return hashlib.sha256(msgspec.msgpack.encode(choices)).digest()
    except UnicodeEncodeError:
        raise InputError("choice holds a string that is not valid Unicode") from None
