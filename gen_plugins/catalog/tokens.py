"""Turns the items of a batch into checked token ids."""

import re
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from gen_plugins.catalog import codes
from gen_plugins.catalog.batch import Cells, among, as_list
from gen_plugins.catalog.cells import TOKEN, TokenCells, is_null, kind_of
from gen_plugins.catalog.limits import MAX_ITEM_CHARS
from gen_plugins.catalog.numbers import numbers_in
from gen_plugins.catalog.options import Kind, Options
from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array, Ragged
from gen_plugins.rows.encoder import Encoder, unwritable
from gen_plugins.rows.sequences import Place, as_sequences, packed

_SAMPLE_ROWS = 1000


class Converted(NamedTuple):
    rows: Ragged
    texts: list[str] | None  # If the items are text.
    unknown: Array  # The items that `skip_unknown` has left out of both.


class Converter:
    """Settles on the kind of the items at the first batch, and holds the rest to it."""

    def __init__(self, options: Options, encoder: Encoder | None) -> None:
        self.options, self._encoder = options, encoder
        self.kind: Kind | None = options.kind or ("ids" if options.has_codes else None)
        self._is_settled = self.kind is not None
        self._token_cells: TokenCells | None = None
        self._ids: dict[str, int] = {}
        for template in options.templates:
            codes.check_template(template)
            self.encoder("--template names tokens")
        for name, ids in ("--prefix-ids", options.prefix_ids), ("--suffix-ids", options.suffix_ids):
            if ids and encoder is not None:
                encoder.check(as_sequences([ids]), _called(name))

    def encoder(self, reason: str) -> Encoder:
        if self._encoder is None:
            raise InputError(f"{reason}, so name the model's tokenizer with --tokenizer")
        return self._encoder

    def parse(self, items: Cells, place: Place) -> Cells:
        """Text as it is, lists of tokens, or rows of integers. A null becomes an empty row."""
        if not self._is_settled:
            self._settle(as_list(items), place)
        if self.kind == "ids":
            return numbers_in(items, self.options.padding, place)
        cells = as_list(items)
        if self.kind == "tokens":
            if self._token_cells is None:
                self._token_cells = TokenCells([cells[row] for row in _sample(cells)], self.options)
            return self._token_cells.read(cells, place)
        if self.options.padding is not None:
            raise InputError(f"{place(0)}: {cells[0]!r:.60} is text, which has no --padding")
        return cells

    def _settle(self, cells: list[Any], place: Place) -> None:
        """Words such as NULL say nothing of the kind. Until something else comes, they are text."""
        rows, before = _sample(cells), self.kind
        self.kind, self._is_settled = "text", bool(rows)
        if rows:
            self.kind = kind_of(cells, rows, place, can_encode=self._encoder is not None)
        if before not in (None, self.kind):
            raise InputError(
                f"{place(rows[0])}: the rows before this one are all null. To leave them out, pass "
                f"--kind {self.kind} and --skip-empty"
            )

    def convert(self, items: Any, place: Place) -> Converted:
        """`items` come from `parse`, and none is empty."""
        options, texts, unknown = self.options, None, np.empty(0, np.int64)
        if self.kind == "text":
            texts = _texts(as_list(items), place)
            encoder = self.encoder(f"{place(0)}: {texts[0]!r:.60} is text")
            rows, unknown = encoder.encode_all(texts, options.prefix, options.suffix, place)
            if len(unknown):
                if not options.skip_unknown:
                    advice = ". --skip-unknown leaves such rows out, and counts them"
                    raise unwritable(texts, int(unknown[0]), place, advice)
                kept = np.delete(np.arange(len(texts)), unknown)
                rows, texts, place = rows.take(kept), [texts[n] for n in kept], among(kept, place)
            rows = as_sequences(rows, place)
            before, after = list(options.prefix_ids), list(options.suffix_ids)
        else:
            rows = (self._tokens if self.kind == "tokens" else self._ids_of)(items, place)
            before, after = self._surround
        if before or after:
            rows = as_sequences(_between(before, rows, after), place)
        if self._encoder is not None:
            self._encoder.check(rows, place)
        return Converted(rows, texts, unknown)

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

    def _look_up(self, token: str, where: str) -> int:
        if token not in self._ids:
            found = self.encoder(f"{where}: {token!r:.60} is a token").token_id(token)
            if found is None:
                is_item = self.kind == "tokens" and where not in ("--prefix", "--suffix")
                raise InputError(
                    f"{where}: the tokenizer has no token {token!r:.60}. Use the tokenizer that "
                    f"the code tokens were added to{', or pass --kind text' if is_item else ''}"
                )
            self._ids[token] = found
        return self._ids[token]

    @cached_property
    def _surround(self) -> tuple[list[int], list[int]]:
        """The fixed tokens around an item that is not text."""
        options = self.options
        return (
            [*options.prefix_ids, *self._fixed(options.prefix, "--prefix")],
            [*self._fixed(options.suffix, "--suffix"), *options.suffix_ids],
        )

    def _fixed(self, text: str, flag: str) -> list[int]:
        """Each `<token>` is looked up, and the text between them is encoded."""
        ids = []
        for piece in filter(None, re.split(f"({TOKEN.pattern})", text)):
            encoder = self.encoder(f"{flag} is text, unlike {flag}-ids")
            if TOKEN.fullmatch(piece):
                ids.append(self._look_up(piece, flag))
            else:
                ids += encoder.encode([piece], place=_called(flag)).values.tolist()
            encoder.check(as_sequences([ids]), _called(flag))
        return ids


def _sample(cells: list[Any]) -> list[int]:
    return list(islice((row for row, cell in enumerate(cells) if not is_null(cell)), _SAMPLE_ROWS))


def _called(name: str) -> Place:
    return lambda _: name


def _texts(items: list[Any], place: Place) -> list[str]:
    if set(map(type, items)) != {str}:  # JSON writers often leave 1984 without its quotes.
        items = [str(item) if type(item) is int else item for item in items]
        for row, item in enumerate(items):
            if not isinstance(item, str):
                raise InputError(f"{place(row)}: {item!r:.60} is not text, as the other items are")
    if max(map(len, items)) > MAX_ITEM_CHARS:
        row = next(row for row, item in enumerate(items) if len(item) > MAX_ITEM_CHARS)
        raise InputError(
            f"{place(row)}: the item is over the limit of {MAX_ITEM_CHARS:,} characters"
        )
    return items


def _between(before: list[int], rows: Ragged, after: list[int]) -> Ragged:
    starts = rows.starts + np.arange(len(rows) + 1) * (len(before) + len(after))
    values, own = np.empty(starts[-1], np.int32), np.ones(starts[-1], bool)
    for anchor, fixed in (starts[:-1], before), (starts[1:] - len(after), after):
        at = anchor[:, None] + np.arange(len(fixed))
        values[at], own[at] = fixed, False
    values[own] = rows.values
    return Ragged(values, starts)
