import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from fuzz.catalog_files import tokenizer_json
from gen_plugins import Trie
from gen_plugins.rows.encoder import Encoder
from tests.catalog.support import ENCODER, TEMPLATE, TITLES, items_of, table
from tests.oracles import catalogs, refused

FIXED = st.lists(st.integers(0, 200), max_size=2)


@given(codes=catalogs(st.integers(0, 9), longest=3), before=FIXED, after=FIXED)
def test_codes_become_tokens_between_fixed_ones(tmp_path_factory, codes, before, after):
    path = tmp_path_factory.getbasetemp() / "codes.json"
    path.write_text(json.dumps(codes))
    zeros = [ENCODER.token_id(f"<s_{level}_0>") for level in range(3)]
    rows = [[*before, *(zeros[n] + code for n, code in enumerate(row)), *after] for row in codes]
    for mapping in (
        {"offsets": zeros},
        {"template": TEMPLATE, "tokenizer": ENCODER},
        {"template": [f"<s_{level}_{{code}}>" for level in range(3)], "tokenizer": ENCODER},
    ):
        trie = Trie.from_catalog(path, prefix_ids=before, suffix_ids=after, **mapping)
        assert items_of(trie) == items_of(Trie.from_sequences(rows))


def test_one_offset_serves_all_levels(read):
    assert read("a.txt", "1 2 3\n", offsets=[10]) == {(11, 12, 13): [0]}


def test_text_is_encoded_together_with_its_prefix_and_suffix(read):
    around = {"prefix": " ", "suffix": "\n"}
    expected = items_of(Trie.from_strings(TITLES, ENCODER, **around))
    found = read("a.txt", "\n".join(TITLES), prefix_ids=[1], suffix_ids=[2], **around)
    assert found == {(1, *tokens, 2): ids for tokens, ids in expected.items()}


def test_a_prefix_and_suffix_stand_around_tokens(read):
    tokens = tuple(map(ENCODER.token_id, ["<s_0_0>", "<s_1_5>", "a", "b"]))
    assert read("a.txt", "<s_1_5>", prefix="<s_0_0>", suffix="ab") == {tokens: [0]}


@pytest.mark.parametrize(
    ("content", "options", "text"),
    [
        ("007\n12", {}, True),
        ("1,000\nmany", {}, True),
        ("1,000\n2,000", {"kind": "text"}, True),
        ("<yes>\n<no>", {"kind": "text"}, True),
        ("1,2\n3", {"kind": "ids"}, False),
        ("1 2\n3", {"tokenizer": None}, False),
        ("[1, 2]\n[3]", {}, False),
        ('" #\n$', {"kind": "tokens"}, False),
    ],
)
def test_the_kind_is_found_or_given(read, content, options, text):
    as_text = items_of(Trie.from_strings(content.split("\n"), ENCODER))
    assert read("a.txt", content, **options) == (as_text if text else {(1, 2): [0], (3,): [1]})


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("<s_0_1>\n<s_0_1><s_1_77>", {}, "line 2: the tokenizer has no token '<s_1_77>'"),
        ("1 2\n1 99\n77 1", {"template": TEMPLATE}, "line 2: .* no token '<s_1_99>'"),
        ("<s_0_1>", {"prefix": "<begin>"}, "--prefix: the tokenizer has no token '<begin>'"),
        ("<s_0_1>", {"prefix": "<\ud800>"}, "--prefix: the tokenizer has no token"),
        ("nail", {"suffix": "\ud800"}, "prefix and suffix must be valid Unicode"),
        ("1 2\n3 4", {}, "line 1: '1 2' could be text, token ids or codes"),
        ("(1)\n(2)", {}, "could be text"),
        ("007", {"tokenizer": None}, "could be text"),
        ("nail", {"tokenizer": None}, "line 1: 'nail' is text.*--tokenizer"),
        ("<s_0_1>", {"tokenizer": None}, "is a token.*--tokenizer"),
        ("1 2", {"tokenizer": None, "template": TEMPLATE}, "--template .*--tokenizer"),
        ("1 2\n3, -4", {"kind": "ids"}, "line 2: the number -4 is negative"),
        ("1 2\n3.5", {"kind": "ids"}, "line 2: '3.5' is not a list"),
        ("1\n9999", {"kind": "ids"}, "line 2: token id 9999 is beyond the tokenizer's"),
        ("1 2", {"kind": "ids", "suffix_ids": [9999]}, "--suffix-ids: token id 9999 is beyond"),
        ("1 2\n1 2 3", {"offsets": [0, 10]}, "line 2: .* 3 codes, but --offsets covers 2"),
        ("1", {"offsets": [2**31 - 1]}, "line 1: token id 2147483648 is above the limit"),
        ("1", {"offsets": [1], "template": TEMPLATE}, "not by both"),
        ("1", {"template": "<s_{level}>"}, "must hold {code}"),
        ("1", {"template": "{code.real}"}, "must hold {code}"),
        ("1", {"template": "{code:999999999}"}, "must hold {code}"),
        ("1", {"kind": "codes"}, "--kind is text, tokens or ids"),
        ("a", {"transpose": True}, "read as text, to which --transpose does not apply"),
        ("a", {"encoding": "base64"}, "not a text encoding"),
        ("a", {"delimiter": ""}, "--delimiter is the text between cells"),
    ],
)
def test_what_is_wrong_or_unclear_is_named(read, content, options, message):
    with refused(message):
        read("a.txt", content, **options)


@pytest.mark.parametrize("option", ["column", "header", "offsets", "prefix", "template", "format"])
def test_an_option_of_the_wrong_type(read, option):
    with refused(f"{option} must be", TypeError):
        read("a.txt", "a", **{option: 1.5})


def test_a_file_that_is_no_catalog(read, tmp_path):
    with refused(r"no reader knows the extension \.yaml.*--format: arrow, csv"):
        read("a.yaml", "- a")
    with refused("Save the sheet as CSV"):
        read("a.xlsx", b"PK\x03\x04")
    with refused("cannot read .*absent.txt", FileNotFoundError):
        Trie.from_catalog(tmp_path / "absent.txt")
    with refused("not a regular file", OSError):
        Trie.from_catalog(tmp_path)


def test_a_token_may_hold_spaces_and_brackets(read):
    names = ["<<Air Quality&&Get by city>>", "<<a&&b>>"]
    tokenizer = Tokenizer.from_str(tokenizer_json())
    tokenizer.add_special_tokens(names)
    found = read("a.txt", "\n".join(names), kind="tokens", tokenizer=tokenizer)
    assert found == {(Encoder(tokenizer).token_id(name),): [n] for n, name in enumerate(names)}


def test_each_prefix_gives_a_sequence_of_the_row_s_id(read, tmp_path):
    expected = Trie.from_strings(TITLES, ENCODER, prefix=["", " "])
    assert read("a.txt", "\n".join(TITLES), prefix=["", " "]) == items_of(expected)
    (path := tmp_path / "a.csv").write_text("code,price\n1 2,5\n,6\n3,7\n")
    options = {"kind": "ids", "attribute": "price", "skip_empty": True, "tokenizer": ENCODER}
    trie = Trie.from_catalog(path, prefix=["", "<s_0_0>"], **options).filter(where={"price": 7})
    assert list(trie.items()) == [(2, [3]), (2, [ENCODER.token_id("<s_0_0>"), 3])]


@pytest.mark.parametrize(
    ("name", "cell", "options"),
    [
        ("a.csv", "chef\n head, cook\n", {}),
        ("a.csv", '["chef", "head, cook"]', {}),
        ("a.csv", "['chef' 'head, cook']", {}),
        ("a.csv", "chef|head, cook|cook", {"list_separator": "|"}),
        ("a.json", ["chef", "head, cook"], {}),
    ],
)
@pytest.mark.parametrize("id_column", [None, "id"])
def test_aliases_are_more_names_of_the_row_s_id(read, name, cell, options, id_column):
    rows = [{"id": 7, "title": "cook", "others": cell}, {"id": 8, "title": "vet", "others": None}]
    content = (
        json.dumps(rows) if name == "a.json" else table([rows[0], *(r.values() for r in rows)])
    )
    found = read(name, content, column="title", aliases="others", id_column=id_column, **options)
    ids = [7, 7, 7, 8] if id_column else ["cook"] * 3 + ["vet"]
    names = ["cook", "chef", "head, cook", "vet"]
    assert found == items_of(Trie.from_strings(names, ENCODER, item_ids=ids))
