import bz2
import csv
import gzip
import lzma

import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

from gen_plugins import Trie
from gen_plugins.catalog import source
from tests.catalog.support import (
    CODES,
    ENCODER,
    IDS,
    SEQUENCES,
    TEMPLATE,
    TITLES,
    TOKENS,
    items_of,
    table,
)
from tests.oracles import refused

pytestmark = pytest.mark.filterwarnings("ignore:.*above the header")

HEADER = ["item_id", "title", "price"]
ROWS = [[id, title, 1.5] for id, title in zip(IDS, TITLES, strict=True)]
CLEAN = table([HEADER, *ROWS])
NAMED = {"column": "title", "id_column": "item_id"}
BY_TITLE = items_of(Trie.from_strings(TITLES, ENCODER, item_ids=IDS))
BY_CODES = items_of(Trie.from_sequences(SEQUENCES, item_ids=IDS))

ANY_TEXT_FILE = {
    "clean": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-16 big-endian": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last line end": lambda text: text[:-1],
    "end-of-file byte": lambda text: text + "\x1a",
    "empty lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "many empty lines": lambda text: "\n" * 2500 + text,
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "zstd": lambda text: zstd.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
}
ANY_TABLE = {
    "semicolons": table([HEADER, *ROWS], ";"),
    "tabs": table([HEADER, *ROWS], "\t"),
    "pipes": table([HEADER, *ROWS], "|"),
    "declared delimiter": "sep=:\n" + table([HEADER, *ROWS], ":"),
    "all quoted": table([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "title": "Our catalog\n\n" + CLEAN,
    "padded title": "Our catalog,,\nExported,today,\n,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,\n"),
    "header's case and spaces": table([["Item ID", " TITLE ", "Price"], *ROWS]),
    "delimiter ends rows": CLEAN.replace("\n", ",\n"),
    "delimiter ends one row": table([HEADER, [*ROWS[0], ""], *ROWS[1:]]),
    "last cell left out": table([HEADER, ROWS[0][:2], *ROWS[1:]]),
    "two files joined": table([HEADER, *ROWS[:3]]) + "\ufeff" + table([HEADER, *ROWS[3:]]),
    "line break in a cell": table([HEADER, [*ROWS[0][:2], "a,\n\nb"], *ROWS[1:]]),
    "long cell": table([HEADER, [*ROWS[0][:2], "a," * 100_000], *ROWS[1:]]),
}


@pytest.mark.parametrize("saved", ANY_TEXT_FILE.values(), ids=ANY_TEXT_FILE)
def test_text_reads_alike_however_it_was_saved(read, saved):
    assert read("a.csv", saved(CLEAN), **NAMED) == BY_TITLE
    lines = "".join(f"{title}\n" for title in TITLES)
    assert read("a.txt", saved(lines)) == items_of(Trie.from_strings(TITLES, ENCODER))


@pytest.mark.parametrize("content", ANY_TABLE.values(), ids=ANY_TABLE)
@pytest.mark.parametrize("columns", [NAMED, {"column": 2, "id_column": "1"}], ids=str)
def test_a_table_reads_alike_however_it_was_saved(read, content, columns):
    assert read("a.csv", content, **columns) == BY_TITLE


@pytest.mark.parametrize("name", ["A.TSV", "a.tab", "a.Tsv.GZ", "a.txt", "a"])
def test_a_table_needs_no_header(read, name):
    assert read(name, table(ROWS, "\t"), column=2, id_column=1) == BY_TITLE


def test_commas_split_a_tsv_only_if_more_columns_are_wanted(read):
    assert read("a.tsv", CLEAN, column=2, id_column=1) == BY_TITLE
    assert read("a.tsv", "1,2\n3,4\n", column=1, kind="ids") == {(1, 2): [0], (3, 4): [1]}


def test_the_only_other_column_holds_the_items(read):
    assert read("a.csv", table(zip(TITLES, IDS, strict=True)), id_column=2) == BY_TITLE


@pytest.mark.parametrize(
    ("content", "options", "items"),
    [
        ("Title\nNA\n007\n", {}, ["NA", "007"]),
        ("Our catalog\n\nname\nNA\n", {}, ["NA"]),
        ("007\nNA\n", {}, ["007", "NA"]),
        ("NA\n007\n", {"header": False}, ["NA", "007"]),
        ("city\nNA\ncity\n", {"header": True}, ["NA", "city"]),
        ("city\nParis, Texas\n", {"delimiter": ";", "column": "city"}, ["Paris, Texas"]),
        ("city\nEurope|Paris\nAsia|Seoul\n", {"column": "city"}, ["Europe|Paris", "Asia|Seoul"]),
        ("city,people\nParis,2\n", {"column": 1}, ["Paris"]),
        ("title,price,\nnail,1,x\nvise,2,y\n", {"column": 1}, ["nail", "vise"]),
        ("title,price,\nnail,1,x\nvise,2,y\n", {"column": 3, "header": True}, ["x", "y"]),
        (
            "Ware,Art,\nMais,a,\nReis,b,y\nTee,c,z\n",
            {"column": 1, "header": True},
            ["Mais", "Reis", "Tee"],
        ),
        ("Ware,\nMais,1\nReis,2\n", {"column": 1, "header": True}, ["Mais", "Reis"]),
        ("Ware\nMais\nBirnen, rot\n", {"header": True}, ["Mais", "Birnen, rot"]),
        ("Ware\nBirnen, rot\nMais, gelb\n", {"header": True}, ["Birnen, rot", "Mais, gelb"]),
        (
            'Ware\n9" Rohr, lang\n"a, b"\n1,5 l\nTee\nEi',
            {"column": "Ware"},
            ['9" Rohr, lang', "a, b", "1,5 l", "Tee", "Ei"],
        ),
        ("Mais\nBirnen, rot\n", {"header": False}, ["Mais", "Birnen, rot"]),
    ],
)
def test_headers_are_told_from_items(read, content, options, items):
    assert read("a.csv", content, **options) == items_of(Trie.from_strings(items, ENCODER))


def test_unquoted_tabs_keep_their_quotes_and_commas(read):
    titles = ['"Heroes" live, 1977', '"Open, ended', "plain, too", 'nail, 9"', "last, one"]
    content = "".join(f"{title}\t{row}\n" for row, title in enumerate(titles))
    expected = Trie.from_strings(titles, ENCODER, item_ids=range(5))
    assert read("a.tsv", content, column=1, id_column=2) == items_of(expected)


@pytest.mark.parametrize(
    "spell", [str, "{0[0]},{0[1]},{0[2]}".format, "{0[0]}-{0[1]} {0[2]}".format]
)
def test_codes_in_one_cell(read, spell):
    content = table(zip(IDS, map(spell, CODES), strict=True))
    assert read("a.csv", content, id_column=1, template=TEMPLATE) == BY_CODES


@pytest.mark.parametrize("spell", [str, "".join, " ".join])
def test_tokens_in_one_cell(read, spell):
    assert read("a.csv", table(zip(IDS, map(spell, TOKENS), strict=True)), id_column=1) == BY_CODES


def test_the_csv_module_s_limit_is_neither_changed_nor_used(read):
    before = csv.field_size_limit(5)
    try:
        assert read("a.csv", ANY_TABLE["long cell"], **NAMED) == BY_TITLE
        assert csv.field_size_limit() == 5
    finally:
        csv.field_size_limit(before)


def test_a_column_for_each_level(read):
    content = "id,a,b,c\n7,1,2,3\n8,4,5,\n"
    assert read("a.csv", content, column=["a", "b", "c"]) == {(1, 2, 3): [0], (4, 5): [1]}


@pytest.mark.parametrize(
    ("written", "ids"),
    [
        (["17", "-3"], [17, -3]),
        (["17.0", "3.0"], [17, 3]),
        (["17", "007"], ["17", "007"]),
        (["1.0", "1.1"], ["1.0", "1.1"]),
        (["1_0", "NA"], ["1_0", "NA"]),
        (["1", str(2**64)], ["1", str(2**64)]),
        ([*map(str, range(5000)), "x"], [*map(str, range(5000)), "x"]),
    ],
)
def test_ids_are_integers_only_if_all_are(read, written, ids):
    content = "id,item\n" + "".join(f"{id},1 2\n" for id in written)
    assert read("a.csv", content, id_column="id", kind="ids") == {(1, 2): ids}


@given(
    titles=st.lists(st.text('ab ,;"\n|é', min_size=1).map("x{}x".format), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;\t|"),
    chunk=st.integers(1, 40),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, titles, delimiter, chunk):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_text(table([("id", "title"), *enumerate(titles)], delimiter), "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "CHUNK_CHARS", chunk)
        trie = Trie.from_catalog(path, tokenizer=ENCODER, column="title", id_column="id")
    expected = Trie.from_strings(titles, ENCODER, item_ids=range(len(titles)))
    assert items_of(trie) == items_of(expected)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", CLEAN, {}, "with --column.*1 'item_id', 2 'title', 3 'price'"),
        ("a.csv", CLEAN, {"column": "name"}, "no column 'name' for --column"),
        ("a.csv", CLEAN, {"column": 0}, "no column 0 for --column. Its columns are: 1"),
        ("a.csv", "a,A ,b\nx,y,1\n", {"column": "A_"}, "several columns 'A_'"),
        ("a.csv", "NA\n007\n", {}, "line 1: is 'NA' a header. Say with --header or --no-header"),
        ("a.csv", "A17,nail\n18,vise\n", {"column": 2}, "is 'A17, nail' a header"),
        ("a.csv", "title,2024\nnail,5\n", {"column": 1}, "is 'title, 2024' a header"),
        ("a.csv", "0,1\n5,6\n", {"column": [1, 2]}, "is '0, 1' a header"),
        ("a.csv", "1;2,3\n4;5,6\n", {"column": 2}, "both ',' and ';'.*--delimiter"),
        ("a.csv", CLEAN + "7,nail, steel,2\n", NAMED, "line 10: .* has 4 cells, where .* has 3"),
        ("a.csv", CLEAN + "1,a,\n7,nail, steel,\n", NAMED, "line 11: .* has 4 cells"),
        ("a.csv", CLEAN + '7,"nail,2\n8,x,2\n', NAMED, "line 10: the quotes of"),
        ("a.csv", CLEAN + '7,"a\nb",2\n8,,2\n', NAMED, "line 12: the item is empty. --skip-empty"),
        ("a.csv", CLEAN + ",nail,2\n", NAMED, "line 10: the item has no id. --skip-empty"),
        ("a.csv", CLEAN + "1.23457E+18,a,2\n", NAMED, "line 10: .* spoiled by a spreadsheet"),
        ("a.csv", CLEAN + "#N/A,a,2\n", NAMED, "line 10: the item id #N/A was spoiled"),
        ("a.csv", "item_id,title\n", NAMED, "the catalog is empty"),
        ("a.csv", "", {}, "the catalog is empty"),
        ("a.txt", "a\nCafé\n".encode("cp1252"), {}, "line 2: what follows 'Caf' .*--encoding"),
        ("a.txt", b"a\nb\0c\nand some more", {}, "line 2: .* is not utf-8 text"),
        ("a.txt", gzip.compress(b"a\nb\n", mtime=0)[:-6], {}, "cut off or damaged"),
        ("a.txt", lambda path: path.write_text("a" * 1_000_001), {}, "line 1: .* over the limit"),
        ("a.txt", lambda path: path.write_text("a" * (2**24 + 2**20)), {}, "limit of 16,777,216"),
    ],
)
def test_what_is_wrong_or_unclear_is_named(read, name, content, options, message):
    with refused(message):
        read(name, content, **options)


@pytest.mark.parametrize(
    ("content", "options", "items"),
    [
        ("Café\n".encode("cp1252"), {"encoding": "cp1252"}, ["Café"]),
        ("a\t1\nb\t2\n", {"format": "text"}, ["a\t1", "b\t2"]),
        ("\ncity\n Paris \n", {"header": True}, ["Paris"]),
        ("a\u2028b\n#c\n", {}, ["a\u2028b", "#c"]),
    ],
)
def test_options_settle_how_lines_are_read(read, content, options, items):
    assert read("a.txt", content, **options) == items_of(Trie.from_strings(items, ENCODER))
