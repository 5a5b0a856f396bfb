"""The public face of a catalog."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gen_plugins.catalog.collect import Catalog, read_catalog
from gen_plugins.catalog.options import Column, IdType, Kind, Options
from gen_plugins.catalog.record import Record, check_spelled_alike
from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.progress import Report, progress_bar
from gen_plugins.rows.arrays import Array, Ragged
from gen_plugins.rows.attributes import Attribute, Attributes, as_attributes
from gen_plugins.rows.encoder import Encoder
from gen_plugins.rows.fingerprint import merged
from gen_plugins.rows.ids import Ids, ItemId, as_ids
from gen_plugins.rows.sequences import as_sequences
from gen_plugins.trie.build import build
from gen_plugins.trie.file import Contents, read_trie, write_trie
from gen_plugins.trie.nodes import End
from gen_plugins.trie.view import View
from gen_plugins.trie.where import parse

_ITEMS_AT_ONCE = 4096


class Trie:
    """An immutable catalog of token sequences, safe to share between threads.

    Make one with `from_sequences`, `from_strings`, `from_catalog` or `load`. `len(trie)` counts
    the distinct sequences, and `tokens in trie` tells whether some item has exactly those tokens.

    Examples:
        >>> trie = Trie.from_sequences([[7, 8], [7, 9]])
        >>> len(trie), [7, 8] in trie, [7] in trie
        (2, True, False)
    """

    __slots__ = ("_view",)

    _view: View

    def __init__(self) -> None:
        raise InputTypeError("make a Trie with from_sequences, from_strings, from_catalog or load")

    @classmethod
    def from_sequences(
        cls,
        sequences: Any,
        *,
        item_ids: Iterable[ItemId] | None = None,
        tokenizer: Any = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> "Trie":
        """Builds a trie from token ids.

        Args:
            sequences: Lists of token ids, or an array [items, tokens]. In any order, without EOS.
            item_ids: An integer or a string for each row. They default to row numbers.
            tokenizer: If given, the tokens are checked against it, and the trie remembers it.
            attributes: For each name, a column with a value for each row, for `where` and `boost`.

        Returns:
            The trie.

        Raises:
            ValueError: The catalog or a row is empty, a token is out of range, or lengths differ.
            TypeError: A token, an id or an attribute has the wrong type.

        Examples:
            >>> Trie.from_sequences([[7, 8], [7, 9]], item_ids=["drill", "saw"]).lookup([7, 9])
            ['saw']
        """
        rows = as_sequences(sequences)
        encoder = None if tokenizer is None else Encoder.of(tokenizer)
        if encoder is not None:
            encoder.check(rows)
        ids = None if item_ids is None else as_ids(item_ids)
        columns, record = as_attributes(attributes, len(rows)), Record(numbered=ids is None)
        return assemble(rows, ids, encoder, columns, record=record)

    @classmethod
    def from_strings(
        cls,
        strings: Iterable[str],
        tokenizer: Any,
        *,
        item_ids: Iterable[ItemId] | None = None,
        prefix: str | Sequence[str] = "",
        suffix: str = "",
        mid_text: bool = False,
        attributes: Mapping[str, Any] | None = None,
    ) -> "Trie":
        """Builds a trie from the tokens of `prefix + string + suffix`, for each string.

        Args:
            strings: The text of each item.
            tokenizer: The model's tokenizer, or its name or path.
            item_ids: An integer or a string for each row. They default to the strings.
            prefix: Text before each item, such as the space that follows a prompt. With a
                list, each item has each spelling: `["", " "]` suits both chats and raw prompts.
            suffix: Text after each item, such as a newline for a model that ends its lines.
            mid_text: Leave out the space that a tokenizer such as Llama 2's puts before a text.
                A prefix does so too.
            attributes: For each name, a column with a value for each row, for `where` and `boost`.

        Returns:
            The trie.

        Raises:
            ValueError: The catalog is empty, a string cannot be tokenized, or lengths differ.
            TypeError: `strings` is not a list of strings.

        Examples:
            >>> list(Trie.from_strings(["Paris"], "openai-community/gpt2", prefix=" ").items())
            [('Paris', [6342])]
        """
        if isinstance(strings, Mapping):
            raise InputTypeError(
                "strings is a mapping: give its texts as strings, and its ids as item_ids"
            )
        if isinstance(strings, str | bytes) or not isinstance(strings, Iterable):
            raise InputTypeError(f"strings must be a list of strings, not {strings!r:.60}")
        texts, encoder = list(strings), Encoder.of(tokenizer)
        prefixes: Any = prefix if isinstance(prefix, list | tuple) and prefix else [prefix]
        rest: dict[str, Any] = {"suffix": suffix, "mid_text": bool(mid_text)}
        spellings = [encoder.encode(texts, prefix=own, **rest) for own in prefixes]
        for rows in spellings:
            encoder.check(rows)
        ids = as_ids(texts if item_ids is None else item_ids)
        columns = as_attributes(attributes, len(texts))
        if len(spellings) > 1 and len(ids) == len(texts):  # `assemble` refuses other counts of ids.
            rows = Ragged.interleave(spellings)
            owners = np.arange(len(texts)).repeat(len(spellings))
            ids = ids.select(owners)
            columns = {name: column.select(owners) for name, column in columns.items()}
        text_end = End.of_text(encoder.marks, has_suffix=bool(suffix))
        record = Record(Options(kind="text", prefix=prefixes, **rest), encoder.name)
        return assemble(rows, ids, encoder, columns, text_end=text_end, record=record)

    @classmethod
    def from_catalog(
        cls,
        path: str | os.PathLike[str],
        *,
        tokenizer: Any = None,
        revision: str | None = None,
        format: str | None = None,
        column: Column | Sequence[Column] = (),
        id_column: Column | None = None,
        id_type: IdType | None = None,
        attribute: Column | Sequence[Column] = (),
        aliases: Column | Sequence[Column] = (),
        date_format: str | None = None,
        decimal: str | None = None,
        list_separator: str | None = None,
        header: bool | None = None,
        delimiter: str | None = None,
        escape: bool | None = None,
        comment: str | None = None,
        encoding: str | None = None,
        transpose: bool | None = None,
        skip_empty: bool = False,
        skip_unknown: bool = False,
        kind: Kind | None = None,
        padding: int | str | None = None,
        template: str | Sequence[str] = (),
        offsets: Sequence[int] = (),
        prefix: str | Sequence[str] = "",
        suffix: str = "",
        mid_text: bool = False,
        prefix_ids: Sequence[int] = (),
        suffix_ids: Sequence[int] = (),
        progress: bool = False,
    ) -> "Trie":
        """Builds a trie from a catalog file.

        What is left as None is found from the file, or the error names the option to set.

        Args:
            path: A file of text, CSV, Parquet, Arrow, JSON or arrays, or a folder of Parquet parts.
            tokenizer: The model's tokenizer, or its name or path. Token ids need none.
            revision: The revision on the Hub, if `tokenizer` is a name.
            format: The reader, where the extension does not name it.
            column: The items' column, by name or by number from 1. A list has one for each level.
            id_column: The column of ids. They default to an item's text, or else its row number.
            id_type: "int" or "text", so that one new id cannot change the type of all.
            attribute: The columns to keep as attributes, for `where` and `boost`.
            aliases: The columns with more names for a row's id: lists, or a name on each line.
            date_format: How dates are written, such as "%d/%m/%Y". "" keeps them as text.
            decimal: "." or ",": the decimal mark of a table's numbers.
            list_separator: What stands between the entries of an attribute, such as "|".
            header: Whether a table has a header. In a text file, True skips the first line.
            delimiter: What separates a table's cells: one character, or several.
            escape: Whether a backslash escapes a quote inside a quoted cell, as Spark writes.
            comment: Lines that start with this are left out.
            encoding: For text that is not UTF-8 or UTF-16.
            transpose: Whether an array is levels x items, or the keys of a JSON object are columns.
            skip_empty: Leave out the rows that have no item or no id, and do not refuse them.
            skip_unknown: Leave out the items with a character that the tokenizer lacks, and warn.
            kind: Whether the items are "text", whole "tokens" such as `<a_3>`, or token "ids".
            padding: The number or token that fills up shorter items, such as -1 or "nan".
            template: The token of a raw code, such as `<s_{level}_{code}>`, or one for each level.
            offsets: What to add to the raw codes of each level to get token ids.
            prefix: Text before each item, or a list of spellings. Around tokens or codes, each
                `<token>` in it is looked up.
            suffix: Text after each item, read as `prefix` is.
            mid_text: Leave out the space that a tokenizer such as Llama 2's puts before a text.
            prefix_ids: Token ids before the prefix.
            suffix_ids: Token ids after the suffix.
            progress: Show a bar on standard error.

        Returns:
            The trie.

        Raises:
            OSError: The file cannot be read.
            ValueError: A row or an option is wrong, or the file can be read in two ways.
            TypeError: An option has the wrong type.
            ImportError: The format needs an extra that is not installed.

        Examples:
            >>> from pathlib import Path
            >>> _ = Path("cities.txt").write_text("Paris\\nRome\\n")
            >>> Trie.from_catalog("cities.txt", tokenizer="openai-community/gpt2").lookup([40313])
            ['Paris']
        """
        options = Options.among(locals())
        with progress_bar(shown=progress) as report:
            catalog = read_catalog(as_path(path), tokenizer, options, report)
            left_out = map("left out {}".format, catalog.account.left_out)
            for message in filter(None, [catalog.account.doubt, *left_out]):
                warnings.warn(f"{path}: {message}", stacklevel=2)
            return build_trie(catalog, report)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, mmap: bool = False) -> "Trie":
        """Reads and checks a saved trie.

        Args:
            path: A file that `save` or `gen-plugins build` wrote.
            mmap: Map the file, so that processes share one copy. Overwriting it in place then
                kills them; `save` replaces it safely.

        Returns:
            The trie.

        Raises:
            OSError: The file cannot be read.
            ValueError: It is not a trie file, is damaged, or has a newer format.

        Examples:
            >>> Trie.from_sequences([[7, 8]]).save("shop.trie")
            >>> Trie.load("shop.trie")
            <Trie of 1 sequences, up to 2 tokens long>
        """
        return from_contents(read_trie(as_path(path), mapped=mmap))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the trie, or if it is filtered, the items that remain.

        Args:
            path: Where to write. Until the new file is whole, it keeps the old one.

        Raises:
            OSError: The file cannot be written.

        Examples:
            >>> Trie.from_sequences([[7, 8]]).save("shop.trie")
        """
        write_trie(as_path(path), self._view.compact())

    def __len__(self) -> int:
        """The number of distinct sequences."""
        return self._view.contents.nodes.end_count

    def __contains__(self, tokens: Iterable[int]) -> bool:
        return self._view.contents.nodes.walker.is_end(self._walk(tokens))

    def __repr__(self) -> str:
        return f"<Trie of {len(self):,} sequences, up to {self.max_length} tokens long>"

    def __reduce__(self) -> tuple[Any, ...]:
        return from_view, (self._view,)

    @property
    def max_length(self) -> int:
        """The number of tokens in the longest item, without EOS.

        Examples:
            >>> Trie.from_sequences([[7], [7, 8, 9]]).max_length
            3
        """
        return self._view.contents.nodes.depth

    def next_tokens(self, prefix: Iterable[int]) -> list[int]:
        """Finds the tokens that may follow the start of an item.

        Args:
            prefix: The token ids so far.

        Returns:
            The token ids, sorted, and never EOS. None follow a prefix that no item has.

        Raises:
            TypeError: `prefix` is not a list of token ids.

        Examples:
            >>> Trie.from_sequences([[7, 8], [7, 9]]).next_tokens([7])
            [8, 9]
        """
        return self._view.contents.nodes.walker.next_tokens(self._walk(prefix)).tolist()

    def lookup(self, tokens: Iterable[int]) -> list[ItemId]:
        """Finds the items that have a sequence.

        Args:
            tokens: The token ids of a whole item, without EOS.

        Returns:
            The id of every item with this sequence, in catalog order. The list may be empty.

        Raises:
            TypeError: `tokens` is not a list of token ids.

        Examples:
            >>> Trie.from_sequences([[7], [8], [7]], item_ids=["a", "b", "c"]).lookup([7])
            ['a', 'c']
        """
        return self._view.items_at(np.array([self._walk(tokens)]))[0]

    def items(self) -> Iterator[tuple[ItemId, list[int]]]:
        """Iterates over the catalog.

        Returns:
            An iterator of the id and the tokens of each item, in catalog order.

        Examples:
            >>> list(Trie.from_sequences([[7, 8], [5]]).items())
            [(0, [7, 8]), (1, [5])]
        """
        nodes, items = self._view.contents[:2]
        for first in range(0, len(items), _ITEMS_AT_ONCE):
            some = np.arange(first, min(first + _ITEMS_AT_ONCE, len(items)))
            some = some[self._view.selection.shows(some)]
            sequences = nodes.sequences(items.nodes[some]).tolist()
            yield from zip(items.id_list(some), sequences, strict=True)

    def sequences(self, item_id: ItemId) -> list[list[int]]:
        """Finds the sequences that an id has.

        Args:
            item_id: The id.

        Returns:
            The tokens of every item with this id, in catalog order. An unknown id has none.

        Raises:
            TypeError: `item_id` is neither an integer nor a string.

        Examples:
            >>> Trie.from_sequences([[7, 8], [5]], item_ids=["saw", "saw"]).sequences("saw")
            [[7, 8], [5]]
        """
        nodes, items = self._view.contents[:2]
        named = self._view.named(as_ids([item_id], "item_id"))
        return nodes.sequences(items.nodes[named]).tolist()

    def filter(
        self,
        *,
        include: Iterable[ItemId] | None = None,
        exclude: Iterable[ItemId] | None = None,
        where: Mapping[str, Any] | None = None,
        strict: bool = False,
    ) -> "Trie":
        """Narrows the trie to some of its items, without rebuilding it.

        A list of ids costs time in proportion to its length. A `where` goes over the catalog once,
        and is then cached.

        Args:
            include: Keep only the items with these ids.
            exclude: Drop the items with these ids.
            where: Keep only the items whose attributes match this MongoDB-style filter.
            strict: Refuse an id that the trie lacks, rather than ignore it.

        Returns:
            The trie of the items that pass all three.

        Raises:
            ValueError: No item is left, or an attribute, an operator or a strict id is unknown.
            TypeError: An id, or a value in `where`, has the wrong type.

        Examples:
            >>> trie = Trie.from_sequences([[5], [6], [7]], attributes={"price": [9, 25, 89]})
            >>> list(trie.filter(where={"price": {"$lt": 50}}, exclude=[0]).items())
            [(1, [6])]
        """
        view, given = self._view, {"include": include, "exclude": exclude}
        lists = {name: as_ids(ids, name) for name, ids in given.items() if ids is not None}
        for name, ids in lists.items() if strict else ():
            view.check_known(ids, name)
        if where is not None and (parsed := parse(where, view.contents.items.attributes)):
            view = view.where(parsed)
        named = {name: view.named(ids) for name, ids in lists.items()}
        if "include" in named:
            view = view.only(np.setdiff1d(named["include"], named.get("exclude", ()), True))
        elif "exclude" in named:
            view = view.without(named["exclude"])
        return self if view is self._view else from_view(view)

    def merge(self, other: "Trie", *, tokenizer: Any = None) -> "Trie":
        """Makes a new trie of these items and then those of another.

        Args:
            other: Its items replace any that have their ids. Such an id keeps the attributes
                that `other` lacks.
            tokenizer: Needed only to compare a file of an earlier release with another.

        Returns:
            The merged trie.

        Raises:
            ValueError: The two differ in tokenizer or in spelling, or `other` was given no ids.
            TypeError: `other` is no trie, or an attribute has another type in it.

        Examples:
            >>> old = Trie.from_sequences([[5], [6]], item_ids=["rake", "saw"])
            >>> list(old.merge(Trie.from_sequences([[7]], item_ids=["saw"])).items())
            [('rake', [5]), ('saw', [7])]
        """
        new = view_of(other).compact()
        ids = new.items.ids_of(np.arange(len(new.items)))
        own, theirs = record_of(self), record_of(other)
        is_numbered = new.items.ids is None if theirs is None else theirs.numbered
        if is_numbered and (new.items.ids is None or len(self._view.named(ids))):
            raise InputError(
                "the other trie's ids are its row numbers, which would replace the first items of "
                "this one. Build it with item_ids, or with id_column"
            )
        if own and theirs:
            check_spelled_alike(own.options, theirs.options, "the other's")
        columns = with_kept_attributes(self._view, ids, new.items.attributes, {})
        spell = None if tokenizer is None else Encoder.of(tokenizer).spell
        fingerprint = merged(self._view.contents.fingerprint, new.fingerprint, spell=spell)
        nodes, items = self._view.merged(new.nodes, replace(new.items, attributes=columns))
        is_alike = new.end.is_text and new.end == self._view.contents.end
        end = new.end if is_alike else End.by_lengths(nodes)
        return from_contents(Contents(nodes, items, fingerprint, end, self._view.contents.record))

    def _walk(self, tokens: Any) -> int:
        try:
            listed = tokens.tolist() if hasattr(tokens, "tolist") else tokens
            return self._view.contents.nodes.walker.walk(listed)
        except (AttributeError, TypeError):
            raise InputTypeError(f"expected a list of token ids, not {tokens!r:.60}") from None


# The rest is for this package's own modules. As functions, they stay off the public class.


def from_view(view: View) -> Trie:
    trie = object.__new__(Trie)
    trie._view = view
    return trie


def from_contents(contents: Contents, vocabulary: Array | None = None) -> Trie:
    """Wraps finished arrays. `vocabulary` is that of the catalog they were filtered from."""
    vocabulary = contents.nodes.vocabulary if vocabulary is None else vocabulary
    return from_view(View(contents, vocabulary))


def assemble(
    sequences: Ragged,
    ids: Ids | None,
    encoder: Encoder | None,
    attributes: Attributes | None = None,
    *,
    text_end: End | None = None,
    record: Record | None = None,
) -> Trie:
    """Builds the trie of sequences that have passed `as_sequences` and `encoder.check`."""
    nodes, items = build(sequences, ids, attributes or {})
    fingerprint = None if encoder is None else encoder.fingerprint(nodes.vocabulary)
    end, stored = text_end or End.by_lengths(nodes), record.as_json() if record else ""
    return from_contents(Contents(nodes, items, fingerprint, end, stored))


def build_trie(catalog: Catalog, report: Report) -> Trie:
    report(f"Building the trie of {len(catalog.sequences):,} items", None)
    record, encoder, end = catalog.record, catalog.encoder, None
    if encoder is not None and (options := record.options).kind == "text":
        end = End.of_text(encoder.marks, has_suffix=bool(options.suffix or options.suffix_ids))
    parts = catalog.sequences, catalog.ids, encoder, catalog.attributes
    return assemble(*parts, text_end=end, record=record)


def with_kept_attributes(
    old: View, ids: Ids, columns: Attributes, absent: Mapping[str, Array]
) -> Attributes:
    """The attributes of an update's rows, with what they leave out taken from the same id in `old`.

    They leave out each column that they lack, and the rows that `absent` (bool [rows]) marks.
    """
    found, rows = old.find(ids)
    is_replaced, columns = found.lengths[rows] > 0, dict(columns)
    for name, stored in old.contents.items.attributes.items():
        if (kept := np.flatnonzero(is_replaced & absent.get(name, name not in columns))).size:
            values = stored.select(found.values[found.starts[rows[kept]]]).with_few_words()
            order = np.arange(len(ids))
            order[kept] = len(ids) + np.arange(len(kept))
            own = columns.get(name, Attribute.of_nulls(len(ids)))
            columns[name] = Attribute.join(name, [own, values]).select(order)
    return columns


def record_of(trie: Trie) -> Record | None:
    """How the trie was built. None for a file of a release that did not record that."""
    return Record.from_json(trie._view.contents.record)


def as_trie(given: object) -> Trie:
    if not isinstance(given, Trie):
        raise InputTypeError(f"expected a Trie, not {given!r:.60}")
    return given


def view_of(trie: object) -> View:
    return as_trie(trie)._view


def contents_of(trie: object) -> Contents:
    """The arrays. They are for this package and the kernels: all others use a `Walk`."""
    return as_trie(trie)._view.contents


def catalog_tokens(trie: Trie) -> Array:
    """The distinct tokens of the catalog before any filter, sorted."""
    return trie._view.vocabulary


def item_count(trie: Trie) -> int:
    """The number of items that the trie shows. Items that share a sequence each count."""
    return trie._view.count


def knows_its_tokenizer(trie: Trie) -> bool:
    return trie._view.contents.fingerprint is not None


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(f"expected a path, not {path!r:.60}")
    if "\0" in str(path):
        raise InputError(f"{path!r} is not a valid path")
    return Path(path)
