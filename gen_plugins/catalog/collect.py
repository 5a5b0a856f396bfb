"""Reads a catalog a batch at a time, keeping only flat arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from gen_plugins.catalog.attribute_cells import AttributeTypes, names_in_cell
from gen_plugins.catalog.batch import ABSENT, Account, Batch, Cells, as_list, empty_rows, shortened
from gen_plugins.catalog.columns import MissingColumns
from gen_plugins.catalog.item_ids import IdColumn
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.readers import batches
from gen_plugins.catalog.record import Record
from gen_plugins.catalog.source import plain_name
from gen_plugins.catalog.tokens import Converter
from gen_plugins.errors import InputError
from gen_plugins.progress import Report
from gen_plugins.rows.arrays import Array, Ragged
from gen_plugins.rows.attributes import Attribute, Attributes, as_attribute
from gen_plugins.rows.encoder import Encoder
from gen_plugins.rows.ids import Ids, as_ids


@dataclass(frozen=True)
class Catalog:
    """The rows of a file, and what was noticed while they were read."""

    sequences: Ragged
    ids: Ids | None
    attributes: Attributes
    encoder: Encoder | None  # The tokenizer that the rows were checked against.
    account: Account
    record: Record
    has_ids: bool  # Otherwise the ids are the items' texts, or their row numbers.
    absent: dict[str, Array]  # bool [rows]: the JSON objects that do not mention an attribute.


def read_catalog(
    path: Path,
    tokenizer: Any,
    options: Options,
    report: Report,
    types: AttributeTypes | None = None,
) -> Catalog:
    """Read a whole file. An update passes `types`, to read the attributes as its trie has them."""
    stream = batches(path, options, account := Account())
    if tokenizer is None and options.revision is not None:
        raise InputError("--revision is that of --tokenizer, which is not given")
    encoder = None if tokenizer is None else Encoder.of(tokenizer, options.revision)
    rows = _Rows(Converter(options, encoder, account), options, account)
    try:
        filled = rows.filled(stream)
        for batch in chain(rows.converter.settle(filled), filled):
            rows.add(batch)
            report(f"Reading: {rows.count:,} items", batch.done)
    except InputError as error:
        error.args = (f"{error}. Note: {account.doubt}",) if account.doubt else error.args
        raise
    if not rows.count:
        left = "".join(f". Left out: {line}" for line in account.left_out)
        raise InputError(f"{path}: the catalog is empty, and a trie needs at least one item{left}")
    catalog = rows.take(path, encoder, types := types or AttributeTypes(options))
    if (form := options.date_format) and not types.has_dates and types.before is None:
        raise InputError(f"{path}: no --attribute has dates in the form {form!r:.40}")
    return catalog


class _Rows:
    """The rows that have been read so far."""

    def __init__(self, converter: Converter, options: Options, account: Account) -> None:
        self.converter, self._options, self._account = converter, options, account
        self.count, self._ids, self._has_id_column = 0, IdColumn(options.id_type), False
        # A bytearray grows in place, where joining the batches would hold the tokens twice.
        self._tokens, self._starts = bytearray(), bytearray(8)
        self._attributes: dict[str, list[Attribute]] = {}
        self._absent: dict[str, list[int]] = {}
        self._delimiter: str | None = None
        self._dropped: list[int] = []  # Rows that were left out. Later rows keep their numbers.

    def filled(self, stream: Iterator[Batch]) -> Iterator[Batch]:
        """Number the rows, and pass on those that have an item and, if there are ids, an id."""
        first = 0
        for batch in stream:
            batch.numbers = np.arange(first, first := first + len(batch.items))
            batch = self._without_empty(batch)
            if batch.ids is not None and self._options.skip_empty:
                batch = self._without(batch, empty_rows(batch.ids, strip=False), "with no id")
            if len(batch.items):
                yield batch

    def add(self, batch: Batch) -> None:
        if self.converter.kind != "text":
            parsed = replace(batch, items=self.converter.parse(batch.items, batch.place))
            if not len((batch := self._without_empty(parsed, batch.items)).items):
                return
        if not self.count:
            self._has_id_column = batch.ids is not None
            if batch.column and self._options.wanted:  # An update may have other columns.
                self._options = replace(self._options, column=batch.column)
        if self._options.aliases:
            batch = self._with_aliases(batch)
        sequences, texts, unknown = self.converter.convert(batch.items, batch.place)
        batch = self._without(batch, unknown.tolist(), "for a character that the tokenizer lacks")
        if not len(batch.items):
            return
        if texts and "\n" in "".join(texts):
            self._account.multiline += sum("\n" in text for text in texts)
        if batch.ids is not None:
            self._ids.add(batch.ids, batch.place, untyped=batch.ids_are_untyped)
        elif texts is not None:
            self._ids.add(texts, batch.place)
        self._add_attributes(batch)
        if not self.count:
            self._account.first = shortened(as_list(batch.take(np.arange(1)).items)[0])
        self._starts += (sequences.starts[1:] + len(self._tokens) // 4).data
        self._tokens += sequences.values.data
        self.count += len(batch.items)

    def _with_aliases(self, batch: Batch) -> Batch:
        """Follow each row with a copy for each of its other names."""
        if not batch.aliases:
            raise InputError(f"{batch.place(0)}: there are no columns for --aliases")
        separator, names = self._options.list_separator, []
        for item, *cells in zip(as_list(batch.items), *map(as_list, batch.aliases), strict=True):
            names.append([item, *(n for cell in cells for n in names_in_cell(cell, separator))])
        if batch.ids is None:
            batch = replace(batch, ids=[str(own[0]) for own in names])
        owners = np.repeat(np.arange(len(names)), list(map(len, names)))
        self._account.added += len(owners) - len(names)
        return replace(batch.take(owners), items=list(chain.from_iterable(names)))

    def _add_attributes(self, batch: Batch) -> None:
        if (wanted := self._options.attributes) and not batch.attributes:
            raise MissingColumns(f"{batch.place(0)}: there are no columns for --attribute", wanted)
        self._delimiter = batch.delimiter
        for name, cells in batch.attributes.items():
            if batch.delimiter or isinstance(cells, Ragged):
                cells = [cell or None for cell in as_list(cells)]
            elif batch.is_json and ABSENT in as_list(cells):
                rows = (row for row, cell in enumerate(as_list(cells)) if cell is ABSENT)
                self._absent.setdefault(name, []).extend(self.count + row for row in rows)
                cells = [None if cell is ABSENT else cell for cell in as_list(cells)]
            self._attributes.setdefault(name, []).append(as_attribute(name, cells, batch.place))

    def _without_empty(self, batch: Batch, as_written: Cells | None = None) -> Batch:
        if (empty := empty_rows(batch.items)) and not self._options.skip_empty:
            shown = "" if as_written is None else f" ({as_list(as_written)[empty[0]]!r:.60})"
            where = batch.place(empty[0])
            raise InputError(f"{where}: the item is empty{shown}. --skip-empty leaves it out")
        return self._without(batch, empty)

    def _without(self, batch: Batch, rows: list[int], reason: str | None = None) -> Batch:
        """Drop some rows. Those with a `reason` had an item, which the account shows."""
        if not rows:
            return batch
        dropped = batch.take(np.array(rows))
        self._dropped += dropped.numbers.tolist()
        if reason is None:
            self._account.skipped += len(rows)
        else:
            self._account.leave_out(as_list(dropped.items), reason)
        return batch.take(np.delete(np.arange(len(batch.items)), rows))

    def take(self, path: Path, encoder: Encoder | None, types: AttributeTypes) -> Catalog:
        """Join the batches. Each part is freed as soon as it has been copied."""
        is_numbered, attributes = not self._ids.parts, {}
        if is_numbered and (self._dropped or self._options.id_type == "text"):
            self._ids.add(np.delete(np.arange(self.count + len(self._dropped)), self._dropped), str)
        if (ids := self._ids.take()) is not None and self._has_id_column:
            self._account.first += f" with id {shortened(ids.tolist(np.arange(1))[0])}"
        for name in [*self._attributes]:
            joined = Attribute.join(name, self._attributes.pop(name))
            attributes[name] = types.typed(name, joined, self._delimiter)
        absent = {name: np.isin(np.arange(self.count), n) for name, n in self._absent.items()}
        if (spellings := len(self._options.prefix)) > 1:
            owners = np.repeat(np.arange(self.count), spellings)
            ids = as_ids(owners) if ids is None else ids.select(owners)
            attributes = {name: column.select(owners) for name, column in attributes.items()}
            absent = {name: mask[owners] for name, mask in absent.items()}
            self._account.added += len(owners) - self.count
        rows = Ragged(np.frombuffer(self._tokens, np.int32), np.frombuffer(self._starts, np.int64))
        options = replace(self._options, kind=self.converter.kind)
        name, extension = encoder.name if encoder else "", plain_name(path).suffix.lower()
        record = Record(options, name, extension, types.notations, is_numbered)
        has_ids = self._has_id_column
        return Catalog(rows, ids, attributes, encoder, self._account, record, has_ids, absent)
