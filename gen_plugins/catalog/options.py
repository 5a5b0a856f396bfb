"""The options of a build, checked before any file is read."""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.rows.ids import INTEGER
from gen_plugins.rows.limits import MAX_TOKEN_ID

Kind = Literal["text", "tokens", "ids"]
IdType = Literal["int", "text"]
Column = str | int

# For each annotation of an option: the types that it accepts, and what an error calls them.
_SCALARS: dict[Any, tuple[Any, str]] = {
    str: (str, "a string"),
    **dict.fromkeys((str | None, Kind | None, IdType | None), (str | None, "a string")),
    **dict.fromkeys((bool, bool | None), (bool | None, "True or False")),
    Column | None: (Column | None, "a string or an integer"),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `Trie.from_catalog`, which describes each.

    Those that may be repeated are lists once the object is made.
    """

    format: str | None = None
    column: Column | Sequence[Column] = ()
    id_column: Column | None = None
    id_type: IdType | None = None
    attribute: Column | Sequence[Column] = ()
    aliases: Column | Sequence[Column] = ()
    date_format: str | None = None
    decimal: str | None = None
    list_separator: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    escape: bool | None = None
    comment: str | None = None
    encoding: str | None = None
    transpose: bool | None = None
    skip_empty: bool = False
    skip_unknown: bool = False
    revision: str | None = None
    kind: Kind | None = None
    padding: int | str | None = None
    template: str | Sequence[str] = ()
    offsets: Sequence[int] = ()
    prefix: str | Sequence[str] = ""
    suffix: str = ""
    mid_text: bool = False
    prefix_ids: Sequence[int] = ()
    suffix_ids: Sequence[int] = ()

    @staticmethod
    def among(arguments: Mapping[str, Any]) -> "Options":
        """Pick the options out of a function's arguments."""
        return Options(**{field.name: arguments[field.name] for field in fields(Options)})

    def __post_init__(self) -> None:
        for field in fields(self):
            if described := _SCALARS.get(field.type):
                _expect(field.name, getattr(self, field.name), described)
        for name in ("offsets", "prefix_ids", "suffix_ids"):
            numbers = _listed(getattr(self, name))
            if not all(type(number) is int for number in numbers):
                raise InputTypeError(f"{name} must be a list of integers, not {numbers!r:.60}")
            low = -MAX_TOKEN_ID if name == "offsets" else 0
            if not all(low <= number <= MAX_TOKEN_ID for number in numbers):
                raise InputError(f"{flag(name)} must be from {low} to {MAX_TOKEN_ID}")
            object.__setattr__(self, name, numbers)
        for name in ("column", "attribute", "aliases", "template", "prefix"):
            kind = str if name in ("template", "prefix") else Column | None
            for entry in (entries := _listed(getattr(self, name))):
                _expect(name, entry, _SCALARS[kind])
            object.__setattr__(self, name, entries)
        object.__setattr__(self, "prefix", list(dict.fromkeys(self.prefix)) or [""])
        object.__setattr__(self, "aliases", [name for name in self.alias_columns if name != ""])
        if isinstance(self.padding, str) and INTEGER.fullmatch(self.padding):
            object.__setattr__(self, "padding", int(self.padding))
        self._check_values()

    def _check_values(self) -> None:
        if self.kind not in (None, *get_args(Kind)):
            raise InputError(f"--kind is text, tokens or ids, not {self.kind!r:.60}")
        if self.id_type not in (None, *get_args(IdType)):
            raise InputError(f"--id-type is int or text, not {self.id_type!r:.60}")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal is . or , and not {self.decimal!r:.60}")
        if self.comment is not None and not self.comment.strip():
            raise InputError("--comment is the text with which a comment starts, such as #")
        if isinstance(self.padding, int) and not -(2**63) <= self.padding < 2**64:
            raise InputError("--padding is an integer of up to 64 bits")
        if self.templates and self.offsets:
            raise InputError("codes become tokens by --template or by --offsets, not by both")
        has_codes = self.templates or self.offsets
        if has_codes and self.kind in ("text", "tokens"):
            raise InputError(f"--template and --offsets are for codes, not for --kind {self.kind}")
        object.__setattr__(self, "kind", "ids" if has_codes else self.kind)
        if self.delimiter == "" or set(self.delimiter or "") & set('"\r\n\0'):
            raise InputError(f"--delimiter is the text between cells, not {self.delimiter!r:.60}")
        if self.date_format and not re.search("%[YycxDG]", self.date_format):
            raise InputError("--date-format is a pattern of strptime with a year, such as %d/%m/%Y")
        if self.list_separator == "":
            raise InputError("--list-separator is the text between the entries of an --attribute")
        try:
            io.TextIOWrapper(io.BytesIO(), "utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise InputError(f"--encoding {self.encoding!r:.60} is not a text encoding") from None

    @property
    def columns(self) -> list[Column]:
        return _listed(self.column)

    @property
    def attributes(self) -> list[Column]:
        return _listed(self.attribute)

    @property
    def alias_columns(self) -> list[Column]:
        return _listed(self.aliases)

    @property
    def templates(self) -> list[str]:
        return _listed(self.template)

    @property
    def wanted(self) -> list[Column]:
        """Every column that was asked for."""
        return self.columns + _listed(self.id_column) + self.attributes + self.alias_columns


class RowOptions(Options):
    """Asks a reader for all of a file's columns. Each item of its batches is then a dict.

    `column` only helps to find a table's header. A bad line of JSON becomes an `InputError`
    among the items, and the other lines are still read.
    """


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _listed(given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, list | tuple | range):
        return list(given)
    return [] if given is None else [given]


def _expect(name: str, value: object, expected: tuple[Any, str]) -> None:
    if not isinstance(value, expected[0]):
        raise InputTypeError(f"{name} must be {expected[1]}, not {value!r:.60}")
