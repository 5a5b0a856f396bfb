"""Turns a `choice` list into a trie whose items decode to exactly those strings."""

import hashlib
import json
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from gen_plugins.errors import GenPluginsError, InputError, InputTypeError
from gen_plugins.patterns.schemas import MAX_LITERAL
from gen_plugins.rows.arrays import Ragged, pieces
from gen_plugins.rows.encoder import Encoder
from gen_plugins.trie.fit import check_model
from gen_plugins.trie.nodes import End
from gen_plugins.trie.trie import Trie, assemble
from gen_plugins.vllm.catalogs.recipes import Model

MAX_CHOICES, MAX_CHOICE_CHARACTERS = 500_000, 32_000_000


class ChoiceBuilder:
    def __init__(self, model: Model) -> None:
        self._model = model

    def build(self, choices: list[str]) -> Trie | None:
        """A trie of the choices, or None if the tokenizer alters one, as by lowercasing.

        The engine's own grammar then gets the list, so its strings must be within that one's limit.
        """
        trie = self._built(choices)
        if trie is None and (size := max(map(len, choices))) > MAX_LITERAL:
            raise InputError(
                f"choice has a string of {size:,} characters, and the limit is {MAX_LITERAL:,}"
            )
        return trie

    def _built(self, choices: list[str]) -> Trie | None:
        try:
            rows = self._encoder.encode(choices)
            end = End.of_text(self._encoder.marks, has_suffix=False)
            trie = assemble(rows, None, None, text_end=end)
            check_model(trie, self._model.eos_token_ids, self._model.vocab_size)
        except GenPluginsError:
            return None
        return trie if self._decodes_to(rows, choices) else None

    @cached_property
    def _encoder(self) -> Encoder:
        """A copy of the tokenizer that puts no space in front, and reads `<s>` as plain text."""
        if (backend := self._model.backend) is None:
            return Encoder(self._model.tokenizer)
        parts = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
        for stage in ("normalizer", "pre_tokenizer"):
            parts[stage] = json.loads(json.dumps(parts[stage]), object_hook=_without_prefix)
        copy = Tokenizer.from_str(json.dumps(parts))
        copy.encode_special_tokens = True
        return Encoder(copy)

    def _decodes_to(self, rows: Ragged, choices: list[str]) -> bool:
        if (detokenizer := self._model.detokenizer) is None:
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


def has_at_most(choices: Any, characters: int) -> bool:
    """Whether a list has at most so many characters. It is quick for any value, however long."""
    is_short = isinstance(choices, list | tuple) and len(choices) <= characters
    return is_short and sum(len(each) for each in choices if type(each) is str) <= characters


def digest(choices: Any) -> bytes:
    """Checks a list against the limits, and returns the hash by which it is cached."""
    if not isinstance(choices, list | tuple):
        raise InputTypeError("choice must be a list of strings")
    if len(choices) > MAX_CHOICES:
        raise InputError(f"choice has {len(choices):,} strings, and the limit is {MAX_CHOICES:,}")
    hashed, total = hashlib.sha256(), 0
    for piece in pieces(choices):
        if not set(map(type, piece)) <= {str}:
            raise InputTypeError("choice must be a list of strings")
        if not piece or not all(piece):
            raise InputError("choice cannot be empty or hold an empty string")
        lengths = np.fromiter(map(len, piece), np.int64, len(piece))
        total += int(lengths.sum())
        try:  # No length and no UTF-8 looks like the bytes that part them.
            hashed.update(b"\xff" * 8 + lengths.tobytes() + b"\xff" * 8 + "".join(piece).encode())
        except UnicodeEncodeError:
            raise InputError("choice holds a string that is not valid Unicode") from None
    if total > MAX_CHOICE_CHARACTERS:
        raise InputError(f"choice has {total:,} characters; the limit is {MAX_CHOICE_CHARACTERS:,}")
    return hashed.digest()
