from typing import Any, TypeVar

from gen_plugins.rows.arrays import Array

_Hit = TypeVar("_Hit")

def make_hits(kind: type[_Hit], ids: list[Any], starts: Array, found: Any) -> list[_Hit]: ...
