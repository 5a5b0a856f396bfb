"""The arrays of a trie file, handed out only once their type and size have been checked."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array


@dataclass
class CheckedArrays:
    """A file's arrays and metadata. If it is `trusted`, no check reads a whole array."""

    path: Path
    arrays: dict[str, Array]
    metadata: dict[str, str]
    trusted: bool

    def scan(self, holds: Callable[[], object], problem: str) -> None:
        """Like `need`, for a check that reads a whole array. A trusted file skips it."""
        self.need(self.trusted or holds(), problem)

    def need(self, holds: object, problem: str) -> None:
        """Unless `holds` is true, raises the error for a broken file, which names `problem`."""
        if not holds:
            raise InputError(f"{self.path} has a broken structure: {problem}")

    def array(self, name: str, dtype: type, length: int | None = None) -> Array:
        """The flat array of this name, which must have this type and, if given, this length."""
        self.need(name in self.arrays, f"the array {name} is missing or malformed")
        array = self.arrays[name]
        self.need(array.dtype == dtype, f"{name} has the wrong type")
        self.need(length in (None, len(array)), f"{name} has the wrong size")
        return array

    def starts(self, name: str, total: int, count: int | None = None) -> Array:
        """int64 [count + 1]: where each run begins among `total` values, then `total`."""
        starts = self.array(name, np.int64, None if count is None else count + 1)
        whole = len(starts) and starts[0] == 0 and starts[-1] == total
        self.scan(lambda: whole and (starts[:-1] <= starts[1:]).all(), f"the {name} are wrong")
        return starts
