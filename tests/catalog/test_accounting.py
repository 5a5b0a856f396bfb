"""Every row is an item, a duplicate or reported as left out, wherever the batches end."""
# ruff: noqa: E501

import json
import re
import warnings

import pytest
from gen_plugins.entrypoints.cli import app
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from fuzz.catalog_files import tokenizer_json
from gen_plugins import GenPluginsError, Trie
from gen_plugins.catalog import limits, source
from gen_plugins.trie.facts import schema_of
from tests.catalog.support import ENCODER, items_of, table
from tests.oracles import refused


def texts(items, ids=None):
    return items_of(Trie.from_strings(items, ENCODER, item_ids=ids))


# A row is an id and a title, either of which may be empty; or an empty line; or a comment.
PAIRS = st.tuples(st.sampled_from(["1", "2", "3", ""]), st.sampled_from(["nail", "vise", ""]))
ROWS = st.lists(PAIRS | st.sampled_from(["", "# note"]), max_size=12)
WRITERS = {
    "csv": lambda row: ",".join(row),
    "jsonl": lambda row: json.dumps({"id": int(row[0]) if row[0] else None, "title": row[1]}),
}


@given(
    rows=ROWS, format=st.sampled_from([*WRITERS]), titles=st.integers(0, 2), size=st.integers(1, 5)
)
def test_rows_read_are_items_duplicates_and_rows_left_out(
    tmp_path_factory, rows, format, titles, size
):
    folder, rows = tmp_path_factory.getbasetemp(), [*rows, ("9", "saw")]
    top = ["Our shop"] * titles + ["id,title"] if format == "csv" else []
    lines = [*top, *(row if isinstance(row, str) else WRITERS[format](row) for row in rows)]
    (path := folder / f"rows.{format}").write_text("".join(f"{line}\n" for line in lines))
    (folder / "tokenizer.json").write_text(tokenizer_json())
    flags = f"--tokenizer {folder}/tokenizer.json --id-column id --skip-empty --comment '#'"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "BATCH_ROWS", size)
        patch.setattr(source, "CHUNK_CHARS", 7 * size)
        output = CliRunner().invoke(app, f"build {path} -o {folder}/rows.trie {flags}").stdout
    counts = {name: int(n) for name, n in re.findall(r"(?m)^  ([a-z ]+?) +(\d+)$", output)}
    pairs = [row for row in rows if isinstance(row, tuple)]
    whole = [(int(id), title) for id, title in pairs if id and title]
    assert counts["rows read"] == len(lines) - (format == "csv")
    assert counts["rows read"] == counts["items"] + counts["duplicates"] + counts["skipped rows"]
    assert (counts["items"], counts["duplicates"]) == (
        len(set(whole)),
        len(whole) - len(set(whole)),
    )
    ids, items = zip(*whole, strict=True)
    assert items_of(Trie.load(folder / "rows.trie")) == texts(items, ids)
    expected = {
        "above the header": titles * (format == "csv"),
        "as comments": rows.count("# note"),
        "with no id": sum(bool(title and not id) for id, title in pairs),
    }
    shown = {why: int(n) for n, why in re.findall(r"left out +(\d+) of the rows, (.*?):", output)}
    assert shown == {why: n for why, n in expected.items() if n}


CELLS = [
    "1",
    "2",
    "1.0",
    "2.0",
    "07.0",
    "NA",
    "NEW-1",
    "",
    "1 2",
    "[1, 2]",
    "<s_0_1>",
    "1,2",
    "a|b",
]
SHAPES = {
    "a.csv": lambda rows: table([["id", "item", "x"], *rows]),
    "a.txt": lambda rows: "\n".join(row[1] for row in rows),
    "a.jsonl": lambda rows: "\n".join(
        json.dumps(
            {name: cell for name, cell in zip(("id", "item", "x"), row, strict=True) if cell}
        )
        for row in rows
    ),
    "by-id.json": lambda rows: json.dumps({row[0]: row[1] for row in rows}),
    "by-item.json": lambda rows: json.dumps({row[1]: n for n, row in enumerate(rows)}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SHAPES)
@given(data=st.data(), id_type=st.sampled_from([None, None, "int", "text"]))
def test_no_result_depends_on_where_a_batch_ends(tmp_path_factory, name, data, id_type):
    few = st.lists(st.sampled_from(CELLS), min_size=1, max_size=3)
    cells = [st.sampled_from(data.draw(few)) for _ in range(3)]
    rows = data.draw(st.lists(st.tuples(*cells), min_size=2, max_size=6))
    (path := tmp_path_factory.getbasetemp() / name).write_text(SHAPES[name](rows))
    options = {"tokenizer": ENCODER, "skip_empty": True, "id_type": id_type}
    if name in ("a.csv", "a.jsonl"):
        options |= {"column": "item", "id_column": "id", "attribute": "x"}

    def outcome():
        try:
            trie = Trie.from_catalog(path, **options)
        except GenPluginsError:
            return None
        return list(trie.items()), schema_of(trie)

    whole = outcome()
    for size in 1, 2:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(limits, "BATCH_ROWS", size)
            patch.setattr(source, "CHUNK_CHARS", 3 * size)
            assert outcome() == whole


def test_ids_are_typed_by_the_whole_file(read):
    def ids_of(written):
        content = table([["id", "item"], *([id, "1 2"] for id in written)])
        return read("a.csv", content, id_column="id", kind="ids")[1, 2]

    floats = [f"{n}.0" for n in range(5000)]
    assert ids_of(floats) == list(range(5000))
    assert ids_of([*floats, "NEW-1"]) == [*floats, "NEW-1"]
    assert ids_of(["NA", *floats, "NEW-1"]) == ["NA", *floats, "NEW-1"]
    with refused("line 4098: the item has no id"):
        ids_of([*floats[:4096], "NA"])


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_json_field_may_first_appear_anywhere(tmp_path, name):
    rows = [{"codes": [n, 1], "note": "x" * 50} for n in range(5000)] + [{"codes": [1], "new": 7}]
    content = json.dumps(rows) if name == "a.json" else "\n".join(map(json.dumps, rows))
    (tmp_path / name).write_text(content)
    trie = Trie.from_catalog(tmp_path / name, column="codes", attribute="new")
    assert list(trie.filter(where={"new": 7}).items()) == [(5000, [1])]
    assert len(trie.filter(where={"new": None})) == 5000


FRUIT = "apple,\nbanana,\ncherry,red\nfig,3\nkiwi,4\nplum,5"
TARIFF = "code,title\n,Live animals\n0101,Horses\n,Fish\n0301,Carp"


@pytest.mark.parametrize(
    ("name", "content", "options", "items", "message"),
    [
        ("a.csv", FRUIT, {"column": 1}, re.findall(r"(\w+),", FRUIT), "If 'cherry, red' is a header"),
        ("a.csv", FRUIT, {"column": 1, "header": True}, ["fig", "kiwi", "plum"], "2 of the rows, above the header: 'apple,', 'banana,'"),
        ("a.csv", "Shop\n\nname\nnail", {}, ["nail"], "1 of the rows, above the header: 'Shop'"),
        ("a.csv", "name\nnail", {}, ["nail"], None),
        ("a.csv", "name,n\nnail,1\n\n,2\nname,n", {"column": "name", "skip_empty": True}, ["nail"], None),
        ("a.txt", "#1 Hits\nnail", {"comment": "#"}, ["nail"], "as comments: '#1 Hits'"),
        ("a.json", '{"from": "x", "rows": ["a"], "z": []}', {}, ["a"], "2 of the keys, beside 'rows': 'from', 'z'"),
        ("a.json", '{"rows": ["a"], "rows": ["b"]}', {}, ["b"], "1 of the keys, beside 'rows': 'rows'"),
        ("a.json", '{"name": ["a"], "v": 1}', {"column": "name"}, ["a"], "beside 'name': 'v'"),
        ("a.json", '{"a": ["a"], "b": []}', {"column": "key"}, ["a"], "with no id: 'b'"),
    ],
)  # fmt: skip
def test_what_is_left_out_is_one_warning(read, name, content, options, items, message):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert read(name, content, **options) == texts(items)
    assert [bool(re.search(message, str(each.message))) for each in caught] == [True] * bool(
        message
    )


@pytest.mark.parametrize(
    ("lines", "flag"),
    [
        (["Smith,John", "Doe,Jane"], "--column"),
        (["a\t1", "b\t2"], "--column"),
        (["<s_0_1>\tnail\t1", "<s_0_2>\tvise\t2"], "--column"),
        (["17, nail", "18, vise"], "--column"),
        (["1\x01nail", "2\x01vise"], "--column"),
        (["1::Dusk::Drama|Comedy", "2::Heat::Crime|Drama"], "--delimiter ::"),
        (["17 <s_0_1>", "18 <s_0_2>"], "--format id-text"),
        (['{"name": "get_time"}', '{"name": "get_date"}'], "--format json"),
        (['{"name": "get_time"}'], "--format json"),
        (['["nail", "vise"]'], "--format json"),
        (['"nail"', '"vise"'], "--format json"),
        (["10,000 Maniacs", "Abba", "Blur"], None),
        (["Paris, Texas", "Lyon, France"], None),
        (["0", "1", "2"], None),
        (["\\N", "nail"], None),
    ],
)
def test_a_txt_is_one_item_a_line_and_a_lookalike_gets_one_warning(read, lines, flag):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert read("a.txt", "\n".join(lines)) == texts(lines)
    assert [flag in str(each.message) for each in caught] == [True] * bool(flag)
    with warnings.catch_warnings(action="error"):
        assert read("a.txt", "\n".join(lines), format="text", kind="text") == texts(lines)


@pytest.mark.parametrize(
    "lines",
    [
        ["codes", "3 200", "4 100"],
        ["[0.5, 0.25]"],
        ["(3, -4)"],
        ["['a', 'b']"],
        ["<s_0_1>-<s_1_2>"],
    ],
)
def test_text_that_resembles_codes_is_text_with_a_warning(read, lines):
    with pytest.warns(UserWarning, match="is read as text, but could be codes. Pass --kind"):
        assert read("a.txt", "\n".join(lines)) == texts(lines)


def test_skip_empty_leaves_out_heading_rows_with_no_id(read):
    with refused("line 2: the item has no id. --skip-empty"):
        read("a.csv", TARIFF, id_column="code")
    with pytest.warns(UserWarning, match="2 of the rows, with no id: 'Live animals', 'Fish'"):
        found = read("a.csv", TARIFF, id_column="code", skip_empty=True)
    assert found == texts(["Horses", "Carp"], ["0101", "0301"])
