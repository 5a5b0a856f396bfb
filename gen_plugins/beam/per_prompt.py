"""Arguments that are either one for all prompts, or a list with one for each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from gen_plugins.errors import InputError
from gen_plugins.rows.ids import Ids, as_ids

Result = TypeVar("Result")


def one_for_each(what: str, given: Any, prompts: int) -> Sequence[Any]:
    """A list or a tuple has one value for each prompt. Anything else is for all of them.

    Args:
        what: The values' name in the plural, for the error if there are too many or too few.
    """
    if not isinstance(given, list | tuple):
        return [given] * prompts
    if len(given) != prompts:
        raise InputError(f"there are {len(given)} {what} for {prompts} prompts")
    return given


def named_lists(name: str, given: Any, prompts: int) -> list[tuple[str, Any]]:
    """Each prompt's list, with what an error should call it: "exclude", or "exclude[3]".

    `given` is one list for all prompts, unless its first entry is itself a list, or None. The
    entries of a list are not checked.
    """
    if _is_list(given) and not isinstance(given, Mapping):
        given = given if hasattr(given, "__len__") else list(given)
        if (first := next(iter(given), "")) is None or _is_list(first) or isinstance(first, Ids):
            each = one_for_each(f"lists of {name}", list(given), prompts)
            return [(f"{name}[{number}]", own) for number, own in enumerate(each)]
    return [(name, given)] * prompts


def items_of_each(items: Any, prompts: int) -> list[tuple[str, Ids | None]]:
    """`named_lists` for the `items` of a score, with the ids checked. None stands for every id."""

    def checked(name: str, ids: Any) -> tuple[str, Ids | None]:
        if isinstance(ids, list | tuple):  # It may hold tensors of one number each.
            ids = [each.tolist() if hasattr(each, "tolist") else each for each in ids]
        return name, None if ids is None else as_ids(ids, name)

    return each_once(checked, named_lists("items", items, prompts))


def each_once(make: Callable[[str, Any], Result], named: Sequence[tuple[str, Any]]) -> list[Result]:
    """`make(name, value)` for each pair, called once for a value that several pairs hold."""
    distinct = {id(value): (name, value) for name, value in named}
    made = {key: make(*pair) for key, pair in distinct.items()}
    return [made[id(value)] for _, value in named]


def _is_list(value: Any) -> bool:
    is_scalar = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_scalar
