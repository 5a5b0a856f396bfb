"""The public face of a pattern."""

import builtins
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.patterns.grammar import Grammar
from gen_plugins.patterns.lexicon import Lexicon
from gen_plugins.patterns.marks import Marks
from gen_plugins.patterns.matcher import Matcher
from gen_plugins.patterns.plan import Plan, list_plan, spans_plan
from gen_plugins.patterns.schemas import KEYWORD, Marked
from gen_plugins.rows.ids import ItemId
from gen_plugins.text import Detokenizer
from gen_plugins.text.cache import PerTokenizer
from gen_plugins.trie.fit import check_tokenizer
from gen_plugins.trie.trie import Trie, as_trie
from gen_plugins.trie.walk import Walk

NOT_FOR_BEAMS = (
    "a beam search ranks whole items of a trie, and cannot take a pattern. Sample instead; in "
    "transformers, give the pattern to TrieLogitsProcessor, which also works with num_beams"
)


class Pattern:
    """An answer in which only some parts are items. It is immutable, and threads can share it.

    Make one with `json`, `list` or `spans`.
    """

    __slots__ = ("_matcher",)

    _matcher: Matcher

    def __init__(self) -> None:
        raise InputTypeError("make a Pattern with json, list or spans")

    @classmethod
    def json(cls, schema: Any, tokenizer: Any, *, tries: Mapping[str, Trie]) -> "Pattern":
        """JSON in which a field `{"type": "string", "x-trie": name}` is an item of `tries[name]`.

        `schema` is a mapping, its JSON, or a Pydantic model.
        """
        if not isinstance(tries, Mapping):
            raise InputTypeError(f"tries must map names to tries, not {tries!r:.60}")

        def named(name: str) -> Trie:
            if name not in tries:
                known = ", ".join(map(str, tries)) or "none"
                raise InputError(f"unknown trie {name!r:.60}. There are: {known:.500}")
            return as_trie(tries[name])

        lexicon = _lexicon(tokenizer)
        if not (marked := Marked(schema, lambda: lexicon, named)).has_items:
            raise InputError(f"the schema has no field with {KEYWORD}")
        return _made(*marked.plan(any_whitespace=False), tokenizer, lexicon)

    @classmethod
    def list(
        cls,
        trie: Trie,
        tokenizer: Any,
        *,
        separator: str = ", ",
        min_items: int = 1,
        max_items: int | None = None,
        distinct: bool = True,
    ) -> "Pattern":
        """Items with `separator` between them."""
        plan = list_plan(separator, min_items, max_items, distinct)
        return _made(plan, [as_trie(trie)], tokenizer, _lexicon(tokenizer))

    @classmethod
    def spans(
        cls, trie: Trie, tokenizer: Any, *, start: str = "[", end: str | None = "]"
    ) -> "Pattern":
        """Free text, with an item between the marks. Without `end`, one item ends the answer."""
        return _made(spans_plan(start, end), [as_trie(trie)], tokenizer, _lexicon(tokenizer))

    def items(self, token_ids: Iterable[int]) -> builtins.list[builtins.list[ItemId]]:
        """For each item in an answer, in order, its ids. An item that was cut off is left out.

        `token_ids` are those after the prompt. They may end with EOS and padding.
        """
        matcher = self._matcher
        given = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        tokens: Any = [*given] if isinstance(given, Iterable) else [None]
        if not set(map(type, tokens)) <= {int}:
            raise InputTypeError(f"expected one answer's token ids, not {token_ids!r:.60}")
        read, state = matcher.read(tokens, ())
        if not matcher.lexicon.special.issuperset(tokens[read:]):
            raise InputError(
                f"token {read} of the answer, {tokens[read]}, does not fit the pattern"
            )
        return [Walk(trie, ()).items([node])[0] for trie, node in matcher.found(state)]

    def __repr__(self) -> str:
        return f"<Pattern: {self._matcher.plan.kind}>"


def matcher_for(plan: Plan, tries: Sequence[Trie], lexicon: Lexicon) -> Matcher:
    frame = (
        Grammar(plan, tries, lexicon) if plan.kind == "grammar" else Marks(plan, tries[0], lexicon)
    )
    return Matcher(plan, tries, lexicon, frame)


def matcher_of(pattern: Pattern) -> Matcher:
    return pattern._matcher


def _made(plan: Plan, tries: Sequence[Trie], tokenizer: Any, lexicon: Lexicon) -> Pattern:
    for trie in tries:
        check_tokenizer(trie, tokenizer)
    pattern = object.__new__(Pattern)
    pattern._matcher = matcher_for(plan, tries, lexicon)
    pattern._matcher.start()  # Now, and not in the first step.
    return pattern


def _lexicon(tokenizer: Any) -> Lexicon:
    if isinstance(tokenizer, str | os.PathLike):
        return Lexicon(Detokenizer.from_pretrained(tokenizer))
    # It grows as tokens are added. One that does not say its size is read again each time.
    size = getattr(tokenizer, "__len__", None) or getattr(tokenizer, "get_vocab_size", None)
    if size is not None:
        with suppress(TypeError):  # It cannot be weakly referenced.
            return _of_live_tokenizer(tokenizer, version=size())
    return Lexicon(Detokenizer.from_tokenizer(tokenizer))


@PerTokenizer
def _of_live_tokenizer(tokenizer: Any) -> Lexicon:
    return Lexicon(Detokenizer.from_tokenizer(tokenizer))
