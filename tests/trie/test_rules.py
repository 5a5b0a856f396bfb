"""Attributes, `where`, reading and merging, against plain Python."""

import datetime
import operator
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gen_plugins import Trie
from gen_plugins.trie import view
from gen_plugins.trie.fit import check_tokenizer
from gen_plugins.trie.outline import from_outline, outline_of
from gen_plugins.trie.trie import contents_of, item_count
from tests import oracles
from tests.oracles import FILTER_FORMS, catalogs, refused
from tests.trie.test_released import FOLDER

WORDS = st.sampled_from(["", "a", "ab", "b", "é", "z"])
SCALARS = {
    "size": st.integers(-2, 3),
    "price": st.sampled_from([0.5, 1, 2.5, -1e300]),
    "stock": st.booleans(),
    "kind": WORDS,
    "tags": WORDS,
}
RECORDS = st.fixed_dictionaries(
    {
        name: st.none() | each
        for name, each in (SCALARS | {"tags": st.lists(WORDS, max_size=3)}).items()
    }
)
ORDERINGS = {"$lt": operator.lt, "$lte": operator.le, "$gt": operator.gt, "$gte": operator.ge}


def conditions(name):
    value = st.none() | SCALARS[name]
    tests = {
        "$eq": value,
        "$ne": value,
        "$in": st.lists(value, max_size=12),
        "$nin": st.lists(value),
    }
    tests |= {} if name == "stock" else dict.fromkeys(ORDERINGS, SCALARS[name])
    one = st.one_of(st.fixed_dictionaries({key: each}) for key, each in tests.items())
    return st.fixed_dictionaries({name: value | one | st.builds(operator.or_, one, one)})


WHERES = st.recursive(
    st.one_of(map(conditions, SCALARS)),
    lambda inner: (
        st.builds(operator.or_, inner, inner)
        | st.dictionaries(
            st.sampled_from(["$and", "$or"]), st.lists(inner, min_size=1, max_size=3), min_size=1
        )
    ),
    max_leaves=3,
)


def holds(where, record):
    def test(held, name, given):
        entries = held if isinstance(held, list) else [held]
        if name in ORDERINGS:
            return held is not None and any(ORDERINGS[name](each, given) for each in entries)
        among = any(each in (given if name.endswith("in") else [given]) for each in entries)
        return among == (name in ("$eq", "$in"))

    def entry(key, value):
        if key in ("$and", "$or"):
            return (all if key == "$and" else any)(holds(part, record) for part in value)
        tests = value if isinstance(value, dict) else {"$eq": value}
        return all(test(record[key], *each) for each in tests.items())

    return all(entry(*each) for each in where.items())


@st.composite
def shops(draw, kinds=(int, str)):
    """Rows of an id and its tokens, and each id's attributes."""
    kind = draw(st.sampled_from(kinds))
    rows = [(kind(draw(st.integers(0, 20))), tuple(tokens)) for tokens in draw(catalogs(most=16))]
    rows = [(name, list(tokens)) for name, tokens in dict.fromkeys(rows)]
    return rows, {name: draw(RECORDS) for name in dict(rows)}


def build(rows, records):
    columns = {name: [records[item][name] for item, _ in rows] for name in SCALARS}
    ids, sequences = zip(*rows, strict=True)
    return Trie.from_sequences(sequences, item_ids=ids, attributes=columns)


def assert_holds(trie, rows, *, with_items=True):
    sequences = [tokens for _, tokens in rows]
    assert (len(trie), trie.max_length) == (
        len(set(map(tuple, sequences))),
        max(map(len, sequences)),
    )
    for prefix in {
        (*known, token) for known in oracles.prefixes(sequences) for token in range(5)
    } | {()}:
        assert trie.next_tokens(prefix) == oracles.next_tokens(sequences, prefix)
        assert (prefix in trie) == (list(prefix) in sequences)
    if with_items:
        assert list(trie.items()) == rows
        assert item_count(trie) == len(rows)
        for name, tokens in rows:
            assert trie.lookup(tokens) == [other for other, same in rows if same == tokens]
            assert trie.sequences(name) == [own for other, own in rows if other == name]


@settings(max_examples=300)
@given(shops(), FILTER_FORMS, st.data())
def test_any_chain_of_filters_gives_the_trie_of_its_ids(tmp_path_factory, shop, form, data):
    rows, records = shop
    build(rows, records).save(path := tmp_path_factory.getbasetemp() / "shop.trie")
    trie = whole = Trie.load(path)
    some = st.lists(st.sampled_from([*records, 99]), max_size=4)
    with form:
        for _ in range(3):
            where, gone, left_out = (data.draw(st.none() | each) for each in (WHERES, some, some))
            kept = None if left_out is None else [name for name in records if name not in left_out]
            rows = [row for row in rows if row[0] not in [*(gone or ()), *(left_out or ())]]
            rows = [row for row in rows if holds(where or {}, records[row[0]])]
            if not rows:
                with refused("leaves no item"):
                    trie.filter(where=where, exclude=gone, include=kept)
                return
            before, trie = trie, trie.filter(where=where, exclude=gone, include=kept)
            assert_holds(trie, rows)
            for shared in (whole, before, None):
                assert_holds(from_outline(outline_of(trie, shared), shared), rows, with_items=False)
        assert_holds(pickle.loads(pickle.dumps(trie)), rows)
        trie.save(path)
        assert_holds(Trie.load(path), rows)


@settings(max_examples=200)
@given(shops(), shops(), FILTER_FORMS, WHERES, st.lists(st.integers(0, 20), max_size=2))
def test_a_merge_is_the_build_of_both(tmp_path_factory, old, new, form, where, gone):
    rows = [row for row in old[0] if int(row[0]) not in gone]
    assume(rows)
    rows = [row for row in rows if str(row[0]) not in map(str, new[1])] + new[0]
    with form:
        merged = build(*old).filter(exclude=gone).merge(build(*new))
    merged.save(path := tmp_path_factory.getbasetemp() / "merged.trie")
    assert_holds(merged := Trie.load(path), rows)
    if rows := [row for row in rows if holds(where, (old[1] | new[1])[row[0]])]:
        assert_holds(merged.filter(where=where), rows)


def test_a_merge_fills_missing_attributes_with_null_and_refuses_a_change_of_type():
    old = Trie.from_sequences([[1]], item_ids=["a"], attributes={"price": [3]})
    merged = old.merge(Trie.from_sequences([[2]], item_ids=["b"], attributes={"kind": ["x"]}))
    assert list(merged.filter(where={"price": None}).items()) == [("b", [2])]
    assert list(merged.filter(where={"kind": None}).items()) == [("a", [1])]
    with refused("'price' mixes numbers and strings", TypeError):
        old.merge(Trie.from_sequences([[2]], item_ids=["b"], attributes={"price": ["low"]}))


def test_a_merge_that_replaces_every_item_keeps_the_attributes_and_their_types(tmp_path):
    def shop(**attributes):
        return Trie.from_sequences([[1], [2]], item_ids=["a", "b"], attributes=attributes)

    old = shop(price=[1.5, 2], kind=["x", "y"], tags=[["x"], []], stock=[True, False])
    old.filter(exclude=["a"]).merge(shop(price=[3, 4], size=[5, 6])).save(tmp_path / "new.trie")
    merged = Trie.load(tmp_path / "new.trie")
    assert {name: each.kind for name, each in contents_of(merged).items.attributes.items()} == {
        "price": "number",
        "kind": "string",
        "tags": "strings",
        "stock": "boolean",
        "size": "integer",
    }
    nulls = dict.fromkeys(["kind", "tags", "stock"])
    assert list(merged.filter(where=nulls | {"price": 3}).items()) == [("a", [1])]
    retyped = old.merge(shop(price=["3", "4"]))
    assert list(retyped.filter(where={"price": "4"}).items()) == [("b", [2])]


def assert_compares_exactly(trie, meant, asked):
    """`meant` has each row's value, and `asked` pairs of a filter's value and what that means."""

    def rows(test):
        where = {"$or": [{"v": test}, {"last": True}]}  # So that no filter is empty.
        return [row for row, _ in trie.filter(where=where).items()][:-1]

    for value, means in asked:
        for name, test in (ORDERINGS | {"$eq": operator.eq}).items():
            expected = [n for n, own in enumerate(meant) if own is not None and test(own, means)]
            assert rows({name: value}) == expected, (name, value)
    for some in asked[::2], asked[:2], asked * 2:
        expected = [n for n, own in enumerate(meant) if own in [means for _, means in some]]
        assert rows({"$in": [value for value, _ in some]}) == expected


def column(values, first=0):
    last = [False] * (len(values) - 1) + [True]
    rows = range(first, first + len(values))
    return Trie.from_sequences(
        [[n] for n in rows], item_ids=rows, attributes={"v": values, "last": last}
    )


LARGE = [sign * (2**power + n) for sign in (1, -1) for power in (53, 62) for n in (-1, 0, 1, 2)]


@pytest.mark.parametrize(
    "values",
    [
        [*LARGE, 2**63 - 1, 3],
        [*map(float, LARGE), 2.0**63, 0.5, np.inf],
        [*LARGE, 2**70 + 1, 0.5],
    ],
    ids=["integers", "floats", "both"],
)
def test_integers_and_floats_compare_without_rounding(tmp_path, values):
    asked = [*LARGE, *map(float, LARGE), 2**63, 2.0**63, 2**70, 2**70 + 1, 2.5, np.inf, -np.inf]
    column([*values, None]).save(tmp_path / "numbers.trie")
    assert_compares_exactly(Trie.load(tmp_path / "numbers.trie"), values, [(v, v) for v in asked])


def test_integers_stay_exact_in_a_data_frame_with_nulls_and_in_a_merge_with_floats():
    asked = [(value, value) for value in LARGE]
    assert_compares_exactly(column(pandas.Series([*LARGE, None], dtype="Int64")), LARGE, asked)
    merged = column([*LARGE, 0]).merge(column([0.5, None], first=len(LARGE)))
    assert_compares_exactly(merged, [*LARGE, 0.5], asked)


def test_times_compare_as_moments_whatever_their_zone_or_spelling():
    texts = [
        "2020-01-01T23:00:00+09:00",
        "2020-01-01T21:00:00+00:00",
        "2020-01-01T21:00:00Z",
        "2020-01-01 21:00",
        "2020-01-01T16:00:00.000-05:00",
        "2020-01-01T21:00:00.5Z",
        "2020-01-02T05:00:00+0900",
        "1969-12-31T23:59:59.25",
        "2020-01-02T00:00:00",
    ]
    times = list(map(datetime.datetime.fromisoformat, texts))
    meant = [time if time.tzinfo else time.replace(tzinfo=datetime.UTC) for time in times]
    for values in texts, times, [[text] for text in texts]:
        assert_compares_exactly(
            column([*values, None]), meant, list(zip(texts, meant, strict=True))
        )


def test_strings_that_are_no_dates_compare_as_text():
    texts = ["2020-01-02T05:00:00+09:00", "2020-01-01", "soon", "1999-13-45T00:00"]
    asked = ["2020-01", "2020", "soon"]
    assert_compares_exactly(column([*texts, None]), texts, [(text, text) for text in asked])


def test_a_merge_refuses_two_tokenizers_and_remembers_one():
    gpt2, t5 = "openai-community/gpt2", "google-t5/t5-small"
    paris, rome = (Trie.from_strings([city], gpt2) for city in ("Paris", "Rome"))
    check_tokenizer(paris.merge(rome), gpt2)
    with refused("another tokenizer"):
        check_tokenizer(paris.merge(rome), t5)
    with refused("different tokenizers"):
        paris.merge(Trie.from_strings(["Rome"], t5))
    released = Trie.load(FOLDER / "v1-text.trie")
    with refused("Give merge the tokenizer"):
        released.merge(rome)
    assert released.merge(rome, tokenizer=gpt2).sequences("Rome") == rome.sequences("Rome")
    with refused("different tokenizers"):
        released.merge(Trie.from_strings(["Rome"], t5), tokenizer=t5)


SHOP = Trie.from_sequences(
    [[1], [2], [3]], attributes={"price": np.float32([19.99, 5, np.nan]), "kind": ["a", "b", None]}
)


def nested(depth):
    where = {"kind": "a"}
    for _ in range(depth - 1):
        where = {"$or": [where]}
    return where


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"prize": 1}, "unknown attribute 'prize'. This trie has: price, kind"),
        ({"price": {"$near": 1}}, "unknown operator"),
        ({"price": "5"}, "price holds numbers, not '5'"),
        ({"price": True}, "price holds numbers"),
        ({"kind": ["a"]}, "Use .in for any of several"),
        ({"kind": {"$in": "a"}}, "takes a list"),
        ({"price": {"$lt": None}}, "cannot compare"),
        ({"price": float("nan")}, "cannot be compared"),
        ({"$or": []}, "takes a list of filters"),
        ({"$not": {}}, "cannot stand here"),
        ("kind = a", "must map attributes"),
        (nested(17), "more than 16 deep"),
        (nested(100_000), "more than 16 deep"),
        ({"$or": [{"kind": "a"}] * 257}, "over 256 conditions"),
        ({"price": {"$in": range(10**12)}}, "100,000 values"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_bad_filter_is_refused(where, message):
    with refused(message, (ValueError, TypeError)):
        SHOP.filter(where=where)


def test_filters_at_the_limits_pass():
    for where in nested(16), {"$or": [{"kind": "a"}] * 256}, {"price": 19.99}:
        assert list(SHOP.filter(where=where).items()) == [(0, [1])]
    assert SHOP.filter(where={}) is SHOP


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"a": [1]}, "1 values for 2 items"),
        ({"a": [1, "x"]}, "row 1: the attribute 'a' mixes numbers and strings"),
        ({"a": [{}, 1]}, "row 0: the attribute 'a' is {}"),
        ({"a": [["x"], [1]]}, "row 1"),
        ({"$a": [1, 1]}, "cannot name an attribute"),
        ({"a": [1, 2**63]}, "over 63 bits"),
        ({"a": [1, 2]}, "the rows of item 'x' differ in the attribute 'a'"),
    ],
)
def test_bad_attributes_are_refused(attributes, message):
    with refused(message, (ValueError, TypeError)):
        Trie.from_sequences([[1], [2]], item_ids=["x", "x"], attributes=attributes)


def test_strict_refuses_an_unknown_id_but_not_one_that_where_drops():
    assert len(SHOP.filter(where={"kind": "a"}, exclude=[1, "2"], strict=True)) == 1
    with refused("include: the trie has no item 7, nor 1 more"):
        SHOP.filter(include=[0, 7, "x"], strict=True)


def test_a_where_is_worked_out_once_and_the_cache_is_bounded(monkeypatch):
    calls, evaluate = [], view.evaluate
    monkeypatch.setattr(
        view, "evaluate", lambda *a: (calls.append(time.sleep(0.05)), evaluate(*a))[1]
    )
    monkeypatch.setattr(view, "MOST_ENTRIES", 2)
    trie = Trie.from_sequences([[n] for n in range(9)], attributes={"n": range(9)})

    def above(n, exclude=None):
        return trie.filter(exclude=exclude).filter(where={"n": {"$gt": n}})

    with ThreadPoolExecutor(4) as pool:
        assert len({id(contents_of(each)) for each in pool.map(above, [0] * 4)}) == 1
    assert (len(above(0, exclude=[8])), len(calls)) == (7, 1)
    assert ([len(above(n)) for n in (1, 2, 0)], len(calls)) == ([7, 6, 8], 4)


def test_a_merge_keeps_the_attributes_of_a_replaced_id_that_the_other_lacks():
    columns = {"recalled": [True, False], "kind": ["x", None], "tags": [["a", "b"], ["c"]]}
    old = Trie.from_sequences([[1], [2]], item_ids=["a", "b"], attributes=columns)
    merged = old.merge(Trie.from_sequences([[3], [4], [5], [6]], item_ids=["c", "a", "a", "b"]))
    wheres = {"recalled": {"$ne": True}, "kind": None}, {"kind": "x", "tags": "b"}, {"tags": None}
    assert ["".join(n for n, _ in merged.filter(where=w).items()) for w in wheres] == [
        "cb",
        "aa",
        "c",
    ]


def test_a_merge_refuses_row_numbers_and_another_spelling(tmp_path):
    Trie.from_sequences([[3]]).save(tmp_path / "new.trie")
    old = Trie.from_sequences([[1], [2]])
    for new in Trie.load(tmp_path / "new.trie"), Trie.load(FOLDER / "v1-rows.trie"):
        with refused("row numbers.*item_ids"):
            old.merge(new)
    assert old.merge(Trie.from_sequences([[3]], item_ids=[0])).lookup([3]) == [0]
    paris = Trie.from_strings(["Paris"], "openai-community/gpt2", prefix=" ")
    with refused("spelled with --prefix ' ', and the other's with --prefix ''"):
        paris.merge(Trie.from_strings(["Rome"], "openai-community/gpt2"))
