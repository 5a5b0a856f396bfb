"""Arrays of items x levels: .npy, .npz, .pt and safetensors."""

import pickle
import re
import sys
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gen_plugins.catalog.batch import Account, Batch, Cells, places
from gen_plugins.catalog.columns import Choice, choose, looks_transposed, names_in
from gen_plugins.catalog.limits import ARRAY_ROWS
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.readers import PICKLE_ADVICE
from gen_plugins.catalog.source import first_bytes, parsing, uncompressed
from gen_plugins.errors import InputError, InputTypeError, require
from gen_plugins.rows import safetensors
from gen_plugins.rows.arrays import Array

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit.
_FLOATS = ("torch.float16", "torch.float32", "torch.float64")


class _Rounded(np.ndarray):
    """Marks float32 values that were widened from a type such as bfloat16."""


def read_npy(path: Path, options: Options, _: Account) -> Iterator[Batch]:
    _expect(path, b"\x93NUMPY", "numpy.save")
    with uncompressed(path) as plain:
        with _loading(path, "npy"):
            array = np.load(plain, mmap_mode="r", allow_pickle=False)
        fields = array.dtype.names
        yield from _batches(path, {f: array[f] for f in fields} if fields else array, options)


def read_npz(path: Path, options: Options, _: Account) -> Iterator[Batch]:
    """Only the chosen arrays are unpacked. `np.load` refuses pickles by default."""
    _expect(path, b"PK", "numpy.savez")
    with uncompressed(path) as file, _loading(path, "npz"), np.load(file) as saved:
        is_unnamed = (names := list(saved)) == ["arr_0"] and not names_in(options)
        used = [0] if is_unnamed else choose(path, names, options).used
        arrays = {n: np.asarray(saved[n]) if at in used else "" for at, n in enumerate(names)}
    yield from _batches(path, {"": arrays["arr_0"]} if is_unnamed else arrays, options)


def _expect(path: Path, signature: bytes, writer: str) -> None:
    if not first_bytes(path).startswith(signature):
        raise InputError(f"{path} is not a file from {writer}; name its format with --format")


@contextmanager
def _loading(path: Path, format: str) -> Iterator[None]:
    with parsing(path, format), warnings.catch_warnings(action="ignore"):
        try:
            yield
        except ValueError as error:
            if re.search("Python objects|Object arrays", str(error)):
                raise InputError(f"{path} holds pickled objects, {PICKLE_ADVICE}") from None
            raise


def read_pt(path: Path, options: Options, _: Account) -> Iterator[Batch]:
    torch = require("torch", "torch")
    with uncompressed(path) as plain, parsing(path, "pt"):
        try:
            with warnings.catch_warnings(action="ignore"):
                mapped = zipfile.is_zipfile(plain)
                saved = torch.load(plain, map_location="cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError:
            raise InputError(f"{path} holds more than tensors, {PICKLE_ADVICE}") from None
        if not isinstance(saved, Mapping | torch.Tensor):
            held = type(saved).__name__
            raise InputError(f"{path} holds a {held}, not a tensor or a dict of them")
        named = saved.items() if isinstance(saved, Mapping) else [("", saved)]
        arrays = {str(name): _as_array(t) for name, t in named if isinstance(t, torch.Tensor)}
        yield from _batches(path, arrays, options)


def _as_array(tensor: Any) -> Array | str:
    """Convert to NumPy. bfloat16 and the like round from 257 up, so they cannot hold codes."""
    if not tensor.is_floating_point() or str(tensor.dtype) in _FLOATS:
        return tensor.numpy(force=True)
    is_column = tensor.ndim == 1
    return tensor.float().numpy(force=True).view(_Rounded) if is_column else str(tensor.dtype)


def read_safetensors(path: Path, options: Options, _: Account) -> Iterator[Batch]:
    with uncompressed(path) as plain:
        with parsing(path, "safetensors"), open(plain, "rb") as file:
            header = safetensors.read_header(file, _MAX_HEADER_BYTES)
            header.check_spans()
            data = np.memmap(plain, np.uint8, "r")[len(header.raw) :]
            arrays = {n: header.array(n, data, safetensors.NUMBERS) for n in header.entries}
        yield from _batches(path, arrays, options)


def _batches(path: Path, saved: Array | Mapping[str, Any], options: Options) -> Iterator[Batch]:
    """Read one array [rows, levels], or named columns. An unusable one is its type's name."""
    if isinstance(saved, Mapping) and list(saved) != [""]:
        choice, arrays = choose(path, list(saved), options), list(saved.values())
        numbers = [at for at in choice.attributes.values() if _is_numeric_column(arrays[at])]
        numbers = [at for at in numbers if at not in (*choice.items, choice.ids)]
        columns = {
            at: arrays[at] if at in numbers else _checked(path, arrays[at], options)
            for at in choice.used
        }
    else:
        array = _checked(path, saved[""] if isinstance(saved, Mapping) else saved, options)
        choice, columns = Choice([0]), {0: array}
        if options.wanted:
            matrix = array if array.ndim == 2 else array[:, None]
            choice = choose(path, [None] * matrix.shape[1], options)
            columns = {at: matrix[:, at] for at in choice.used}
    rows, *others = {len(column) for column in columns.values()}
    if others:
        raise InputError(f"{path}: the arrays differ in length: {rows:,} and {others[0]:,} rows")
    for first in range(0, rows, ARRAY_ROWS):
        with parsing(path, "an array"):
            part = {at: _cells(array[first : first + ARRAY_ROWS]) for at, array in columns.items()}
        batch = choice.batch(part.__getitem__, places(path, "row", range(first, rows)))
        batch.done = min((first + ARRAY_ROWS) / rows, 1)
        yield batch


def _is_numeric_column(array: Array | str) -> bool:
    return not isinstance(array, str) and array.ndim == 1 and array.dtype.kind in "bf"


def _checked(path: Path, array: Array | str, options: Options) -> Array:
    if isinstance(array, str | _Rounded) or array.dtype.kind not in "iufUS":
        held = "rounded floats" if isinstance(array, _Rounded) else getattr(array, "dtype", array)
        raise InputTypeError(f"{path} holds {held}, but token ids and codes must be integers")
    if array.ndim not in (1, 2) or not array.size or not array.itemsize:
        problem = "is not items x levels" if array.size else "means that the catalog is empty"
        raise InputError(f"{path}: the shape {array.shape} {problem}")
    if array.ndim == 2 and looks_transposed(*array.shape) and options.transpose is None:
        raise InputError(
            f"{path}: the shape {array.shape} looks like levels x items. Pass --transpose if it "
            "is, and --no-transpose if each row is one item"
        )
    return array.T if options.transpose else array


def _cells(array: Array) -> Cells:
    if array.dtype.kind in "iubf":
        return np.ascontiguousarray(array)
    native = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind == "U" and native.ravel().view("u4").max() > sys.maxunicode:
        raise ValueError("its strings are not Unicode")
    return (np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array).tolist()
