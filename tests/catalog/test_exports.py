"""What real programs export: each reads rightly, or is refused with its row and the way out."""

import json

import numpy as np
import pandas as pd
import pytest

from gen_plugins import Trie
from gen_plugins.catalog import source
from gen_plugins.catalog.formats import json_files, json_stream
from tests.catalog.support import CODES, ENCODER, SEQUENCES, TEMPLATE, TOKENS, items_of, table
from tests.oracles import refused
from tests.text.families import T5, rust

pytestmark = pytest.mark.filterwarnings("ignore:.*left out")

BY_ROW = items_of(Trie.from_sequences(SEQUENCES))
JOINED = list(map("".join, TOKENS))


def texts(items, ids=None):
    return items_of(Trie.from_strings(items, ENCODER, item_ids=ids))


def column(cells):
    return table([["item"], *([cell] for cell in cells)])


@pytest.mark.parametrize("word", ["NULL", "nan", "None", "none", "Nan", "<NA>", "\\N"])
@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (JOINED, {}),
        (JOINED, {"kind": "tokens"}),
        (list(map(str, SEQUENCES)), {}),
        ([" ".join(map(str, row)) for row in CODES], {"template": TEMPLATE}),
    ],
)
def test_a_null_among_codes_is_no_item(read, word, cells, options):
    content = "\n".join([*cells, word])
    with refused("line 9: the item is empty.*--skip-empty"):
        read("a.txt", content, **options)
    assert read("a.txt", content, skip_empty=True, **options) == BY_ROW


def test_rows_keep_their_numbers_whichever_way_they_are_left_out(read):
    cells = [None, "NULL", "[1, 2]", "", "[-1, -1]", "[3, -1]"]
    assert read("a.json", json.dumps(cells), skip_empty=True, padding=-1) == {
        (1, 2): [2],
        (3,): [5],
    }


def test_nulls_do_not_decide_the_kind(read):
    content = "NULL\n" * 2000 + JOINED[0]
    assert read("a.txt", content, skip_empty=True) == {tuple(SEQUENCES[0]): [2000]}
    found = read("a.json", json.dumps(["NULL"] * 5000 + JOINED[:1]), skip_empty=True)
    assert found == {tuple(SEQUENCES[0]): [5000]}
    assert read("a.txt", "NULL\nNone\nnail") == texts(["NULL", "None", "nail"])


@pytest.mark.parametrize("options", [{}, {"kind": "tokens"}])
def test_a_word_among_codes_is_refused_though_it_is_a_token(read, options):
    with refused("line 9: 'a' has no tokens in angle brackets"):
        read("a.txt", "\n".join([*JOINED, "a"]), **options)


@pytest.mark.parametrize("options", [{}, {"kind": "tokens"}])
@pytest.mark.parametrize("stray", [["a"], "<s_0_1> a", ["<s_0_1>", "a"], "['<s_0_1>', a]"])
def test_a_word_that_is_a_token_is_pointed_out_among_codes(read, stray, options):
    with pytest.warns(UserWarning, match="its tokens are not in angle brackets"):
        found = read("a.json", json.dumps([*JOINED, stray]), **options)
    assert [tokens[-1] for tokens in found if tokens not in BY_ROW] == [ENCODER.token_id("a")]


PRINTED_CODES = [
    lambda row: str(list(np.array(row))),
    lambda row: str(tuple(np.array(row, np.float32))),
    lambda row: str(np.array(row, float)),
    lambda row: repr(np.array(row, np.int32)),
    lambda row: str(np.array([row])),
    lambda row: str(list(map(float, row))),
    lambda row: str(list(map(str, row))),
    "{{{0[0]},{0[1]},{0[2]}}}".format,
    "tensor([{0[0]}, {0[1]}, {0[2]}], device='cuda:0')".format,
    "[tensor({0[0]}), tensor({0[1]}), tensor({0[2]})]".format,
    "[{0[0]:.0f}.e+00 {0[1]:.18e} {0[2]}]".format,
    "WrappedArray({0[0]}, {0[1]}, {0[2]})".format,
    "c({0[0]}L, {0[1]}L, {0[2]}L)".format,
]
PRINTED_TOKENS = [
    lambda row: str(list(np.array(row))),
    lambda row: str(np.array(row)),
    lambda row: repr(np.array(row, object)),
    lambda row: repr(np.array(row)),
    "{{{0[0]},{0[1]},{0[2]}}}".format,
    '{{"{0[0]}","{0[1]}","{0[2]}"}}'.format,
]


@pytest.mark.parametrize("spell", PRINTED_CODES)
def test_codes_as_programs_print_them(read, spell):
    content = column(map(spell, CODES))
    assert read("a.csv", content, column="item") == items_of(Trie.from_sequences(CODES))
    assert read("a.csv", content, column="item", template=TEMPLATE) == BY_ROW
    assert read("a.txt", "\n".join(map(spell, CODES)), template=TEMPLATE) == BY_ROW


@pytest.mark.parametrize("spell", PRINTED_TOKENS)
def test_tokens_as_programs_print_them(read, spell):
    assert read("a.csv", column(map(spell, TOKENS)), column="item") == BY_ROW


def test_other_tokens_in_a_printed_list(read):
    a, b = map(ENCODER.token_id, "ab")
    assert read("a.txt", "['a', 'b']\n['b']", kind="tokens") == {(a, b): [0], (b,): [1]}


@pytest.mark.parametrize(
    ("name", "content", "padding"),
    [
        ("a.txt", "[3, 0, -1]\n[0, -1, -1]\n[1, 2, 3]", -1),
        ("a.txt", "[ 3.  0. nan]\n[ 0. nan nan]\n[1. 2. 3.]", "nan"),
        ("a.json", "[[3, 0, -100], [0, -100, -100], [1, 2, 3]]", -100),
        ("a.json", "[[3, 0, null], [0, null, null], [1, 2, 3]]", "nan"),
        ("a.npy", lambda p: np.save(p, [[3, 0, -1], [0, -1, -1], [1, 2, 3]]), -1),
        ("a.npy", lambda p: np.save(p, [[3, 0, np.nan], [0, np.nan, np.nan], [1, 2, 3]]), "nan"),
    ],
)
def test_padding_is_named_and_then_left_out(read, name, content, padding):
    with refused(f"(line 1|row 0): .* pass --padding {padding}"):
        read(name, content)
    assert read(name, content, padding=str(padding)) == {(3, 0): [0], (0,): [1], (1, 2, 3): [2]}


def test_padding_goes_only_from_the_end(read):
    assert read("a.txt", "[0, 3, 0, 1, 0, 0]", padding=0) == {(0, 3, 0, 1): [0]}
    assert read("a.txt", JOINED[0] + "<pad><pad>", padding="<pad>") == {tuple(SEQUENCES[0]): [0]}


def test_whole_numbers_as_floats(read, tmp_path):
    expected, floats = items_of(Trie.from_sequences(CODES)), np.array(CODES, np.float32)
    assert read("a.npy", lambda path: np.save(path, floats)) == expected
    assert read("a.json", json.dumps(floats.tolist())) == expected
    assert read("a.txt", lambda path: np.savetxt(path, floats), kind="ids") == expected
    assert read("a.parquet", pd.DataFrame({"codes": list(floats)}).to_parquet) == expected
    ragged = pd.DataFrame({"id": [7, 8], "a": [1, 3], "b": [2, None]})
    for name, write in ("a.csv", ragged.to_csv), ("a.parquet", ragged.to_parquet):
        assert read(name, write, column=["a", "b"], id_column="id") == {(1, 2): [7], (3,): [8]}
    for large, dtype in (2049, np.float16), (2**24 + 1, np.float32):
        np.save(path := tmp_path / "b.npy", np.array([[large, 1]], dtype))
        for options in {}, {"id_column": 1, "kind": "ids"}:
            with refused(f"row 0: .* too large for {np.dtype(dtype)}", TypeError):
                Trie.from_catalog(path, **options)


CLASSES = {"0": ["n01", "otter"], "1": ["n02", "seal"], "2": ["n03", "walrus"]}
ANIMALS, NAMES = ["otter", "seal", "walrus"], ["n01", "n02", "n03"]


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("as_text", [str, int])
def test_a_column_number_is_a_place_in_each_key_s_list(read, count, as_text):
    content, one, two = json.dumps(dict(list(CLASSES.items())[:count])), as_text(1), as_text(2)
    assert read("a.json", content, column=two) == texts(ANIMALS[:count], range(count))
    assert read("a.json", content, column=one) == texts(NAMES[:count], range(count))
    assert read("a.json", content, column=two, id_column=one) == texts(
        ANIMALS[:count], NAMES[:count]
    )


def test_keys_that_are_numbers_too(read):
    index = {str(n): row for n, row in enumerate(TOKENS)}
    assert read("a.json", json.dumps(index), column="2") == BY_ROW
    by_level = json.dumps(
        {str(n): levels * 3 for n, levels in enumerate(zip(*CODES, strict=True), 1)}
    )
    assert read("a.json", by_level, column=["1", "2", "3"]) == items_of(
        Trie.from_sequences(CODES * 3)
    )
    few = '{"1": ["n01", "otter", 5], "2": ["n02", "seal", 6]}'
    with refused("are its keys columns or rows.*--no-transpose"):
        read("a.json", few, column="2")
    assert read("a.json", few, column="2", transpose=True) == texts(["n02", "seal", "6"])
    assert read("a.json", few, column="2", transpose=False) == texts(ANIMALS[:2], [1, 2])


def test_pandas_numbered_columns(read):
    frame, expected = pd.DataFrame(CODES), items_of(Trie.from_sequences(CODES))
    for columns in ["0", "1", "2"], ["1", "2", "3"]:
        assert read("a.csv", frame.to_csv(index=False), header=True, column=columns) == expected
        with refused("are its keys columns or rows"):
            read("a.json", frame.to_json(), column=columns)
        assert read("a.json", frame.to_json(), column=columns, transpose=True) == expected
        by_row = frame.to_json(orient="index")
        assert read("a.json", by_row, column=columns, transpose=False) == expected


def test_a_wrapper_is_told_from_rows(read):
    assert read("a.json", json.dumps({"version": 2, "codes": JOINED})) == BY_ROW
    assert read("a.json", '{"items": ["1984", "Dune"]}') == texts(["1984", "Dune"])
    assert read("a.json", '{"1984": 0, "Dune": 1}') == texts(["1984", "Dune"], [0, 1])
    assert read("a.json", '{"a": [{"value": "x"}]}', column="value") == texts(["x"])
    mixed = '{"Paris": "Q90", "NYC": ["Q60", "Q61"]}'
    with refused("does 'NYC' hold the catalog"):
        read("a.json", mixed)
    assert read("a.json", mixed, column="NYC") == texts(["Q60", "Q61"])
    assert read("a.json", mixed, column="key") == texts(
        ["Paris", "NYC", "NYC"], ["Q90", "Q60", "Q61"]
    )


def test_hive_s_files(read):
    content = "1\x01otter\x01\\N\n2\x01\\N\x01x\n3\x01seal\x01y\n"
    options = {"column": 2, "id_column": 1}
    assert read("000000_0", "1\x013\x029\n", kind="ids", **options) == {(3, 9): [1]}
    with refused("line 2: the item is empty"):
        read("000000_0", content, **options)
    assert read("000000_0", content, skip_empty=True, **options) == texts(ANIMALS[:2], [1, 3])


def test_hive_s_null_among_strings(tmp_path):
    (path := tmp_path / "a.tsv").write_text("title\tkind\notter\t\\N\nseal\tNA\n")
    trie = Trie.from_catalog(path, tokenizer=ENCODER, attribute="kind")
    assert [name for name, _ in trie.filter(where={"kind": None}).items()] == ["otter"]


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize("index", [False, True])
def test_pandas_header_of_one_column(read, name, index):
    content, options = pd.Series(ANIMALS).to_csv(index=index), {"column": 2} if index else {}
    with refused("is '0' pandas' name for the column.*--header"):
        read(name, content, **options)
    assert read(name, content, header=False, **options) == texts(["0", *ANIMALS])
    assert read(name, content, header=True, **options) == texts(ANIMALS)
    assert read(name, "0\n1\n2\n") == texts(["0", "1", "2"])


@pytest.mark.parametrize("name", ["a", "a.txt", "part-00000.gz"])
def test_json_with_no_extension_is_read_for_a_column(read, name):
    rows = [{"id": id, "title": title} for id, title in zip(NAMES, ANIMALS, strict=True)]
    for content in "\n".join(map(json.dumps, rows)), json.dumps(rows), json.dumps(rows, indent=1):
        assert read(name, content, id_column="id") == texts(ANIMALS, NAMES)
    pairs = [[n, f"nail {n}"] for n in range(500)]
    assert read(name, json.dumps(pairs), id_column=1) == texts([t for _, t in pairs], range(500))


@pytest.mark.parametrize(
    "lines",
    [
        ["Paris, Texas", "Lyon, France", "Rome, Italy"],
        ["Toy Story, 1995", "Heat, 1995"],
        ["Europe|Paris", "Asia|Seoul"],
        ["[Live] Heat", "[2 pack] nails", "{new} vise"],
        ["(1.5, 2.5]", "(2.5, 3.5]"],
        ["<b>nail</b>", "<i>vise</i>"],
        ["rgb(1, 2, 3)", "Apollo(13)"],
        ["-5", "1.5", "+3"],
        ["0-17", "18-24", "25-64", "65+"],
        ["Name, The", "Rose, The"],
    ],
)
def test_text_that_is_only_a_little_like_a_table_or_a_list(read, lines):
    assert read("a.txt", "\n".join(lines)) == texts(lines)


def test_an_id_a_space_and_the_item(read):
    content = "# Our shop\nB01 red clay  mask\n\n  # sold out\nB02\tvise #2\n"
    expected = texts(["red clay  mask", "vise #2"], ["B01", "B02"])
    assert read("a.txt", content, format="id-text", comment="#") == expected
    assert read("a.txt", "7 1 2\n8 3", format="id-text", kind="ids") == {(1, 2): [7], (3,): [8]}


def test_comments(read):
    assert read("a.txt", "#a\notter\n#b", comment="#") == texts(["otter"])
    assert read("a.jsonl", '// a\n"otter"', comment="//") == texts(["otter"])
    content = '# a,b,c "\nid,title\n#1,seal\n2,"a\n#b"\n'
    assert read("a.csv", content, comment="#", id_column="id") == texts(["a\n#b"], [2])


@pytest.mark.parametrize("delimiter", ",\t")
def test_spark_s_quotes(read, delimiter):
    rows = ["id|title", '1|"nail, 9\\""', '2|"a \\"b\\", c\\\\"', "3|a\\\\b", '4|"x\n\\"y\\""']
    expected = texts(['nail, 9"', 'a "b", c\\', "a\\\\b", 'x\n"y"'], range(1, 5))
    assert read("a.csv", "\n".join(rows).replace("|", delimiter), id_column="id") == expected


def test_backslashes_that_escape_nothing(read):
    plain = 'id,title\n1,"C:\\"\n2,"a\\""b"\n3,"c\\\\d"\n'
    assert read("a.csv", plain, id_column="id") == texts(["C:\\", 'a\\"b', "c\\\\d"], [1, 2, 3])
    late = 'id,title\n1,"c\\\\d"\n2,"9\\""\n'
    with refused("line 3: .*--escape or --no-escape"):
        read("a.csv", late, id_column="id")
    assert read("a.csv", late, id_column="id", escape=True) == texts(["c\\d", '9"'], [1, 2])


@pytest.mark.parametrize("orient", ["split", "table", "records", "columns", "index"])
def test_every_orient_of_pandas(read, orient):
    frame = pd.DataFrame({"sku": NAMES, "title": ANIMALS}, index=[5, 9, 7])
    content = frame.to_json(orient=orient)
    assert read("a.json", content, column="title", id_column="sku") == texts(ANIMALS, NAMES)
    if orient == "split":
        for content in frame.to_json(orient=orient), frame.title.to_json(orient=orient):
            found = read("a.json", content, column="title", id_column="index")
            assert found == texts(ANIMALS, [5, 9, 7])


def test_items_that_the_tokenizer_cannot_write_are_skipped_and_counted(read):
    content, options = "id,title\n1,a\n2,日本\n3,\n4,é 日\n5,b", {"id_column": "id"}
    options |= {"tokenizer": rust(T5), "skip_empty": True}
    with refused("line 3: .* unknown token.*--skip-unknown"):
        read("a.csv", content, **options)
    with pytest.warns(UserWarning, match="left out 2 of the rows"):
        found = read("a.csv", content, skip_unknown=True, **options)
    assert found == items_of(Trie.from_strings(["a", "b"], rust(T5), item_ids=[1, 5]))
    with refused("is empty.*Left out: 1 of the rows, for a character"):
        read("a.txt", "日本", tokenizer=rust(T5), skip_unknown=True)


@pytest.fixture
def short_limit(monkeypatch):
    monkeypatch.setattr(source, "CHUNK_CHARS", 50)
    for module in json_files, json_stream:
        monkeypatch.setattr(module, "MAX_LINE_CHARS", 500)


@pytest.mark.parametrize("value", ['"' + "a" * 5000, "[" + "1," * 2500], ids=["text", "ids"])
def test_a_value_over_the_limit_is_refused_before_its_end(read, short_limit, value):
    with refused("line 1: the row is over the limit"):
        read("a.json", f"[{value}\0")  # Which would be another error.


@pytest.mark.parametrize("orient", ["split", "table", "columns", "list", "wrapped"])
def test_a_table_inside_an_object_may_be_over_the_limit(read, short_limit, orient):
    titles = [f"nail {n}" for n in range(300)]
    frame, options = pd.DataFrame({"title": titles}), {"column": "title"}
    if orient == "wrapped":
        content, options = json.dumps({"items": titles}), {}
    else:
        content = (
            json.dumps({"title": titles}) if orient == "list" else frame.to_json(orient=orient)
        )
    assert read("a.json", content, **options) == texts(titles)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", "1e+06 12", {"kind": "ids"}, "is not a list of whole numbers"),
        ("a.csv", "id,title\n1.2345678901234568e+17,a", {"id_column": "id"}, "being a float"),
        ("a.json", '{"version": 2, "a": [[1]], "b": [[2], [3]]}', {}, "does 'a' hold the catalog"),
        ("a.json", "[[1, 2]]", {"transpose": True}, "--transpose does not apply"),
        ("a.txt", "['<s_0_1>', None]", {}, "line 1: .* (not made of tokens|no token 'None')"),
        ("a.txt", "1 a b\n2 c\n3 d", {"delimiter": " ", "column": 2}, "--format id-text"),
        ("a.txt", "B01 nail\nB02", {"format": "id-text"}, "line 2: the item is empty"),
        ("a.csv", "id,title\n\\N,a\n\\N,b", {"id_column": "id"}, "line 2: the item has no id"),
        ("a.csv", "id,title\n1,a\nNULL,b", {"id_column": "id"}, "line 3: .* no id.*--id-type text"),
        ("a.txt", "[1 2 ... 8 9]", {"tokenizer": None}, "is not a list of whole numbers"),
        ("a.txt", "tensor([1.5194e+05, 3.0e+00])", {"kind": "ids"}, "is not a list of whole"),
        ("a.txt", "[[1, 2], [3, 4]]", {"kind": "ids"}, "is not a list of .*pass --format json"),
        ("a.csv", "name\n\\N\nnail", {}, "line 2: the item is empty"),
        ("a.txt", "<s_0_1><s_1_2>, <s_0_2><s_1_2>", {}, "line 1: .* holds several items"),
        ("a.txt", "nail", {"padding": -1}, "is text, which has no --padding"),
        ("a.txt", "[1, 2]", {"padding": "<pad>"}, "an integer or nan"),
        ("a.txt", "nail", {"comment": " "}, "--comment is the text"),
    ],
)
def test_what_is_wrong_or_unclear_is_named(read, name, content, options, message):
    with refused(message):
        read(name, content, **options)
