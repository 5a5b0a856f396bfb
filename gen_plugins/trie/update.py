"""`build --onto`: reads a file of changes as the trie's catalog was read, and merges it in."""

from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn, get_args

from gen_plugins.catalog.attribute_cells import AttributeTypes
from gen_plugins.catalog.batch import Account
from gen_plugins.catalog.collect import Catalog, read_catalog
from gen_plugins.catalog.columns import MissingColumns
from gen_plugins.catalog.options import IdType, Options
from gen_plugins.catalog.record import Record, as_flags, check_spelled_alike
from gen_plugins.catalog.source import EncodingError, plain_name
from gen_plugins.catalog.tokens import Converter
from gen_plugins.errors import InputError
from gen_plugins.progress import Report
from gen_plugins.rows.encoder import Encoder
from gen_plugins.trie.trie import (
    Trie,
    build_trie,
    contents_of,
    from_contents,
    record_of,
    view_of,
    with_kept_attributes,
)

# These describe a kind of file, so an update with another extension does not take them over.
_LAYOUT = ("format", "header", "delimiter", "escape", "comment", "transpose", "decimal", "encoding")
_SAMPLE_ITEMS = 100  # Of the trie, for the checks on how they were spelled.


def update(
    old: Trie, path: Path, tokenizer: str | None, given: dict[str, Any], report: Report
) -> tuple[Trie, Trie, Catalog]:
    """The merged trie, the trie of the changes alone, and the rows that were read.

    Args:
        given: The options that the user passed. The others are those of the first build.
    """
    record = record_of(old)
    built = record or Record()
    options = _inherited(old, built, path, given)
    check_spelled_alike(built.options, options, "the update would be")
    encoder = _encoder(built, options, tokenizer, given.get("revision"))
    rows = _read(old, path, encoder, options, built, given, report)
    _check_ids(old, path, rows, is_spelling_known=bool(built.options.kind))
    is_unrecorded = not built.options.kind and (not record or rows.record.options.kind == "text")
    if is_unrecorded:
        _ask_what_is_unknown(old, rows, given)
    assert rows.ids is not None
    columns = with_kept_attributes(view_of(old), rows.ids, rows.attributes, rows.absent)
    new = build_trie(replace(rows, attributes=columns), report)
    report("Merging", None)
    merged = old.merge(new, tokenizer=rows.encoder)
    kept = replace(rows.record if is_unrecorded else built, notations=rows.record.notations)
    if tokenizer is not None:
        named = replace(kept.options, revision=given.get("revision"))
        kept = replace(kept, options=named, tokenizer=rows.record.tokenizer)
    return from_contents(contents_of(merged)._replace(record=kept.as_json())), new, rows


def _inherited(old: Trie, built: Record, path: Path, given: dict[str, Any]) -> Options:
    own, items = dict(vars(built.options)), contents_of(old).items
    dropped = {"encoding", "revision"}  # See `_read` and `_encoder`.
    extension, format = plain_name(path).suffix.lower(), given.get("format")
    if extension != built.extension or format not in (None, own["format"]):
        has_no_columns = format in ("text", "id-text") or (extension == ".txt" and not format)
        dropped |= {*_LAYOUT, *(("column", "id_column") if has_no_columns else ())}
    if given.get("kind") in ("text", "tokens") or given.keys() & {"template", "offsets"}:
        dropped |= {"kind", "template", "offsets"}
    own = {name: value for name, value in own.items() if name not in dropped}
    own["id_type"] = items.id_type if items.id_type in get_args(IdType) else None
    attributes = [*given.get("attribute", ()), *own["attribute"], *items.attributes]
    own |= given | {"attribute": list(dict.fromkeys(attributes)), "revision": None}
    return Options(**own)


def _encoder(
    built: Record, options: Options, name: str | None, revision: str | None
) -> Encoder | None:
    if name is not None:
        return Encoder(name, revision)
    if revision is not None:
        raise InputError("--revision is that of --tokenizer, which is not given")
    needs_one = options.kind != "ids" or options.templates or any(options.prefix) or options.suffix
    if not (built.tokenizer and needs_one):
        return None
    try:
        return Encoder(built.tokenizer, built.options.revision)
    except InputError as error:
        raise InputError(f"{error}. The trie was built with it: name it with --tokenizer") from None


def _read(
    old: Trie,
    path: Path,
    encoder: Encoder | None,
    options: Options,
    built: Record,
    given: dict[str, Any],
    report: Report,
) -> Catalog:
    """Read the file, with those of the trie's attributes that it has."""
    kinds = {
        name: "date" if column.holds_dates else column.kind
        for name, column in contents_of(old).items.attributes.items()
    }
    while True:
        try:
            types = AttributeTypes(options, kinds, dict(built.notations))
            return read_catalog(path, encoder, options, report, types)
        except EncodingError:  # UTF-8 comes first, since any bytes would pass for cp1252.
            if options.encoding or not built.options.encoding:
                raise
            options = replace(options, encoding=built.options.encoding)
        except MissingColumns as error:
            missing = set(error.columns) - set(given.get("attribute", ()))
            if not missing & set(options.attributes):
                names = (name for name in ("column", "id_column", "aliases") if name not in given)
                taken = {name: value for name in names if (value := getattr(options, name))}
                note = f". The trie was built with {as_flags(taken)}" if taken else ""
                if missing & set(options.alias_columns):
                    note += ". With --aliases '', the updated items lose theirs"
                raise InputError(f"{error}{note}") from None
            present = [name for name in options.attributes if name not in missing]
            options = replace(options, attribute=present)


def _check_ids(old: Trie, path: Path, rows: Catalog, *, is_spelling_known: bool) -> None:
    """Rows with no ids can update only a trie whose ids are its items' texts."""
    if rows.record.numbered:
        raise InputError(
            f"{path} has no ids, so its row numbers would replace the first items of the trie. "
            "Name a column of ids with --id-column"
        )
    if not rows.has_ids:
        spell = Converter(rows.record.options, rows.encoder, Account()).spellings_of
        sample = list(islice(old.items(), _SAMPLE_ITEMS))
        if not any(tokens in spell(str(name)) for name, tokens in sample):
            spelling = "" if is_spelling_known else ", or pass the trie's --prefix and --suffix"
            raise InputError(
                f"{path} has no ids, so each item's text would be its id, but the trie's item "
                f"{sample[0][0]!r:.60} is not spelled as its id. Name a column of ids with "
                f"--id-column{spelling}"
            )


def _ask_what_is_unknown(old: Trie, rows: Catalog, given: dict[str, Any]) -> None:
    """Ask for the flags that a trie with no record may have had. The answers are then recorded."""

    def ask(question: str) -> NoReturn:
        raise InputError(f"the trie does not record how it was built. {question}")

    kind = rows.record.options.kind
    if kind == "ids" and not given.keys() & {"kind", "offsets", "template"}:
        ask("Pass its --offsets or --template, or --kind ids if these are token ids")
    if kind != "text" or rows.has_ids:  # Otherwise `_check_ids` has confirmed the spelling.
        if kind == "text" and not given.keys() & {"prefix", "prefix_ids", "mid_text"}:
            ask("Pass its --prefix and any --suffix or --mid-text, or --prefix '' for none")
        before = [tokens for _, tokens in islice(old.items(), _SAMPLE_ITEMS)]
        after = rows.sequences.values[: rows.sequences.starts[1]].tolist()
        for name, at in ("prefix", 0), ("suffix", -1):
            shared = {tokens[at] for tokens in before}
            is_asked = not given.keys() & {name, f"{name}_ids"} and min(map(len, before)) > 1
            if is_asked and len(shared) == 1 and after[at] not in shared:
                ask(
                    f"Its items share a token that the new ones lack. Pass its --{name} or "
                    f"--{name}-ids, or --{name} '' for none"
                )
    for name, column in contents_of(old).items.attributes.items():
        is_unsplit = name in rows.attributes and rows.attributes[name].kind == "string"
        if column.kind == "strings" and is_unsplit and "list_separator" not in given:
            ask(f"Its attribute {name!r} holds lists: pass the --list-separator")
