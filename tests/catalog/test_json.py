import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gen_plugins import Trie
from gen_plugins.catalog import source
from gen_plugins.catalog.formats.json_stream import JsonStream
from tests.catalog.support import (
    CODES,
    ENCODER,
    IDS,
    SEQUENCES,
    TEMPLATE,
    TITLES,
    TOKENS,
    items_of,
)
from tests.oracles import refused


def by_id(items):
    return dict(zip(IDS, items, strict=True))


def objects(items):
    return [{"ID": id, "item": item} for id, item in by_id(items).items()]


def lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def keyed_by(items):
    keyed = {}
    for id, item in by_id(items).items():
        keyed.setdefault(item, []).append(id)
    return keyed


KINDS = {
    "text": (TITLES, {}, Trie.from_strings(TITLES, ENCODER, item_ids=IDS)),
    "ids": (SEQUENCES, {}, Trie.from_sequences(SEQUENCES, item_ids=IDS)),
    "tokens": (TOKENS, {}, Trie.from_sequences(SEQUENCES, item_ids=IDS)),
    "codes": (CODES, {"template": TEMPLATE}, Trie.from_sequences(SEQUENCES, item_ids=IDS)),
}
SHAPES = {
    "keyed by id": (by_id, {}),
    "objects keyed by id": (lambda items: by_id({"a": 1, "b": i} for i in items), {"column": "b"}),
    "objects": (objects, {"id_column": "id"}),
    "pairs": (lambda items: list(by_id(items).items()), {"column": 2, "id_column": 1}),
    "columns": (lambda items: {"id": IDS, "item": items}, {"id_column": "id"}),
    "wrapped": (lambda items: {"version": 2, "rows": objects(items)}, {"id_column": "id"}),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_holds_every_kind(read, kind, shape):
    (items, options, expected), (arrange, columns) = KINDS[kind], SHAPES[shape]
    content = json.dumps(arrange(items), indent=1).encode("utf-8-sig")
    assert read("a.json", content, **options, **columns) == items_of(expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["a.jsonl", "a.ndjson", "a.json"])
def test_json_lines(read, kind, name):
    items, options, expected = KINDS[kind]
    content = lines(objects(items)).replace("\n", "\r\n\r\n")
    assert read(name, content, id_column="id", **options) == items_of(expected)


@pytest.mark.parametrize("write", [json.dumps, lines, lambda items: json.dumps({"items": items})])
def test_plain_lists_get_default_ids(read, write):
    assert read("a.json", write(TITLES)) == items_of(Trie.from_strings(TITLES, ENCODER))
    assert read("a.json", write(CODES)) == items_of(Trie.from_sequences(CODES))


def test_an_object_keyed_by_items(read):
    expected = items_of(KINDS["codes"][2])
    by_codes = keyed_by(",".join(map(str, row)) for row in CODES)
    assert read("a.json", json.dumps(by_codes), template=TEMPLATE) == expected
    assert read("a.json", json.dumps(keyed_by(map("".join, TOKENS)))) == expected
    assert read("a.json", json.dumps(keyed_by(TITLES)), column="key") == items_of(KINDS["text"][2])


def test_columns_as_pandas_writes_them(read):
    content = '{"sku": {"0": 17, "1": 18}, "title": {"1": "vise", "0": "nail"}}'
    plain = read("b.json", '[[17, "nail"], [18, "vise"]]', column=2, id_column=1)
    assert read("a.json", content, column="title", id_column="sku") == plain


def test_a_repeated_key_loses_no_item(read):
    assert read("a.json", '{"3,200": "a", "3,200": 7.0, "1,2": []}') == {(3, 200): ["a", 7]}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("write", [json.dumps, lines])
@pytest.mark.parametrize("text", ['{"name": "get_time"}', '["a", "b"]', "[[1, 2]]", "[1.0, 2.0]"])
def test_a_string_that_holds_json_is_that_string(read, write, text):
    expected = items_of(Trie.from_strings([text, text + " "], ENCODER))
    assert read("a.json", write([text, text + " "])) == expected


def test_the_conversion_of_python_literals_works(read, tmp_path):
    with pytest.raises(ValueError) as error:
        read("OLD", "{'asin': '01', 'title': \"Joe's\"}\n", format="json")
    command = str(error.value).partition("with: python")[2]
    subprocess.run(f"'{sys.executable}'{command}", shell=True, check=True, cwd=tmp_path)
    found = read("NEW.jsonl", lambda path: None, id_column="asin")
    assert found == items_of(Trie.from_strings(["Joe's"], ENCODER, item_ids=["01"]))


def test_an_unquoted_number_among_text_is_text(read):
    expected = Trie.from_strings(["1984", " Dune "], ENCODER)
    assert read("a.json", '[1984, " Dune "]') == items_of(expected)


def test_skipped_rows_keep_their_numbers(read):
    content = lines([None, [1], [], *[[2]] * 70_000, None, [3]])
    found = read("a.jsonl", content, skip_empty=True)
    assert found == {(1,): [1], (2,): list(range(3, 70_003)), (3,): [70_004]}


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=40),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=6,
)


@given(values=st.lists(VALUES, max_size=5), chunk=st.integers(1, 50), as_object=st.booleans())
def test_the_stream_agrees_with_the_json_module(tmp_path_factory, values, chunk, as_object):
    path = tmp_path_factory.getbasetemp() / "stream.json"
    entries = [(str(at), value) for at, value in enumerate(values)] if as_object else values
    path.write_text(json.dumps(dict(entries) if as_object else entries, indent=chunk % 2 or None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "CHUNK_CHARS", chunk)
        assert list(JsonStream(source.Text(path, None))) == entries


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.json", '["a",\n"b"', {}, "line 2: not valid JSON where the file ends"),
        ("a.json", '["a",\n\nb]', {}, "line 3: not valid JSON at 'b]'"),
        ("a.json", '["a"] ["b"]', {}, "more follows its end"),
        ("a.json", lambda path: path.write_text("[" * 100_000), {}, "too deep"),
        *(
            (
                name,
                "{'asin': '01', 'title': 'nail'}\n" * n,
                {},
                "line 1: .*Python literal.*python -c",
            )
            for name, n in (("a.json", 1), ("a.json", 2), ("a.jsonl", 2))
        ),
        ("a.json", "{}", {}, "the catalog is empty"),
        ("a.json", '{"B01": "nail"}', {}, "--column key or --column value"),
        ("a.json", '{"1": ["a3", "b7"]}', {}, "key '1': .* pass --kind tokens"),
        ("a.json", "[1, 2]", {}, "row 0: 1 could be text, token ids or codes"),
        ("a.json", '["a", [1]]', {}, r"row 1: \[1\] is not text"),
        ("a.json", '[{"a": "x"}, "y"]', {}, "row 1: 'y' has no columns"),
        ("a.jsonl", '"a"\n\n{"b"\n', {}, "line 3: .* is not valid JSON"),
        ("a.jsonl", '{"a": "x"}\n{"b": "y"}', {"column": "a"}, "line 2: the item is empty"),
        ("a.jsonl", '{"id": 1.5, "a": "x"}', {"id_column": "id"}, "line 1: an item id .* not 1.5"),
        ("a.jsonl", '"a"\n"\\ud800"', {}, "line 2: .* not valid Unicode"),
    ],
)
def test_what_is_wrong_or_unclear_is_named(read, name, content, options, message):
    with refused(message):
        read(name, content, **options)
