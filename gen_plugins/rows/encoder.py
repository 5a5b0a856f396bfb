"""What a trie needs of a tokenizer: text to tokens, and the spelling of each token."""

import json
import os
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.rows.arrays import Array, Ragged, distinct_tokens
from gen_plugins.rows.fingerprint import Fingerprint, merged
from gen_plugins.rows.sequences import Place, as_sequences, row_number
from gen_plugins.text.loading import load_tokenizer

# A batch's encodings are large objects, so memory follows the batch and not the catalog.
BATCH_ITEMS = 4096


class Encoder:
    """Wraps a transformers or `tokenizers` tokenizer, or loads one by name or path."""

    def __init__(self, tokenizer: Any) -> None:
        eos_token = None
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer, eos_token = load_tokenizer(os.fspath(tokenizer))
        self._tokenizer = tokenizer
        self._seen: Array = np.empty(0, np.int32)  # Ids that `check` found in the vocabulary.
        self._spell: Callable[[int], str | None]
        if hasattr(tokenizer, "convert_ids_to_tokens"):
            self._backend = getattr(tokenizer, "backend_tokenizer", None)
            self._spell = self._backend.id_to_token if self._backend else self._spell_in_python
            self._unknown_id = getattr(tokenizer, "unk_token_id", None)
            self.eos_token_id = getattr(tokenizer, "eos_token_id", None)
        elif hasattr(tokenizer, "to_str"):
            self._backend = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
            self._spell = self._backend.id_to_token
            model = json.loads(tokenizer.to_str())["model"]
            self._unknown_id = self.token_id(model.get("unk_token") or "", model.get("unk_id"))
            self.eos_token_id = self.token_id(eos_token or "")
        else:
            raise InputTypeError(
                "tokenizer must be a transformers tokenizer, a tokenizers.Tokenizer, or the name "
                f"or path of one, not {type(tokenizer).__name__}"
            )

    @staticmethod
    def of(tokenizer: Any) -> "Encoder":
        return tokenizer if isinstance(tokenizer, Encoder) else Encoder(tokenizer)

    def _spell_in_python(self, token: int) -> str | None:
        if token >= len(self._tokenizer):
            return None
        return str(self._tokenizer.convert_ids_to_tokens([token])[0])

    def token_id(self, token: str, default: int | None = None) -> int | None:
        """The id of one whole token, which is never spelled out in pieces."""
        if not _is_unicode(token):
            return default
        if self._backend is not None:
            found = self._backend.token_to_id(token)
        else:
            found = self._tokenizer.convert_tokens_to_ids([token])[0]
            found = found if found is not None and self._spell(found) == token else None
        return default if found is None else found

    def encode(
        self,
        strings: Sequence[str],
        *,
        prefix: str = "",
        suffix: str = "",
        place: Place = row_number,
    ) -> Ragged:
        """Checked token rows for `prefix + string + suffix`, without added special tokens."""
        if not isinstance(prefix, str) or not isinstance(suffix, str):
            raise InputTypeError("prefix and suffix must be strings")
        if not _is_unicode(prefix + suffix):
            raise InputError("prefix and suffix must be valid Unicode")
        _check_text(strings, place)
        values, starts = array("I"), array("q", [0])
        try:
            for ids in self._rows(strings, prefix, suffix):
                values.fromlist(ids)  # One list lives at a time, so the collector stays idle.
                starts.append(len(values))
        except Exception as error:  # `tokenizers` raises the base class.
            raise InputError(f"the tokenizer cannot encode the items: {error}") from error
        rows = Ragged(np.frombuffer(values, np.int32), np.frombuffer(starts, np.int64))
        sequences = as_sequences(rows, place)
        if self._unknown_id != self.eos_token_id:
            row = _first_row_with(sequences, self._unknown_id)
            if row is not None:
                raise InputError(
                    f"{place(row)}: {strings[row]!r:.80} tokenizes to the unknown token, "
                    "so the model cannot write it"
                )
        return sequences

    def _rows(self, strings: Sequence[str], prefix: str, suffix: str) -> Iterator[list[int]]:
        backend, options = self._backend, dict[str, Any](add_special_tokens=False)
        if backend is not None and not hasattr(backend, "no_padding"):  # tokenizers 1.0
            options |= {"padding": None, "truncation": None}
        elif backend is not None and (backend.padding or backend.truncation):
            backend = self._backend = type(backend).from_str(backend.to_str())
            backend.no_padding()
            backend.no_truncation()
        for at in range(0, len(strings), BATCH_ITEMS):
            texts = [prefix + text + suffix for text in strings[at : at + BATCH_ITEMS]]
            if backend is None:
                yield from (self._tokenizer.encode(text, **options) for text in texts)
            else:
                encode = getattr(backend, "encode_batch_fast", backend.encode_batch)
                yield from map(attrgetter("ids"), encode(texts, **options))

    def check(self, sequences: Ragged, place: Place = row_number) -> None:
        """Refuse rows that hold this tokenizer's EOS, or an id that it lacks."""
        if (row := _first_row_with(sequences, self.eos_token_id)) is not None:
            raise InputError(
                f"{place(row)}: the item holds the EOS token ({self.eos_token_id}). "
                "Leave it out: EOS is allowed wherever an item ends"
            )
        if not len(sequences):
            return
        unseen = np.setdiff1d(distinct_tokens(sequences.values), self._seen, assume_unique=True)
        for token in unseen.tolist():
            if self._spell(token) is None:
                raise InputError(
                    f"{place(_first_row_with(sequences, token) or 0)}: token id {token} is beyond "
                    "the tokenizer's vocabulary"
                )
        self._seen = np.concatenate([self._seen, unseen])

    def fingerprint(self, tokens: Array) -> Fingerprint:
        return Fingerprint.of(tokens, self._spell)

    def merged(self, *fingerprints: Fingerprint | None) -> Fingerprint | None:
        return merged(*fingerprints, spell=self._spell)


def _first_row_with(sequences: Ragged, token: int | None) -> int | None:
    if token is None or not (found := sequences.values == token).any():
        return None
    return sequences.row_at(int(found.argmax()))


def _check_text(strings: Sequence[str], place: Place) -> None:
    with suppress(TypeError, UnicodeEncodeError):  # The loop is only needed to name the row.
        if all(map(str.encode, strings)):
            return
    for row, text in enumerate(strings):
        if not isinstance(text, str):
            raise InputTypeError(f"{place(row)}: an item must be a string, not {text!r:.60}")
        if not text:
            raise InputError(f"{place(row)}: the item is empty")
        if not _is_unicode(text):
            raise InputError(f"{place(row)}: {text!r:.60} is not valid Unicode")


def _is_unicode(text: str) -> bool:
    """A Python string may hold a lone surrogate, which no tokenizer takes."""
    return not re.search("[\ud800-\udfff]", text)
