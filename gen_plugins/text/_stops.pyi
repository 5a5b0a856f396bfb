from collections.abc import Iterable

class StopMatcher:
    def __init__(self, strings: Iterable[str]) -> None: ...
