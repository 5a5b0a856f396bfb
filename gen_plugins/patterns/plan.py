"""A pattern as plain data, without its tries. It is what travels between processes."""

from dataclasses import dataclass
from typing import Any, Literal

from gen_plugins.errors import InputError, InputTypeError

MAX_MARK_BYTES = 64
MAX_LIST_ITEMS = 2**31 - 1


@dataclass(frozen=True)
class Slot:
    """A place where an item stands."""

    trie: int = 0  # Its index among the pattern's tries.
    escaped: bool = False  # Inside a JSON string.
    distinct: bool = False
    # An item's text is what its tokens decode to alone, where many tokenizers drop a first space.
    # The strings of a choice are encoded without that space.
    opens_text: bool = True
    is_spaced: bool = False  # The trie has a space as its prefix, which a pattern leaves out.


@dataclass(frozen=True)
class Plan:
    """What stands around the items, and the slots where they stand."""

    kind: Literal["grammar", "list", "spans"]
    slots: tuple[Slot, ...]
    grammar: str = ""  # EBNF, with a placeholder token for each slot.
    start: str = ""  # What stands before an item: a list's separator, or the mark of a span.
    end: str | None = None
    min_items: int = 0
    max_items: int = MAX_LIST_ITEMS
    opened: int = 0  # For spans: how many bytes of `start` the prompt ends with.


def list_plan(
    separator: Any = ", ", min_items: Any = 1, max_items: Any = None, distinct: Any = True
) -> Plan:
    """Checks a list's options, and makes its plan."""
    _check_mark("separator", separator)
    max_items = MAX_LIST_ITEMS if max_items is None else max_items
    for name, count, low in (("min_items", min_items, 0), ("max_items", max_items, 1)):
        if isinstance(count, bool) or not hasattr(count, "__index__"):
            raise InputTypeError(f"{name} must be an integer, not {count!r:.60}")
        if not low <= count <= MAX_LIST_ITEMS:
            raise InputError(f"{name} must be from {low} to {MAX_LIST_ITEMS:,}")
    if min_items > max_items:
        raise InputError(f"min_items is {min_items:,}, which is over max_items")
    if not isinstance(distinct, int):
        raise InputTypeError(f"distinct must be true or false, not {distinct!r:.60}")
    slots = (Slot(distinct=bool(distinct)),)
    return Plan("list", slots, start=separator, min_items=int(min_items), max_items=int(max_items))


def spans_plan(start: Any, end: Any = None) -> Plan:
    """Checks the marks of spans, and makes their plan."""
    _check_mark("start", start)
    if not start:
        raise InputError("start cannot be empty")
    if end is None:
        return Plan("spans", (Slot(),), start=start, min_items=1, max_items=1)
    _check_mark("end", end)
    return Plan("spans", (Slot(),), start=start, end=end)


def _check_mark(name: str, mark: Any) -> None:
    if not isinstance(mark, str):
        raise InputTypeError(f"{name} must be a string, not {mark!r:.60}")
    try:
        if len(mark.encode()) > MAX_MARK_BYTES:
            raise InputError(f"{name} is over the limit of {MAX_MARK_BYTES} bytes")
    except UnicodeEncodeError:
        raise InputError(f"{name} is not valid Unicode") from None
