"""Reads a catalog a batch at a time, keeping only flat arrays."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gen_plugins.catalog.attribute_cells import typed
from gen_plugins.catalog.batch import Batch, Cells, as_list
from gen_plugins.catalog.item_ids import pack_ids, with_type
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.readers import batches
from gen_plugins.catalog.tokens import Converter
from gen_plugins.errors import InputError
from gen_plugins.progress import Report
from gen_plugins.rows.arrays import Array, Ragged
from gen_plugins.rows.attributes import Attribute, Attributes, as_attribute
from gen_plugins.rows.encoder import Encoder
from gen_plugins.rows.ids import Ids, as_ids
from gen_plugins.rows.sequences import row_number


@dataclass(frozen=True)
class Catalog:
    """The rows of a file, and what was noticed while they were read."""

    sequences: Ragged
    ids: Ids | None
    encoder: Encoder | None  # Of the tokenizer that the rows were checked against.
    skipped: int
    unknown: int  # Of the skipped, those with a character that the tokenizer lacks.
    multiline: int  # Texts with a line break, which stray quotes make of whole rows.
    first: str  # The first item and its id, to show how the file was read.
    attributes: Attributes
    is_numbered: bool  # The ids are row numbers.

    @property
    def unknown_rows(self) -> str:
        return f"{self.unknown:,} of the rows, for a character that the tokenizer lacks"


def read_catalog(
    path: Path, tokenizer: Any, options: Options, report: Report, kept_as_text: Collection[str] = ()
) -> Catalog:
    """The attributes `kept_as_text` are not read as numbers, whatever they look like."""
    stream = batches(path, options)
    if tokenizer is None and options.revision is not None:
        raise InputError("--revision is that of --tokenizer, which is not given")
    encoder = None if tokenizer is None else Encoder.of(tokenizer, options.revision)
    rows = _Rows(Converter(options, encoder))
    for batch in stream:
        rows.add(batch)
        report(f"Reading: {rows.count:,} items", batch.done)
    if not rows.count:
        left = ""
        if rows.unknown:
            left = f" once {rows.unknown:,} rows with unknown characters are left out"
        raise InputError(f"{path}: the catalog is empty{left}, and a trie needs at least one item")
    is_numbered = not rows.has_ids
    sequences, ids = rows.take_sequences(), rows.take_ids()
    return Catalog(
        sequences,
        ids,
        encoder,
        rows.skipped,
        rows.unknown,
        rows.multiline,
        rows.first,
        rows.take_attributes(kept_as_text),
        is_numbered,
    )


class _Rows:
    def __init__(self, converter: Converter) -> None:
        self.converter = converter
        self.count = self.skipped = self.unknown = self.multiline = 0
        self.first = ""
        # A bytearray grows in place, where joining the batches would hold the tokens twice.
        self._tokens, self._starts = bytearray(), bytearray(8)
        self._ids: list[Ids] = []
        self._ids_are_untyped = False
        self._attributes: dict[str, list[Attribute]] = {}
        self._delimiter: str | None = None
        self._without_item: list[int] = []  # These rows keep their numbers.
        self._numbers: Array = np.empty(0, np.int64)  # Of the rows that the batch has left.

    @property
    def has_ids(self) -> bool:
        return bool(self._ids)

    def add(self, batch: Batch) -> None:
        self.skipped += batch.skipped
        self._numbers = np.arange(len(batch.items)) + self.count + len(self._without_item)
        if not len((batch := self._without_empty(batch)).items):
            return
        cells, parsed = batch.items, self.converter.parse(batch.items, batch.place)
        if self.converter.kind != "text":
            batch = self._without_empty(replace(batch, items=parsed), cells)
        if not len(batch.items):
            return
        sequences, texts, unknown = self.converter.convert(batch.items, batch.place)
        self.unknown += len(unknown)
        if not len((batch := self._without(batch, unknown.tolist())).items):
            return
        if texts and "\n" in "".join(texts):
            self.multiline += sum("\n" in text for text in texts)
        id_type = self.converter.options.id_type
        if batch.ids is not None:
            ids = pack_ids(batch.ids, id_type, batch.place, untyped=batch.ids_are_untyped)
            self._ids.append(with_type(ids, id_type, batch.place))
            self._ids_are_untyped = batch.ids_are_untyped
        elif texts is not None:
            self._ids.append(with_type(as_ids(texts), id_type, batch.place))
        self._add_attributes(batch)
        if not self.count:
            self.first = _shortened(repr(as_list(batch.items)[0]))
            if batch.ids is not None:
                self.first += f" with id {_shortened(repr(self._ids[0].tolist(np.arange(1))[0]))}"
        self._starts += (sequences.starts[1:] + len(self._tokens) // 4).data
        self._tokens += sequences.values.data
        self.count += len(sequences)

    def _add_attributes(self, batch: Batch) -> None:
        if self.converter.options.attributes and not batch.attributes:
            raise InputError(f"{batch.place(0)}: there are no columns for --attribute")
        self._delimiter = batch.delimiter
        for name, cells in batch.attributes.items():
            if batch.delimiter or isinstance(cells, Ragged):
                cells = [cell or None for cell in as_list(cells)]
            self._attributes.setdefault(name, []).append(as_attribute(name, cells, batch.place))

    def _without_empty(self, batch: Batch, as_written: Cells | None = None) -> Batch:
        if (empty := _empty_rows(batch.items)) and not self.converter.options.skip_empty:
            shown = "" if as_written is None else f" ({as_list(as_written)[empty[0]]!r:.60})"
            raise InputError(
                f"{batch.place(empty[0])}: the item is empty{shown}. "
                "--skip-empty leaves such rows out"
            )
        return self._without(batch, empty)

    def _without(self, batch: Batch, rows: list[int]) -> Batch:
        if not rows:
            return batch
        self._without_item += self._numbers[rows].tolist()
        self._numbers = np.delete(self._numbers, rows)
        self.skipped += len(rows)
        return batch.take(np.delete(np.arange(len(batch.items)), rows))

    def take_sequences(self) -> Ragged:
        tokens, starts = self._tokens, self._starts
        del self._tokens, self._starts
        return Ragged(np.frombuffer(tokens, np.int32), np.frombuffer(starts, np.int64))

    def take_ids(self) -> Ids | None:
        parts, self._ids = self._ids, []
        if parts:
            ids = Ids.join(parts)
            return replace(ids, integers=None) if self._ids_are_untyped else ids
        id_type = self.converter.options.id_type
        if self._without_item or id_type == "text":
            numbers = np.arange(self.count + len(self._without_item))
            return with_type(Ids(np.delete(numbers, self._without_item)), id_type, row_number)
        return None

    def take_attributes(self, kept_as_text: Collection[str]) -> Attributes:
        columns = {
            name: Attribute.join(name, self._attributes.pop(name)) for name in [*self._attributes]
        }
        for name in columns.keys() - kept_as_text if self._delimiter else ():
            columns[name] = typed(
                name, columns[name], self.converter.options.decimal, self._delimiter
            )
        return columns


def _shortened(text: str) -> str:
    return text if len(text) <= 50 else f"{text[:37]}...{text[-10:]}"


def _empty_rows(items: Cells) -> list[int]:
    if isinstance(items, Ragged):
        return np.flatnonzero(items.lengths == 0).tolist()
    if isinstance(items, np.ndarray):
        return np.flatnonzero(items != items).tolist() if items.ndim == 1 else []
    kinds = set(map(type, items))
    if kinds in ({str}, {list}) and all(map(str.strip, items) if str in kinds else items):
        return []
    stripped = (item.strip() if isinstance(item, str) else item for item in items)
    return [row for row, item in enumerate(stripped) if item in (None, "", [], ()) or item != item]
