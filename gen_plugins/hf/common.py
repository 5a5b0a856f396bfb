"""What the processor and the searches both read from their arguments."""

import warnings
from collections.abc import Sequence

from gen_plugins.errors import InputError
from gen_plugins.trie.trie import Trie, contents_of

OVERRULED = (
    "An earlier stage, such as min_new_tokens, bad_words_ids or a forced EOS, banned every token "
    "that the trie allows. The trie wins: those tokens stay allowed."
)


def as_tries(given: Trie | Sequence[Trie]) -> list[Trie]:
    tries = list(given) if isinstance(given, list | tuple) else [given]
    if not tries:
        raise InputError("the list of tries is empty")
    for trie in tries:
        contents_of(trie)
    return tries  # type: ignore[return-value]


def per_prompt(tries: list[Trie], prompts: int) -> list[Trie]:
    if len(tries) not in (1, prompts):
        raise InputError(f"there are {len(tries)} tries for {prompts} prompts")
    return tries * prompts if len(tries) == 1 else tries


class OverruleWarning:
    """Call it whenever the trie wins. It warns the first time."""

    def __init__(self) -> None:
        self._given = False

    def __call__(self) -> None:
        if not self._given:
            self._given = True
            warnings.warn(OVERRULED, UserWarning, stacklevel=3)
