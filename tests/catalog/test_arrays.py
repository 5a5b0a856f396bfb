import gzip
import json
import pickle
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gen_plugins import Trie
from gen_plugins.catalog.formats import parquet, tensors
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

ROOT = Path(__file__).parents[2]
MATRIX, ID_ARRAY = np.array(CODES), np.array(IDS, np.uint64)
BY_ROW = items_of(Trie.from_sequences(CODES))
BY_ID = items_of(Trie.from_sequences(CODES, item_ids=IDS))


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(tensors, "ARRAY_ROWS", 3)
    monkeypatch.setattr(parquet, "ARRAY_ROWS", 3)


def npy(array):
    return lambda path: np.save(path, array)


def safetensors(**arrays):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, array in arrays.items():
        dtype, span = f"{array.dtype.kind.upper()}{8 * array.itemsize}", [end, end + array.nbytes]
        header[name], end = {"dtype": dtype, "shape": array.shape, "data_offsets": span}, span[1]
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + b"".join(a.tobytes() for a in arrays.values())


def arrow(**columns):
    return lambda path: pq.write_table(pa.table(columns), path, row_group_size=5)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("dtype", ["u1", "i2", ">i4", "i8", "u8"])
def test_npy_in_either_direction(read, dtype):
    assert read("a.npy", npy(MATRIX.astype(dtype))) == BY_ROW
    assert read("a.npy", npy(MATRIX.astype(dtype).T), transpose=True) == BY_ROW


def test_npy_with_ids_in_a_column_or_a_field(read):
    wide = np.column_stack([MATRIX.astype(np.uint64), ID_ARRAY])
    assert read("a.npy", npy(wide), column=[1, 2, 3], id_column=4) == BY_ID
    records = np.array(list(zip(IDS, CODES, strict=True)), [("id", "u8"), ("codes", "i4", 3)])
    assert read("a.npy", npy(records), id_column="id") == BY_ID


def test_npy_of_strings(read):
    assert read("a.npy", npy(np.array(TITLES))) == items_of(Trie.from_strings(TITLES, ENCODER))
    assert read("a.npy", npy(np.array(TOKENS))) == items_of(Trie.from_sequences(SEQUENCES))


def test_a_compressed_or_misnamed_array(read, tmp_path):
    np.save(tmp_path / "a.npy", MATRIX)
    assert read("b.NPY.gz", gzip.compress((tmp_path / "a.npy").read_bytes())) == BY_ROW
    assert read("codes.bin", (tmp_path / "a.npy").read_bytes()) == BY_ROW


def test_a_wide_array_must_say_which_way_it_runs(read):
    wide = np.arange(120).reshape(3, 40)
    with refused(r"\(3, 40\) looks like levels x items. Pass --transpose"):
        read("a.npy", npy(wide))
    assert read("a.npy", npy(wide), transpose=False) == items_of(Trie.from_sequences(wide))


def test_safetensors(read):
    assert read("a.safetensors", safetensors(codes=MATRIX.T.copy()), transpose=True) == BY_ROW
    content = safetensors(codebook=np.ones(5, "f4"), codes=MATRIX.astype("i2"), ids=ID_ARRAY)
    assert read("a.safetensors", content, column="codes", id_column="ids") == BY_ID


@pytest.mark.engine
def test_what_torch_saves(read, tmp_path):
    import torch
    from safetensors.torch import save_file

    codes = torch.tensor(CODES)
    assert read("a.pt", lambda path: torch.save(codes.T, path), transpose=True) == BY_ROW
    saved = {"step": 3, "weights": torch.ones(2).bfloat16(), "codes": codes}
    assert read("b.pth", lambda path: torch.save(saved, path), column="codes") == BY_ROW
    old = {"_use_new_zipfile_serialization": False}
    assert read("c.pt", lambda path: torch.save(codes, path, **old)) == BY_ROW
    assert read("a.safetensors", lambda path: save_file({"codes": codes}, path)) == BY_ROW
    with refused("holds more than tensors.*Export it"):
        read("d.pt", lambda path: torch.save(Trap(tmp_path / "ran"), path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["a.pkl", "a.txt", "a.json", "a.bin", "a.npy"])
def test_a_pickle_is_refused_and_never_run(read, tmp_path, name):
    trap = Trap(tmp_path / "ran")
    with refused("is a pickle.*numpy.save"):
        read(name, pickle.dumps(trap))
    with refused("holds pickled objects.*numpy.save"):
        read("objects.npy", npy(np.array([trap])))
    assert not trap.path.exists()


@pytest.mark.parametrize("list_type", ["list", "large", "fixed"])
def test_parquet_lists(read, list_type):
    types = {"list": pa.list_(pa.int64()), "large": pa.large_list(pa.uint8())}
    codes = pa.array(CODES, types.get(list_type, pa.list_(pa.int16(), 3)))
    assert read("a.parquet", arrow(Codes=codes, id=ID_ARRAY), id_column="ID") == BY_ID
    assert read("a.parquet", arrow(codes=codes, __index_level_0__=ID_ARRAY)) == BY_ROW


def test_parquet_text_tokens_and_levels(read):
    names = [f"B{id:03}" for id in IDS]
    levels = dict(zip("abc", MATRIX.T, strict=True))
    raw = [title.encode() for title in TITLES]
    write = arrow(id=names, title=TITLES, raw=raw, tokens=TOKENS, **levels)
    by_title = items_of(Trie.from_strings(TITLES, ENCODER, item_ids=names))
    assert read("a.parquet", write, column="title", id_column="id") == by_title
    assert read("a.parquet", write, column="raw", id_column="id") == by_title
    expected = items_of(Trie.from_sequences(SEQUENCES))
    assert read("a.parquet", write, column="tokens") == expected
    assert read("a.parquet", write, column=list("abc"), template=TEMPLATE) == expected


def test_parquet_ids_stored_as_decimals(read):
    assert read("a.parquet", arrow(id=[*map(Decimal, IDS)], codes=CODES), id_column="id") == BY_ID


def test_parquet_gaps(read):
    write = arrow(id=[5, 6, 7, 8, 9], codes=[[1], None, [2, 3], [], [4]])
    with refused("row 1: the item is empty"):
        read("a.parquet", write, id_column="id")
    found = read("a.parquet", write, id_column="id", skip_empty=True)
    assert found == {(1,): [5], (2, 3): [7], (4,): [9]}
    with refused("row 4: the item has no id"):
        read("a.parquet", arrow(id=[1, 2, 3, 4, None], codes=[[1]] * 5), id_column="id")
    with refused("cannot read .* as Parquet"):
        read("a.parquet", b"PAR1")


@pytest.mark.parametrize(
    ("name", "content", "options", "message", "kind"),
    [
        ("a.npy", npy(MATRIX / 2), {}, r"row 0: 1\.5 is not whole.* integers", TypeError),
        ("a.npy", npy(np.ones((2, 2, 2), int)), {}, "is not items x levels", ValueError),
        ("a.npy", npy(np.ones((0, 3), int)), {}, "the catalog is empty", ValueError),
        ("a.npy", npy(np.array([[1]] * 4 + [[-1]])), {}, "row 4: .* -1 is negative", ValueError),
        ("a.npy", b"\x93NUMPY\x01\x00", {}, "cannot read .* as npy", ValueError),
        ("a.npy", b"1,2,3", {}, "not a file from numpy.save", ValueError),
        ("a.safetensors", safetensors(a=MATRIX)[:-1], {}, "cut off", ValueError),
        ("a.safetensors", safetensors(a=MATRIX, b=MATRIX), {}, "--column", ValueError),
        (
            "a.safetensors",
            safetensors(a=MATRIX, b=ID_ARRAY[:3]),
            {"id_column": "b"},
            "differ in length",
            ValueError,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_or_unclear_is_named(read, name, content, options, message, kind):
    with refused(message, kind):
        read(name, content, **options)


def test_only_parquet_and_pt_need_an_extra(tmp_path):
    np.save(tmp_path / "a.npy", MATRIX)
    (tmp_path / "a.safetensors").write_bytes(safetensors(a=MATRIX))
    for extension in ("txt", "tsv", "jsonl", "csv", "pt", "parquet"):
        (tmp_path / f"a.{extension}").write_text("[1, 2]\n" if extension != "csv" else "1 2\n")
    (tmp_path / "a.json").write_text("[[1, 2]]")
    code = """if True:
        import pathlib, sys
        class Absent:
            def find_spec(self, name, *rest):
                if name in ("pyarrow", "safetensors", "torch", "transformers"):
                    raise ModuleNotFoundError(name=name)
        sys.meta_path.insert(0, Absent())
        from gen_plugins import Trie
        for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
            try:
                Trie.from_catalog(path)
            except ImportError as error:
                print(path.name, error)
    """
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=ROOT, text=True)
    needs_pyarrow, needs_torch = output.splitlines()
    assert needs_pyarrow.startswith("a.parquet") and "'pyarrow' extra" in needs_pyarrow
    assert needs_torch.startswith("a.pt") and "'torch' extra" in needs_torch
