"""Arrays as one buffer, to hand to another of our own processes. It is not checked on reading."""

import json
from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np

from gen_plugins.rows.arrays import Array


def pack(arrays: Iterable[Array]) -> bytes:
    """A header with each array's type and shape, and then their bytes, aligned to 8."""
    arrays = list(arrays)
    header = json.dumps([(array.dtype.str, array.shape) for array in arrays]).encode()
    parts = len(header).to_bytes(8, "little"), header, *(array.tobytes() for array in arrays)
    return b"".join(piece for part in parts for piece in (part, bytes(-len(part) % 8)))


def unpack(buffer: Any) -> list[Array]:
    """The arrays that `pack` was given, as views of the buffer."""
    arrays, at = [], 8 + int.from_bytes(buffer[:8], "little")
    for dtype, shape in json.loads(buffer[8:at]):
        at += -at % 8
        arrays.append(np.frombuffer(buffer, dtype, prod(shape), at).reshape(shape))
        at += arrays[-1].nbytes
    return arrays
