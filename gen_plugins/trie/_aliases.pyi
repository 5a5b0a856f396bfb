from typing import Any

from gen_plugins.rows.arrays import Array

class Aliases:
    def __init__(self, walker: Any, items: Any, selection: Any) -> None: ...

def lead_to_new_ids(aliases: list[Aliases | None], rows: Array) -> Array: ...
