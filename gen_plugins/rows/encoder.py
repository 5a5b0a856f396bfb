"""What a trie needs of a tokenizer: text to tokens, and the spelling of each token."""

import json
import os
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from gen_plugins.errors import InputError, InputTypeError, MissingExtraError
from gen_plugins.rows.arrays import Array, Ragged, distinct, distinct_tokens
from gen_plugins.rows.fingerprint import Fingerprint
from gen_plugins.rows.sequences import Place, as_sequences, row_number
from gen_plugins.text import live
from gen_plugins.text.families.hub_decoders import to_alphabet
from gen_plugins.text.loading import Loaded, load_tokenizer

# A batch's encodings are large objects, so memory follows the batch and not the catalog.
BATCH_ITEMS = 4096


class Encoder:
    """Wraps a transformers or `tokenizers` tokenizer, or loads one by name or path."""

    def __init__(self, tokenizer: Any, revision: str | None = None) -> None:
        is_name = isinstance(tokenizer, str | os.PathLike)
        if revision is not None and not is_name:
            raise InputError("--revision is for a tokenizer that is given by its name on the Hub")
        loaded = load_tokenizer(os.fspath(tokenizer), revision) if is_name else Loaded(tokenizer)
        name = str(tokenizer if is_name else getattr(tokenizer, "name_or_path", None) or "")
        # What `build --onto` loads again, maybe from another folder.
        self.name = os.path.abspath(name) if os.path.exists(name) else name
        tokenizer = loaded.tokenizer
        self._cannot_encode: Exception | None = None
        self._seen: Array = np.empty(0, np.int32)  # Ids that `check` found in the vocabulary.
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        self._special = list(getattr(tokenizer, "all_special_ids", ()))
        if self._backend is not None:
            self._special += self._backend.get_added_tokens_decoder()
            self._unknown_id = getattr(tokenizer, "unk_token_id", None)
            self.eos_token_id = getattr(tokenizer, "eos_token_id", None)
        elif hasattr(tokenizer, "convert_ids_to_tokens"):
            self._backend = own = PythonTokenizer(tokenizer)
            self._unknown_id, self.eos_token_id = own.unknown_id, own.eos_token_id
            self._cannot_encode = own.cannot_encode
        elif hasattr(tokenizer, "to_str"):
            self._backend = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
            parts = json.loads(tokenizer.to_str())
            model, self._special = parts["model"], [own["id"] for own in parts["added_tokens"]]
            self._unknown_id = self.token_id(model.get("unk_token") or "", model.get("unk_id"))
            self.eos_token_id = self.token_id(loaded.eos_token or "")
        else:
            raise InputTypeError(
                "tokenizer must be a transformers tokenizer, a tokenizers.Tokenizer, or the name "
                f"or path of one, not {type(tokenizer).__name__}"
            )
        self.spell, self._is_file = self._backend.id_to_token, loaded.is_file

    @staticmethod
    def of(tokenizer: Any, revision: str | None = None) -> "Encoder":
        is_ready = isinstance(tokenizer, Encoder) and revision is None
        return tokenizer if is_ready else Encoder(tokenizer, revision)

    def token_id(self, token: str, default: int | None = None) -> int | None:
        """The id of one whole token, which is never spelled out in pieces."""
        found = self._backend.token_to_id(token) if _is_unicode(token) else None
        return default if found is None else found

    def encode(
        self,
        strings: Sequence[str],
        *,
        prefix: str = "",
        suffix: str = "",
        mid_text: bool | None = False,
        place: Place = row_number,
    ) -> Ragged:
        """Checked token rows for `prefix + string + suffix`, without added special tokens."""
        rows, unknown = self.encode_all(strings, prefix, suffix, place, mid_text)
        if len(unknown):
            raise unwritable(strings, int(unknown[0]), place)
        return as_sequences(rows, place)

    def encode_all(
        self, strings: Sequence[str], prefix: str, suffix: str, place: Place, mid_text: bool | None
    ) -> tuple[Ragged, Array]:
        """Unchecked rows, and the numbers of those with a character that the tokenizer lacks.

        With a prefix, or with `mid_text`, the rows continue a text: they lack the space that some
        tokenizers put at the start of one. A `mid_text` of None asks for that only where possible.
        """
        if not isinstance(prefix, str) or not isinstance(suffix, str):
            raise InputTypeError("prefix and suffix must be strings")
        if not _is_unicode(prefix + suffix):
            raise InputError("prefix and suffix must be valid Unicode")
        _check_text(strings, place)
        if self._cannot_encode is not None:
            raise self._cannot_encode
        if mid_text and self._adds_a_space and not self._newline:
            raise InputError("--mid-text does not apply: this tokenizer cannot continue a line")
        is_spaced = prefix.startswith(" ")  # The added space can then stand for the prefix's own.
        continues = (prefix or mid_text is not False) and not is_spaced and self._adds_a_space
        continues = continues and bool(self._newline)
        values, starts = array("I"), array("q", [0])
        unknown: list[int] = []
        try:
            for at, texts in _batches(strings, prefix, suffix):
                unknown += (at + row for row in self._with_a_dropped_byte(texts))
                if (is_spaced or (self._is_file and not continues)) and self._doubles_a_space:
                    texts = [text.removeprefix(" ") for text in texts]
                for ids in self._continued(texts) if continues else self._rows(texts):
                    values.fromlist(ids)  # One list lives at a time, so the collector stays idle.
                    starts.append(len(values))
        except MissingExtraError:
            raise
        except Exception as error:  # `tokenizers` raises the base class.
            raise InputError(f"the tokenizer cannot encode the items: {error}") from error
        rows = Ragged(np.frombuffer(values, np.int32), np.frombuffer(starts, np.int64))
        if self._unknown_id not in (None, self.eos_token_id):
            places = np.flatnonzero(rows.values == self._unknown_id)
            unknown += (np.searchsorted(rows.starts, places, "right") - 1).tolist()
        return rows, distinct(np.array(unknown, np.int64))

    @cached_property
    def marks(self) -> tuple[int, ...]:
        """The tokens of a full stop, a comma and a newline, where each is one after a word."""
        found = set()
        for mark in ".,\n":
            with suppress(Exception):  # A small vocabulary may lack the letter or the mark.
                word, (*before, last) = self._rows(["a", "a" + mark])
                if before == word and last != self._unknown_id and self.spell(last) != "▁":
                    found.add(last)
        return tuple(sorted(found))

    def _continued(self, texts: list[str]) -> Iterator[list[int]]:
        """Encode each text after a line break, whose tokens take up the added space."""
        lead = self._newline
        for text, ids in zip(texts, self._rows(["\n" + text for text in texts]), strict=True):
            is_apart = ids[: len(lead)] == lead and len(ids) > len(lead)
            yield ids[len(lead) :] if is_apart else next(self._rows([text]))

    @cached_property
    def _adds_a_space(self) -> bool:
        """Whether the tokenizer puts a space before every text, as Llama 2's does."""
        if self.token_id("▁") is None and self.token_id("Ġ") is None:
            return False
        with suppress(Exception):  # A small vocabulary may lack the letter.
            return self._spelled("a").startswith(("▁", "Ġ"))
        return False

    @cached_property
    def _newline(self) -> list[int]:
        """The tokens of a text that is one line break. Empty if it becomes a space, as in T5."""
        ids = next(self._rows(["\n"]))
        is_lost = self._unknown_id in ids or self._spelled("\na").endswith(("▁a", "Ġa"))
        return [] if is_lost else ids

    def _rows(self, texts: list[str]) -> Iterator[list[int]]:
        backend, options = self._backend, dict[str, Any](add_special_tokens=False)
        if isinstance(backend, PythonTokenizer):
            return map(backend.encode, texts)
        if not hasattr(backend, "no_padding"):  # tokenizers 1.0
            options |= {"padding": None, "truncation": None}
        elif backend.padding or backend.truncation:
            backend = self._backend = type(backend).from_str(backend.to_str())
            backend.no_padding()
            backend.no_truncation()
        encode = getattr(backend, "encode_batch_fast", backend.encode_batch)
        return map(attrgetter("ids"), encode(texts, **options))

    def _spelled(self, text: str) -> str:
        return "".join(map(self.spell, next(self._rows([text]))))

    @cached_property
    def _doubles_a_space(self) -> bool:
        """Whether a space is added even to a text that has one, as by older Llama files."""
        return self._adds_a_space and self._spelled(" a").startswith("▁▁")

    def _with_a_dropped_byte(self, texts: list[str]) -> list[int]:
        if not self._dropped_bytes:
            return []

        def drops(text: str) -> bool:
            return len((data := text.encode()).translate(None, self._dropped_bytes)) < len(data)

        suspects = texts if drops("".join(texts)) else []
        return [row for row, text in enumerate(suspects) if drops(text)]

    @cached_property
    def _dropped_bytes(self) -> bytes:
        """The bytes that a byte-level vocabulary lacks, which BPE drops without an error."""
        if isinstance(self._backend, PythonTokenizer) or self.token_id("Ġ") is None:
            return b""
        if not self._spelled("a b").endswith("aĠb"):
            return b""
        return bytes(b for b in range(256) if self.token_id(to_alphabet(bytes([b]))) is None)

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
            if self.spell(token) is None:
                raise InputError(
                    f"{place(_first_row_with(sequences, token) or 0)}: token id {token} is beyond "
                    "the tokenizer's vocabulary"
                )
        self._seen = np.concatenate([self._seen, unseen])

    def fingerprint(self, tokens: Array) -> Fingerprint:
        return Fingerprint.of(tokens, self.spell, self._special)


def unwritable(strings: Sequence[str], row: int, place: Place, advice: str = "") -> InputError:
    return InputError(
        f"{place(row)}: {strings[row]!r:.80} tokenizes to the unknown token, or holds a character "
        f"that the tokenizer drops, so the model cannot write it{advice}"
    )


def _batches(strings: Sequence[str], prefix: str, suffix: str) -> Iterator[tuple[int, list[str]]]:
    for at in range(0, len(strings), BATCH_ITEMS):
        texts = list(strings[at : at + BATCH_ITEMS])
        yield at, [prefix + text + suffix for text in texts] if prefix or suffix else texts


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


class PythonTokenizer:
    """A tokenizer with no Rust backend, as it spells the model's output."""

    def __init__(self, tokenizer: Any) -> None:
        self._size, self._tekken = len(tokenizer), live.tekkenizer_in(tokenizer)
        self.cannot_encode: Exception | None = None
        if hasattr(tokenizer, "spm_target"):  # Marian. The caller's own stays in its source mode.
            tokenizer, source = object.__new__(type(tokenizer)), tokenizer
            vars(tokenizer).update(vars(source))
            tokenizer._switch_to_target_mode()
            self._size = len(tokenizer.decoder) if tokenizer.separate_vocabs else self._size
        elif (
            hasattr(tokenizer, "get_tgt_vocab")
            and tokenizer.get_tgt_vocab() != tokenizer.get_src_vocab()
        ):
            self._size = len(tokenizer.get_tgt_vocab())
            self.cannot_encode = InputError(
                f"{type(tokenizer).__name__} encodes only the source language, and items are in "
                "the target's. Give their token ids"
            )
        self._tokenizer = tokenizer
        self.unknown_id = getattr(tokenizer, "unk_token_id", None)
        self.eos_token_id = getattr(tokenizer, "eos_token_id", None)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def id_to_token(self, token: int) -> str | None:
        """Spell a token as tokenizer.json does: "Ġend", where Mistral's own class has " end"."""
        if self._tekken and self._tekken.num_special_tokens <= token < self._size:
            return to_alphabet(self._tekken.id_to_byte_piece(token))
        return self._own_spelling(token)

    def token_to_id(self, token: str) -> int | None:
        found = self._tokenizer.convert_tokens_to_ids([token])[0]
        return found if found is not None and self._own_spelling(found) == token else None

    def _own_spelling(self, token: int) -> str | None:
        name = self._tokenizer.convert_ids_to_tokens([token])[0] if token < self._size else None
        return None if name is None else str(name)
