"""Turns the items of a batch into checked token ids."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from gen_plugins.catalog import codes
from gen_plugins.catalog.batch import Account, Batch, Cells, among, as_list, empty_rows
from gen_plugins.catalog.cells import TOKEN, TokenCells, kind_of, shape_of
from gen_plugins.catalog.limits import MAX_ITEM_CHARS, SAMPLE_ROWS
from gen_plugins.catalog.options import Kind, Options
from gen_plugins.catalog.printed import is_null
from gen_plugins.errors import GenPluginsError, InputError
from gen_plugins.rows.arrays import Array, Ragged, distinct
from gen_plugins.rows.encoder import Encoder, unwritable
from gen_plugins.rows.sequences import Place, as_sequences, packed


class Converter:
    """Settles on the kind of the items from the first rows, and holds the rest to it."""

    def __init__(self, options: Options, encoder: Encoder | None, account: Account) -> None:
        self.options, self._encoder, self._account = options, encoder, account
        self.kind: Kind | None = options.kind
        self._ids: dict[str, int] = {}
        self._token_cells = TokenCells([], options.padding, self._is_token)
        for template in options.templates:
            codes.check_template(template)
            self.encoder("--template names tokens")
        for name, ids in ("--prefix-ids", options.prefix_ids), ("--suffix-ids", options.suffix_ids):
            if ids and encoder is not None:
                encoder.check(as_sequences([ids]), [name].__getitem__)

    def encoder(self, reason: str) -> Encoder:
        if self._encoder is None:
            raise InputError(f"{reason}, so name the model's tokenizer with --tokenizer")
        return self._encoder

    def settle(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Decide the kind from the first items that are not null. Returns the batches it took."""
        head: list[Batch] = []
        sample: list[Any] = []
        votes, padding = 0, self.options.padding
        while self.kind != "ids" and votes < SAMPLE_ROWS and (batch := next(batches, None)):
            head.append(batch)
            for cell in as_list(batch.items):
                sample.append(cell)
                if (votes := votes + (not is_null(cell))) == SAMPLE_ROWS:
                    break

        def place(row: int) -> str:
            origins = ((batch, at) for batch in head for at in range(len(batch.items)))
            return next(batch.place(at) for batch, at in islice(origins, row, None))

        if head and self.kind is None:
            may_be_text = self._encoder is not None and padding is None
            self.kind = kind_of(sample, place, self._account, may_be_text, head[0].is_json)
        if self.kind == "tokens":
            self._token_cells = TokenCells(sample, padding, self._is_token)
        elif head and self.kind == "text":
            if padding is not None:
                raise InputError(f"{place(0)}: {sample[0]!r:.60} is text, which has no --padding")
            is_open = head[0].may_hold_header and self.options.header is None
            if is_open and sample[0] == "0" and {*map(shape_of, sample[1:])} == {"text"}:
                raise InputError(
                    f"{place(0)}: is '0' pandas' name for the column? "
                    "Say with --header or --no-header"
                )
        if head and self.options.aliases and self.kind != "text":
            raise InputError(f"--aliases gives more names to items of text, not to {self.kind}")
        return (head.pop(0) for _ in range(len(head)))

    def parse(self, items: Cells, place: Place) -> Cells:
        """Lists of tokens, or rows of integers. A null becomes an empty row."""
        if self.kind == "ids":
            return codes.numbers_in(items, self.options.padding, place)
        return self._token_cells.read(as_list(items), place, self._account)

    def convert(self, items: Any, place: Place) -> tuple[Ragged, list[str] | None, Array]:
        """The token ids, any texts, and the rows that `skip_unknown` has left out of both.

        Each row gives one sequence for each prefix, and they follow one another.
        """
        options, texts, unknown = self.options, None, np.empty(0, np.int64)
        if self.kind == "text":
            texts = _texts(as_list(items), place)
            encoder = self.encoder(f"{place(0)}: {texts[0]!r:.60} is text")
            rest = options.suffix, place, options.mid_text
            encoded = [encoder.encode_all(texts, prefix, *rest) for prefix in options.prefix]
            spellings, unknown = [rows for rows, _ in encoded], distinct(*(u for _, u in encoded))
            if len(unknown):
                if not options.skip_unknown:
                    advice = ". --skip-unknown leaves such rows out, and counts them"
                    raise unwritable(texts, int(unknown[0]), place, advice)
                kept = np.delete(np.arange(len(texts)), unknown)
                spellings = [rows.take(kept) for rows in spellings]
                texts, place = [texts[n] for n in kept], among(kept, place)
            spellings = [as_sequences(rows, place) for rows in spellings]
            around = [(list(options.prefix_ids), list(options.suffix_ids))] * len(spellings)
        else:
            rows = (self._tokens if self.kind == "tokens" else self._ids_of)(items, place)
            around = self._surround
            spellings = [rows] * len(around)
        for at, (before, after) in enumerate(around):
            if before or after:
                spellings[at] = as_sequences(_between(before, spellings[at], after), place)
            if self._encoder is not None:
                self._encoder.check(spellings[at], place)
        return Ragged.interleave(spellings), texts, unknown

    def spellings_of(self, cell: Any) -> list[list[int]]:
        """The sequences that one cell would give: none if it is no item of this kind."""
        with suppress(GenPluginsError):
            items = [cell] if self.kind == "text" else self.parse([cell], str)
            if not empty_rows(items):
                return self.convert(items, str)[0].tolist()
        return []

    def _ids_of(self, numbers: Any, place: Place) -> Ragged:
        rows = as_sequences(numbers, place)
        if self.options.templates:
            return codes.by_templates(rows, self.options.templates, self._look_up, place)
        return codes.by_offsets(rows, self.options.offsets, place) if self.options.offsets else rows

    def _tokens(self, rows: Any, place: Place) -> Ragged:
        known = self._ids
        if not known.keys() >= set(chain.from_iterable(rows)):
            for row, tokens in enumerate(rows):
                for token in tokens:
                    if token not in known:
                        self._look_up(token, place(row))
        return as_sequences(packed(rows, map(known.__getitem__, chain.from_iterable(rows))), place)

    def _is_token(self, word: str) -> bool:
        encoder = self._encoder
        return word in self._ids or (encoder is not None and encoder.token_id(word) is not None)

    def _look_up(self, token: str, where: str) -> int:
        if token not in self._ids:
            found = self.encoder(f"{where}: {token!r:.60} is a token").token_id(token)
            is_item = self.kind == "tokens" and where not in ("--prefix", "--suffix")
            if found is None:
                raise InputError(
                    f"{where}: the tokenizer has no token {token!r:.60}. Use the tokenizer that "
                    "the code tokens were added to" + ", or pass --kind text" * is_item
                )
            self._ids[token] = found
        return self._ids[token]

    @cached_property
    def _surround(self) -> list[tuple[list[int], list[int]]]:
        """For each prefix, the fixed tokens before and after an item that is not text."""
        options = self.options
        after = [*self._fixed(options.suffix, "--suffix"), *options.suffix_ids]
        return [([*options.prefix_ids, *self._fixed(p, "--prefix")], after) for p in options.prefix]

    def _fixed(self, text: str, flag: str) -> list[int]:
        """Each `<token>` is looked up, and the text between them is encoded."""
        ids = []
        for piece in filter(None, re.split(f"({TOKEN.pattern})", text)):
            encoder = self.encoder(f"{flag} is text, unlike {flag}-ids")
            if TOKEN.fullmatch(piece):
                ids.append(self._look_up(piece, flag))
            else:
                ids += encoder.encode([piece], mid_text=None, place=lambda _: flag).tolist()[0]
            encoder.check(as_sequences([ids]), lambda _: flag)
        return ids


def _texts(items: list[Any], place: Place) -> list[str]:
    if set(map(type, items)) != {str}:  # JSON writers often leave 1984 without its quotes.
        items = [str(item) if type(item) is int else item for item in items]
        for row, item in enumerate(items):
            if not isinstance(item, str):
                raise InputError(f"{place(row)}: {item!r:.60} is not text, as the other items are")
    if max(map(len, items)) > MAX_ITEM_CHARS:
        row = next(row for row, item in enumerate(items) if len(item) > MAX_ITEM_CHARS)
        raise InputError(f"{place(row)}: it is over the limit of {MAX_ITEM_CHARS:,} characters")
    return items


def _between(before: list[int], rows: Ragged, after: list[int]) -> Ragged:
    starts = rows.starts + np.arange(len(rows) + 1) * (len(before) + len(after))
    values, own = np.empty(starts[-1], np.int32), np.ones(starts[-1], bool)
    for anchor, fixed in (starts[:-1], before), (starts[1:] - len(after), after):
        at = anchor[:, None] + np.arange(len(fixed))
        values[at], own[at] = fixed, False
    values[own] = rows.values
    return Ragged(values, starts)
