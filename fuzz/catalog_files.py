"""Mutates catalog files of every format. Each must give a trie or one of our errors."""

import csv
import gzip
import io
import json
import lzma
import pathlib
import random
import warnings
import zipfile
from functools import cache, partial
from importlib.util import find_spec

import numpy as np
from tokenizers import Tokenizer

from gen_plugins import GenPluginsError, Trie
from gen_plugins.rows.encoder import Encoder

TEMPLATE = "<s_{level}_{code}>"
ODD_VALUES = [
    None, True, 0, -1, 1.5, 2.0, float("nan"), 2**31, 2**63, 2**64, -(2**70), "", " ", "007", "NA",
    "\ud800", "\0", "<s_0_1>", "<nope>", "1,2", "[1, 2]", "٣", '"', "a\nb", "id", "9" * 5000, [],
    [[]], [None], [1, "a"], ["a", 1], [[1], [2]], [-1], [1.5], [True], ["1", "x"], {}, {"id": 1},
    "NULL", "\\N", "[np.int64(3), np.float32(2.5)]", "{3,-1}", "[ 3. nan]", "1e99", 'a\\"b', "#a",
    [1.0], float("inf"), [1, None], "<s_0_1>|<s_0_2>", "['<s_0_1>', None]", "[]", "0", "[[1]]", "²",
    "3/5/2024", "31/2/24", "2024-03-05", "5 Mar 2024 10:00 +9999", "May 5, 2024 1e999",
]  # fmt: skip
ODD_BYTES = [b'"', b",", b";", b"\t", b"\n", b"\r", b"\0", b"\xff", b"[" * 3000, b"{", b"-", b"9"]
ODD_OPTIONS = {
    "format": [
        "text",
        "csv",
        "tsv",
        "json",
        "jsonl",
        "npy",
        "parquet",
        "safetensors",
        "",
        "id-text",
        "npz",
        "arrow",
    ],
    "column": [(), 0, 1, "2", "ITEM", "id", "key", "value", [1, 2], ["item", "id"], ""],
    "id_column": [None, 1, 2, "id", "item", "key", "value"],
    "header": [True, False],
    "delimiter": [";", " ", "\t", "1", "é", "::", ", ", "\\"],
    "list_separator": ["|", ",", " "],
    "aliases": ["id", 1, "item"],
    "date_format": ["%d/%m/%Y", "%Y%Y", "%Y%", ""],
    "mid_text": [True],
    "id_type": ["int", "text"],
    "encoding": ["cp1252", "utf-16", "ascii", "utf-7", "idna", "unicode_escape"],
    "transpose": [True, False],
    "skip_empty": [True],
    "skip_unknown": [True],
    "padding": [-1, 0, 2**63, "nan", "<s_0_1>", ""],
    "comment": ["#", "1", '"'],
    "escape": [True, False],
    "attribute": ["id", 1, 3, "index", "x=2"],
    "kind": ["text", "tokens", "ids"],
    "template": [TEMPLATE, ["<s_0_{code}>", "<s_1_{code}>"], "{code:03d}", "{", "\ud800{code}"],
    "offsets": [[5], [0, 10, 20], [-3], [2**31 - 1]],
    "prefix": [" ", ["", " "], "<s_0_0>", "\ud800", "<\ud800>"],
    "suffix_ids": [[1], [2**31 - 1]],
    "tokenizer": [None],
}


def tokenizer_json() -> str:
    """A token for each byte, and for ten codes on each of three levels."""
    codes = [TEMPLATE.format(level=level, code=code) for level in range(3) for code in range(10)]
    alphabet = [*range(33, 127), *range(161, 173), *range(174, 324)]  # GPT-2's names for bytes.
    tokens = [*map(chr, alphabet), *codes]
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    vocabulary = {token: at for at, token in enumerate(tokens)}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [{"id": vocabulary[code], "content": code} | plain for code in codes],
            "pre_tokenizer": by_bytes,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        }
    )


@cache
def _encoder() -> Encoder:
    return Encoder(Tokenizer.from_str(tokenizer_json()))


def fuzz_one(rng: random.Random, folder: pathlib.Path) -> None:
    extension, write = rng.choice(list(_WRITERS.items()))
    data, options = write(rng, *_catalog(rng))
    for _ in range(rng.choice([0, 0, 1, 2, 5])):
        data = _mutated(rng, data)
    if rng.random() < 0.2:
        data, extension = rng.choice(
            [
                (gzip.compress(data, mtime=0), extension),
                (lzma.compress(data, preset=0), extension),
                (_zipped(f"a.{extension}", data), "zip"),
            ]
        )
        data = rng.choice([data, _mutated(rng, data)])
    for name in rng.sample(sorted(ODD_OPTIONS), rng.choice([0, 0, 1, 2, 3])):
        options[name] = rng.choice(ODD_OPTIONS[name])
    path = folder / f"catalog.{extension}"
    path.write_bytes(data)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            trie = Trie.from_catalog(path, **{"tokenizer": _encoder()} | options)
    except GenPluginsError:
        return
    except Exception as error:
        error.add_note(f"{path.name} with {options!a}: {data[:500]!r}")
        raise
    tokens: list[int] = []
    while tokens not in trie and len(tokens) < 50:
        tokens.append(rng.choice(trie.next_tokens(tokens)))
    assert trie.lookup(tokens) or trie.next_tokens(tokens), "a branch ends without an item"


def _catalog(rng):
    """Ids and items of one kind, with a few odd values among them."""
    codes = [[rng.randrange(10) for _ in range(3)] for _ in range(rng.randint(1, 6))]
    tokens = [[TEMPLATE.format(level=n, code=c) for n, c in enumerate(row)] for row in codes]
    titles = [f"Café {row[0]}" for row in codes]
    items = rng.choice([codes, tokens, titles, list(map(str, codes)), list(map("".join, tokens))])
    ids = [rng.randrange(100) for _ in items]
    for column in rng.choices([ids, items], k=rng.choice([0, 0, 1, 2])):
        column[rng.randrange(len(column))] = rng.choice(ODD_VALUES)
    return ids, items


def _mutated(rng, data):
    at = rng.randint(0, len(data))
    end = at + rng.choice([0, 1, 1, 4, 20, len(data)])
    put = rng.choice([b"", rng.randbytes(1), rng.choice(ODD_BYTES), data[at // 2 : at]])
    return data[:at] + put + data[end:]


def _zipped(name, data):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _encoded(rng, text):
    return text.encode(rng.choice(["utf-8"] * 5 + ["utf-8-sig", "utf-16", "utf-16-be"]), "replace")


def _text(rng, ids, items):
    return _encoded(rng, "\n".join(map(str, items))), {}


def _table(rng, ids, items):
    text, named = io.StringIO(), rng.random() < 0.5
    rows = [("id", "item")] * named + list(zip(ids, items, strict=True))
    csv.writer(text, delimiter=rng.choice(",;\t")).writerows(rows)
    return _encoded(rng, text.getvalue()), {"id_column": "id" if named else 1}


def _json_lines(rng, ids, items):
    rows, options = rng.choice(_json_shapes(ids, items)[:3])
    return _encoded(rng, "\n".join(map(json.dumps, rows))), options


def _json(rng, ids, items):
    value, options = rng.choice(_json_shapes(ids, items))
    return _encoded(rng, json.dumps(value, indent=rng.choice([None, 1]))), options


def _json_shapes(ids, items):
    pairs = list(zip(ids, items, strict=True))
    return [
        (items, {}),
        (pairs, {"id_column": 1}),
        ([{"id": id, "item": item} for id, item in pairs], {"id_column": "id"}),
        ({str(id): item for id, item in pairs}, {}),
        ({str(id): {"item": item} for id, item in pairs}, {}),
        ({str(item).strip("[]"): id for id, item in pairs}, {}),
        ({"id": ids, "item": items}, {"id_column": "id"}),
        ({"version": 1, "items": items}, {}),
        ({str(row): pair for row, pair in enumerate(pairs)}, {"column": "2"}),
        ({"columns": ["id", "item"], "index": ids, "data": pairs}, {"id_column": "id"}),
    ]


def _array(rng):
    shape = rng.choice([(5, 3)] * 5 + [(3, 40), (4,), (), (0, 3), (2, 0), (2, 2, 2)])
    dtype = rng.choice(
        ["<i8"] * 5 + ["u1", "i1", ">i4", "<u8", "<f4", "<f2", "?", "U3", "S3", "i4,i8"]
    )
    return np.random.default_rng(rng.getrandbits(32)).integers(0, 10, shape).astype(dtype)


def _npy(rng, ids, items):
    data = io.BytesIO()
    np.save(data, rng.choice([_array(rng), _array(rng).T, _array(rng), np.array([None])]))
    return data.getvalue(), {}


def _npz(rng, ids, items):
    return _zipped("arr_0.npy", _npy(rng, ids, items)[0]), {}


def _safetensors(rng, ids, items):
    array = _array(rng)
    dtype = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
    entry = {"dtype": dtype, "shape": array.shape, "data_offsets": [0, array.nbytes]}
    if rng.random() < 0.3:
        entry[rng.choice(list(entry))] = rng.choice(ODD_VALUES)
    header = json.dumps({"item": entry}).encode()
    return len(header).to_bytes(8, "little") + header + array.tobytes(), {}


def _parquet(rng, ids, items):
    from pyarrow import parquet

    return _columns(parquet.write_table, ids, items)


def _arrow(rng, ids, items):
    from pyarrow import feather

    return _columns(partial(feather.write_feather, compression="uncompressed"), ids, items)


def _columns(write, ids, items):
    import pyarrow as pa

    def column(values):
        try:
            return pa.array([None if value == {} else value for value in values])
        except (OverflowError, TypeError, ValueError):
            return pa.array(map(ascii, values))

    data = io.BytesIO()
    write(pa.table({"id": column(ids), "item": column(items)}), data)
    return data.getvalue(), {"id_column": "id"}


def _pt(rng, ids, items):
    import torch

    data, codes = io.BytesIO(), torch.arange(12).reshape(4, 3) % 10
    saved = [codes, codes.T, codes.bfloat16(), codes.to_sparse(), {"item": codes, 1: 2}, items]
    torch.save(rng.choice(saved), data, _use_new_zipfile_serialization=rng.random() < 0.7)
    return data.getvalue(), {}


_WRITERS = {
    "txt": _text,
    "csv": _table,
    "tsv": _table,
    "json": _json,
    "jsonl": _json_lines,
    "npy": _npy,
    "npz": _npz,
    "safetensors": _safetensors,
    **({"parquet": _parquet, "arrow": _arrow} if find_spec("pyarrow") else {}),
    **({"pt": _pt} if find_spec("torch") else {}),
}
