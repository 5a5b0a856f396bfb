import multiprocessing
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gen_plugins import Trie
from gen_plugins.trie.fit import check_model
from tests import oracles
from tests.oracles import catalogs, refused


def assert_holds(trie, rows):
    """`rows` are the `(id, sequence)` pairs that the trie should hold, in order."""
    sequences = [tokens for _, tokens in rows]
    assert len(trie) == len(set(map(tuple, sequences)))
    assert trie.max_length == max(map(len, sequences))
    for prefix in oracles.prefixes(sequences):
        for tokens in (prefix, *((*prefix, extra) for extra in range(5))):
            items = list(dict.fromkeys(name for name, s in rows if tuple(s) == tokens))
            assert trie.lookup(tokens) == items
            assert (tokens in trie) == bool(items)
            assert trie.next_tokens(tokens) == oracles.next_tokens(sequences, tokens)


ID_KINDS = [
    st.integers(-3, 9),
    st.sampled_from([0, 5, 2**63 - 1, 2**63, 2**64 - 1]),
    st.sampled_from([-1, 2**63, 4]),
    st.sampled_from(["", "a", "007", "7", "é😀", "NA"]),
    st.sampled_from([1, "x", "01", -2]),
]


@st.composite
def named_catalogs(draw):
    sequences = draw(catalogs())
    kind = draw(st.sampled_from([None, *ID_KINDS]))
    ids = None if kind is None else [draw(kind) for _ in sequences]
    rows = list(zip(ids or range(len(sequences)), sequences, strict=True))
    return Trie.from_sequences(sequences, item_ids=ids), rows


@given(named_catalogs())
def test_equals_a_plain_list(catalog):
    assert_holds(*catalog)


@given(catalog=named_catalogs(), mmap=st.booleans())
def test_survives_its_file(tmp_path, catalog, mmap):
    trie, rows = catalog
    trie.save(tmp_path / "a.trie")
    assert_holds(Trie.load(tmp_path / "a.trie", mmap=mmap), rows)


@given(catalog=named_catalogs(), data=st.data())
def test_filters_equal_a_rebuilt_trie(tmp_path, catalog, data):
    trie, rows = catalog
    known = st.sampled_from([name for name, _ in rows])
    names = st.lists(known | known.map(str) | st.sampled_from(["no", 99, -7, 2**64 - 2]))
    for _ in range(3):
        include, exclude = data.draw(st.none() | st.none() | names), data.draw(st.none() | names)
        if include is not None:
            rows = [row for row in rows if str(row[0]) in map(str, include)]
        rows = [row for row in rows if str(row[0]) not in map(str, exclude or ())]
        if not rows:
            with refused("leaves no item"):
                trie.filter(include=include, exclude=exclude)
            return
        trie = trie.filter(include=include, exclude=exclude)
        assert_holds(trie, rows)
    trie.save(tmp_path / "filtered.trie")
    assert_holds(Trie.load(tmp_path / "filtered.trie"), rows)


@pytest.mark.parametrize("highest", [3, 300, 5000, 2**31 - 1])
def test_large_groups_sort_over_any_token_range(highest):
    rng = np.random.default_rng(highest)
    alphabet = np.append(rng.integers(0, highest, 60), [0, highest])
    sequences = [rng.choice(alphabet, rng.integers(1, 4)).tolist() for _ in range(5000)]
    trie, expected = Trie.from_sequences(sequences), {}
    for row, tokens in enumerate(sequences):
        expected.setdefault(tuple(tokens), []).append(row)
    assert len(trie) == len(expected)
    assert {tokens: trie.lookup(tokens) for tokens in expected} == expected


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64", "uint64", ">i4"])
def test_arrays_of_any_integer_type_and_layout(dtype):
    matrix = np.array([[3, 1, 3], [2, 1, 2]], dtype).T
    assert_holds(Trie.from_sequences(matrix), list(enumerate(matrix.tolist())))


def test_an_array_costs_no_python_object_per_item():
    matrix = np.random.default_rng(0).integers(300, 556, (200_000, 4), dtype=np.int32)
    tracemalloc.start()
    Trie.from_sequences(matrix)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak / len(matrix) < 110  # One list of four ints alone takes 200.


def test_an_integer_and_its_digits_name_one_item():
    trie = Trie.from_sequences([[1], [1], [2], [3]], item_ids=[17, "17", "017", "x"])
    assert trie.lookup([1]) == [17]
    assert trie.filter(exclude=["17"]).next_tokens([]) == [2, 3]
    assert Trie.from_sequences([[1], [2]]).filter(include=["1", "00"]).next_tokens([]) == [2]


def test_impossible_tokens_are_off_the_trie():
    trie = Trie.from_sequences([[1, 2]])
    for tokens in ([-1], [2**32 + 1], [2**70], [1, 2, 3]):
        assert (trie.next_tokens(tokens), trie.lookup(tokens), tokens in trie) == ([], [], False)
    for tokens in ("ab", [1.0], 1, None):
        with refused("list of token ids", TypeError):
            trie.next_tokens(tokens)


@pytest.mark.parametrize(
    ("sequences", "ids", "message", "kind"),
    [
        ([], None, "catalog is empty", ValueError),
        (np.empty((0, 3)), None, "catalog is empty", ValueError),
        ([[1], []], None, "row 1: the item is empty", ValueError),
        (np.empty((2, 0), int), None, "row 0: the item is empty", ValueError),
        ([[1], [2], [3, -4]], None, "row 2: token id -4 is negative", ValueError),
        (np.array([[1, 2], [-1, 2]]), None, "row 1: token id -1 is negative", ValueError),
        ([[1], [2**31]], None, "row 1: token id 2147483648 is above", ValueError),
        ([[1], [2**80]], None, "row 1: a token id is outside", ValueError),
        ([[1], [1] * 65_001], None, "row 1: .* limit is 65,000", ValueError),
        ([[1], [2.0]], None, "row 1: .* not a list of integer", TypeError),
        ([[1], [True]], None, "row 1: .* boolean", TypeError),
        ([[1], {2, 3}], None, "row 1: .* no order", TypeError),
        ([[1], None], None, "row 1: None is not a list", TypeError),
        ([1, 2], None, "row 0: 1 is not a list", TypeError),
        (["ab"], None, "row 0 is text", TypeError),
        (np.array([[1.0], [2.5]]), None, "row 1: .* float64", TypeError),
        (np.arange(3), None, r"shape \(3,\)", ValueError),
        (None, None, "must be lists", TypeError),
        ([[1], [2]], [1], "1 item ids for 2 items", ValueError),
        ([[1], [2]], [1, 2.5], "row 1: an item id is an int or a string", TypeError),
        ([[1], [2]], "ab", "must be a list", TypeError),
        ([[1]], [2**64], "over 64 bits", ValueError),
        ([[1]], ["\ud800"], "not valid Unicode", ValueError),
    ],
)
def test_bad_catalogs_name_the_cause(sequences, ids, message, kind):
    with refused(message, kind):
        Trie.from_sequences(sequences, item_ids=ids)


def test_a_misfit_with_the_model_names_the_item():
    trie = Trie.from_sequences([[1, 2], [3, 9, 4], [5, 700]])
    with refused(r"row 1 holds the EOS token \(9\)"):
        check_model(trie, (9,), 1000)
    with refused("row 2 holds token id 700, beyond the model's vocabulary of 100"):
        check_model(trie, (0,), 100)
    check_model(trie.filter(exclude=[1, 2]), (9,), 100)


def test_is_shared_among_threads_and_sent_to_processes():
    matrix = np.random.default_rng(1).integers(0, 9, (2000, 4))
    trie = Trie.from_sequences(matrix, item_ids=[f"sku{n}" for n in range(2000)])
    trie = trie.filter(exclude=["sku1"])
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(trie.lookup, matrix))
    assert [f"sku{n}" in items for n, items in enumerate(found)] == [n != 1 for n in range(2000)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        assert list(processes.map(trie.lookup, matrix, chunksize=1000)) == found
