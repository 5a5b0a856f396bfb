"""Builds something once for each live tokenizer, and lets it go when the tokenizer goes."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Built = TypeVar("Built")


class PerTokenizer(Generic[Built]):
    """Decorates a function of one tokenizer.

    A result that holds its tokenizer would never go, so give a `Detokenizer` a `weakref.proxy`.
    """

    def __init__(self, build: Callable[[Any], Built]) -> None:
        self._build = build
        self._built = weakref.WeakKeyDictionary[Any, tuple[object, Built]]()

    def __call__(self, tokenizer: Any, *, version: object = None) -> Built:
        """A new `version` says that the tokenizer has changed."""
        found = self._built.get(tokenizer)
        if found is None or found[0] != version:
            found = self._built[tokenizer] = version, self._build(tokenizer)
        return found[1]
