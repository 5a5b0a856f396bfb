"""Folders of parts, archives, and the formats of Arrow and NumPy that hold several columns."""

import io
import zipfile
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backports import zstd
from pyarrow import feather

from gen_plugins import Trie
from tests.catalog.support import CODES, IDS, items_of
from tests.catalog.test_arrays import BY_ID, BY_ROW, ID_ARRAY, MATRIX, Trap, arrow, safetensors
from tests.oracles import refused

TABLE = pa.table({"id": ID_ARRAY, "codes": CODES})
CSV = "id,codes\n" + "".join(f'{id},"{row}"\n' for id, row in zip(IDS, CODES, strict=True))


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def spark(folder):
    folder.mkdir(exist_ok=True)
    for number, first, count in (2, 0, 3), (9, 3, 0), (10, 3, 5):
        pq.write_table(TABLE.slice(first, count), folder / f"part-{number}.c000.snappy.parquet")
        (folder / f".part-{number}.c000.snappy.parquet.crc").write_bytes(b"crc")
    (folder / "_SUCCESS").touch()


def test_a_folder_of_parts_in_their_order(read):
    assert read("a.parquet", spark, id_column="id") == BY_ID
    assert read("out", spark, column="codes") == BY_ROW


def test_partitions_are_columns(tmp_path):
    kinds, years = ["a b", "007", None, "a/b"] * 2, [2024] * 4 + [2025] * 4
    table = TABLE.append_column("kind", [kinds]).append_column("year", [years])
    pq.write_to_dataset(table, tmp_path, ["kind", "year"])
    trie = Trie.from_catalog(tmp_path, id_column="id", attribute=["kind", "year"])
    for id, kind, year, row in zip(IDS, kinds, years, CODES, strict=True):
        assert list(trie.filter(where={"kind": kind, "year": year}).items()) == [(id, row)]


@pytest.mark.parametrize(
    ("spoil", "message", "kind"),
    [
        (lambda folder: (folder / "_delta_log").mkdir(), "is a Delta table", ValueError),
        (lambda folder: (folder / "_temporary").mkdir(), "still being written", ValueError),
        (lambda folder: (folder / "a.csv").touch(), "a.csv is not a Parquet part", OSError),
        (lambda folder: arrow(codes=CODES)(folder / "z"), "z has other columns than", ValueError),
        (lambda folder: (folder / "z").write_bytes(b"PAR1\x15"), "cannot read .*z as", ValueError),
    ],
)
def test_a_folder_that_is_not_one_table(tmp_path, spoil, message, kind):
    spark(tmp_path)
    spoil(tmp_path)
    with refused(message, kind):
        Trie.from_catalog(tmp_path, column="codes")


def test_zstd_in_any_number_of_frames(read):
    frames = zstd.compress(CSV[:30].encode()) + zstd.compress(CSV[30:].encode())
    assert read("a.csv.zst", frames, id_column="id") == BY_ID
    with refused("cut off or damaged"):
        read("a.csv.zst", frames[:-4], id_column="id")


def test_a_zip_of_one_file(read, tmp_path):
    files = {"shop/": "", "shop/a.CSV": CSV, "__MACOSX/shop/._a.CSV": "x", "shop/.DS_Store": "x"}
    assert read("b.ZIP", zipped(files), id_column="id") == BY_ID
    np.save(tmp_path / "a.npy", MATRIX)
    assert read("b.zip", zipped({"../../a.npy": (tmp_path / "a.npy").read_bytes()})) == BY_ROW
    with refused("not a .zip of one file"):
        read("b.zip", zipped({"a.csv": CSV, "b.csv": CSV}))
    with refused("damaged"):
        read("b.zip", (data := zipped({"a.csv": CSV}))[:50] + b"\xff" + data[51:])


def stream(path):
    with pa.ipc.new_stream(path, TABLE.schema) as writer:
        writer.write_table(TABLE, max_chunksize=3)


def test_arrow_files_and_streams(read):
    for name in ("a.arrow", "a.feather", "a.bin"):
        found = read(
            name, lambda path: feather.write_feather(TABLE, path, chunksize=3), id_column=1
        )
        assert found == BY_ID
    assert read("data-00000-of-00001.arrow", stream, id_column="id") == BY_ID
    with refused("cannot read .* as Arrow"):
        read("a.arrow", b"ARROW1\0\0")


def test_npz(read, tmp_path):
    trap = np.array([Trap(tmp_path / "ran")])

    def write(path):
        np.savez_compressed(path, codes=MATRIX, id=ID_ARRAY, notes=trap)

    assert read("a.npz", write, column="codes", id_column="id") == BY_ID
    assert read("b.npz", lambda path: np.savez(path, MATRIX.T), transpose=True) == BY_ROW
    with refused("holds pickled objects"):
        read("a.npz", write, column="notes")
    with refused("not a file from numpy.savez"):
        read("a.npz", b"1,2")
    assert not (tmp_path / "ran").exists()


def test_floats_and_booleans_in_safetensors(tmp_path):
    content = safetensors(codes=MATRIX.astype("f4"), price=np.arange(8, dtype="f4") + 0.99)
    (path := tmp_path / "a.safetensors").write_bytes(content)
    trie = Trie.from_catalog(path, attribute="price")
    assert items_of(trie) == BY_ROW
    assert list(trie.filter(where={"price": 1.99}).items()) == [(1, CODES[1])]


@pytest.mark.parametrize("kind", [pa.uuid(), pa.binary(16)])
def test_ids_that_are_uuids(read, kind):
    names = ["123e4567-e89b-12d3-a456-426614174000", "00000000-0000-0000-0000-000000000001"]
    ids = pa.array([UUID(name).bytes for name in names], kind)
    found = read("a.parquet", arrow(id=ids, codes=[[1], [2]]), id_column="id")
    assert found == {(1,): names[:1], (2,): names[1:]}


def test_decimals(read):
    ids, codes = [Decimal("17.00"), Decimal(10**25)], [[Decimal("1.0")], [Decimal("2.0")]]
    for own in ids, [Decimal(17), ids[1]]:
        found = read("a.parquet", arrow(id=own, codes=codes), id_column="id")
        assert found == {(1,): [17], (2,): [str(10**25)]}
    with refused("row 0: an item id .* not Decimal"):
        read("a.parquet", arrow(id=[Decimal("1.5")], codes=[[1]]), id_column="id")


@pytest.mark.parametrize("index", [pd.Index([5, 9, 7]), pd.RangeIndex(10, 40, 10)])
@pytest.mark.parametrize("name", [None, "sku"])
@pytest.mark.parametrize("format", ["parquet", "feather"])
def test_ids_in_pandas_index(read, index, name, format):
    frame = pd.DataFrame({"codes": [[1], [2], [3]]}, index.rename(name))
    found = read(f"a.{format}", getattr(frame, f"to_{format}"), id_column=name or "index")
    assert found == {(n + 1,): [id] for n, id in enumerate(index)}
