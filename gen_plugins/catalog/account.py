"""What a build did not turn into items, and what it was unsure of."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

_EXAMPLES = 5  # Shown for each reason.


class Account:
    """Every row that is read, other than the header, is either kept or counted in `skipped`."""

    def __init__(self) -> None:
        self.skipped = 0
        self.header = ""  # The column names, as they were read.
        self.doubt = ""  # Another way to read the file, and the flag that chooses it.
        self.first = ""  # The first item and its id, to show how the file was read.
        self.multiline = 0  # Texts with a line break, which stray quotes make of whole rows.
        self._counts = Counter[str]()
        self._examples = defaultdict[str, list[str]](list)

    def leave_out(self, contents: Sequence[Any], reason: str, unit: str = "rows") -> None:
        """Record rows, or other parts of the file, that had content and gave no item."""
        if contents:
            self.skipped += len(contents) if unit == "rows" else 0
            self._counts[label := f"of the {unit}, {reason}"] += len(contents)
            shown = self._examples[label]
            shown += map(shortened, contents[: _EXAMPLES - len(shown)])

    def suspect(self, doubt: str) -> None:
        """Only the first doubt is kept, since later ones usually follow from it."""
        self.doubt = self.doubt or doubt

    @property
    def left_out(self) -> list[str]:
        """A line for each reason, such as "2 of the rows, above the header: 'Shop', '2024'"."""
        return [
            f"{count:,} {label}: {', '.join(self._examples[label])}{', ...' * (count > _EXAMPLES)}"
            for label, count in self._counts.items()
        ]


def shortened(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 50 else f"{text[:37]}...{text[-10:]}"
