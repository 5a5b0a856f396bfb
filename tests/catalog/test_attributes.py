"""Attributes and id types, from every format that has columns."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from gen_plugins import Trie
from gen_plugins.catalog import limits
from gen_plugins.trie.facts import schema_of
from tests.catalog.support import ENCODER, table
from tests.oracles import refused

RECORDS = [
    {"id": 7, "code": 1, "price": 19.99, "stock": True, "kind": "tools", "tags": ["a", "b"]},
    {"id": 8, "code": 2, "price": None, "stock": False, "kind": "NA", "tags": []},
    {"id": 9, "code": 3, "price": 5, "stock": None, "kind": None, "tags": ["b"]},
]
WRITERS = {
    "a.jsonl": lambda path: path.write_text("\n".join(map(json.dumps, RECORDS))),
    "a.json": lambda path: path.write_text(json.dumps(RECORDS)),
    "a.parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path),
    "a.csv": lambda path: path.write_text(table([RECORDS[0], *(row.values() for row in RECORDS)])),
}


def ids(trie, where):
    return [name for name, _ in trie.filter(where=where).items()]


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_attributes(tmp_path, name):
    WRITERS[name](tmp_path / name)
    kinds = {"price": "number", "stock": "boolean", "kind": "string", "tags": "strings"}
    trie = Trie.from_catalog(tmp_path / name, id_column="id", attribute=list(kinds), kind="ids")
    assert schema_of(trie) == {"id_type": "int", "attributes": kinds}
    wheres = {"price": 19.99}, {"price": None}, {"stock": False}, {"kind": "NA"}, {"tags": "b"}
    assert [ids(trie, where) for where in wheres] == [[7], [8], [8], [8], [7, 9]]


@pytest.mark.parametrize("name", ["a.npy", pytest.param("a.pt", marks=pytest.mark.engine)])
def test_named_arrays_may_be_attributes(tmp_path, name):
    rows = np.array(
        [(1, 0.1, True), (2, 7, False)], [("code", "i8"), ("price", "f4"), ("stock", "?")]
    )
    if name == "a.npy":
        np.save(tmp_path / name, rows)
    else:
        import torch

        torch.save(
            {key: torch.tensor(rows[key].copy()) for key in rows.dtype.names}, tmp_path / name
        )
    trie = Trie.from_catalog(tmp_path / name, attribute=["price", "stock"], kind="ids")
    assert (ids(trie, {"price": 0.1}), ids(trie, {"stock": False})) == ([0], [1])


def read_cells(folder, cells, delimiter=",", **options):
    rows = [["code", "x"], *([n + 1, cell] for n, cell in enumerate(cells))]
    (folder / "a.csv").write_text(table(rows, delimiter))
    return Trie.from_catalog(folder / "a.csv", attribute="x", kind="ids", **options)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["TRUE", "false", "True", ""], [True, False, True, None]),
        (["WAHR", "FALSCH", "#N/A"], [True, False, None]),
        (["1", "-2", "NaN", "+3", "#DIV/0!"], [1, -2, None, 3, None]),
        (["1.0", "1e-05", "1.5E+03", ".5", "inf"], [1, 1e-5, 1500, 0.5, np.inf]),
        (["14.00 GBP", "GBP 5", "-1,299.50GBP", "3", "N/A"], [14, 5, -1299.5, 3, None]),
        (["14,50 EUR", "1.299,00 EUR"], [14.5, 1299]),
        (["14.00 GBP", "15.00 USD"], ["14.00 GBP", "15.00 USD"]),
        (["$14.00", "€15.00"], ["$14.00", "€15.00"]),
        (["12 PCS", "6 PCS"], ["12 PCS", "6 PCS"]),
        (["$1,299.00", "($5.00)", "12%", "-$2"], [1299, -5, 0.12, -2]),
        (["1.299,50 €", "0,5"], [1299.5, 0.5]),
        (["007", "12"], ["007", "12"]),
        (["12", "many", "NA"], ["12", "many", "NA"]),
        (["['a' 'b']", '["c"]'], ["b", "c"]),
    ],
)
def test_a_table_is_read_as_spreadsheets_and_pandas_write_it(tmp_path, monkeypatch, cells, values):
    monkeypatch.setattr(limits, "BATCH_ROWS", 2)  # The type comes from all batches.
    trie = read_cells(tmp_path, cells)
    for row, value in enumerate(values):
        assert row in ids(trie, {"x": value})
        assert len(ids(trie, {"x": value})) == values.count(value)


def test_movielens(tmp_path):
    (path := tmp_path / "movies.dat").write_text(
        '1::Dusk: Part 2 (1995)::Drama|Comedy\n2::"Heroes" live (1977)::Musical\n'
        '3::"a::b"::Comedy\n4::Heat, The (1995)::\n'
    )
    options = {"delimiter": "::", "id_column": 1, "attribute": "genres=3", "list_separator": "|"}
    trie = Trie.from_catalog(path, tokenizer=ENCODER, **options)
    titles = ["Dusk: Part 2 (1995)", '"Heroes" live (1977)', "a::b", "Heat, The (1995)"]
    assert [*trie.items()] == [*Trie.from_strings(titles, ENCODER, item_ids=[1, 2, 3, 4]).items()]
    assert (ids(trie, {"genres": "Comedy"}), ids(trie, {"genres": None})) == ([1, 3], [4])


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_list_separator_splits_only_the_columns_that_hold_it(tmp_path, name):
    rows = [{"code": 1, "tags": "1, 2,", "kind": "a"}, {"code": 2, "tags": "2", "kind": "b"}]
    content = table([rows[0], *(row.values() for row in rows)])
    (tmp_path / name).write_text(content if name == "a.csv" else "\n".join(map(json.dumps, rows)))
    options = {"attribute": ["tags", "kind"], "list_separator": ",", "kind": "ids"}
    trie = Trie.from_catalog(tmp_path / name, **options)
    assert schema_of(trie)["attributes"] == {"tags": "strings", "kind": "string"}
    assert [ids(trie, {"tags": tag}) for tag in ("1", "2")] == [[0], [0, 1]]


def test_a_float32_attribute_is_the_same_beside_a_null(tmp_path):
    prices = pyarrow.array([19.99, None], pyarrow.float32())
    pyarrow.parquet.write_table(pyarrow.table({"code": [1, 2], "x": prices}), tmp_path / "a.pq")
    trie = Trie.from_catalog(tmp_path / "a.pq", attribute="x", kind="ids")
    assert (ids(trie, {"x": 19.99}), ids(trie, {"x": None})) == ([0], [1])


def test_a_mark_that_could_be_either_is_asked_about(tmp_path):
    with refused("is the mark in 1,299 a decimal one.*--decimal"):
        read_cells(tmp_path, ["1,299", "5"])
    assert ids(read_cells(tmp_path, ["1,299", "5"], decimal="."), {"x": 1299}) == [0]
    assert ids(read_cells(tmp_path, ["1,299", "5"], ";", decimal=","), {"x": 1.299}) == [0]


def test_one_new_key_does_not_change_the_type_of_the_others(tmp_path):
    (path := tmp_path / "index.json").write_text('{"5": [1], "6": [2]}')
    assert Trie.from_catalog(path, id_type="text").lookup([1]) == ["5"]
    assert Trie.from_catalog(path, id_type="int").lookup([1]) == [5]
    path.write_text('{"5": [1], "NEW-1": [2]}')
    assert Trie.from_catalog(path, id_type="text").lookup([1]) == ["5"]
    with refused("key 'NEW-1': the ids are integers, and 'NEW-1' is not one"):
        Trie.from_catalog(path, id_type="int")


def test_a_missing_column_and_a_bad_value_are_named(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"code": [1], "x": 1}\n{"code": [2], "x": {}}')
    with refused("no column 'y' for --attribute"):
        Trie.from_catalog(path, attribute="y")
    with refused("line 2: the attribute 'x' is {}", TypeError):
        Trie.from_catalog(path, attribute="x")
