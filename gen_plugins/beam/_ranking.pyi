from typing import Any

from gen_plugins.rows.arrays import Array

class Rules:
    def __init__(
        self,
        walker: Any,
        eos: Array,
        bonuses: Any,
        *,
        highest_token: int,
        shortest: int,
        over_allowed: bool,
        samples: bool,
        temperature: float,
        seed: int,
    ) -> None: ...

class Ranker:
    def __init__(self, rules: list[Rules], step: Any) -> None: ...
    def add_logits(self, logits: Array, totals: Array, columns: Array | None) -> None: ...
    def add_scores(self, scores: Array) -> None: ...
    def layout(self, first_row: int, end_row: int) -> tuple[Array, Array, bool]: ...
    def add_places(self, starts: Array, places: Array, scores: Array, are_picked: bool) -> None: ...
    def finish(self) -> tuple[Array, Array]: ...
