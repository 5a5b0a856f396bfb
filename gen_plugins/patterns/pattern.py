"""The public face of a pattern."""

import builtins
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.patterns.lexicon import Lexicon
from gen_plugins.patterns.matcher import Matcher
from gen_plugins.patterns.plan import Plan, list_plan, spans_plan
from gen_plugins.patterns.schema.document import KEYWORD
from gen_plugins.patterns.schemas import Marked
from gen_plugins.rows.ids import ItemId
from gen_plugins.text import Detokenizer
from gen_plugins.text.cache import PerTokenizer
from gen_plugins.trie.fit import check_tokenizer
from gen_plugins.trie.trie import Trie, as_trie

NOT_FOR_BEAMS = (
    "a beam search ranks whole items of a trie, and cannot take a pattern. Sample instead; in "
    "transformers, give the pattern to TrieLogitsProcessor, which also works with num_beams"
)


class Pattern:
    """An answer in which only some parts are items. It is immutable, and threads can share it.

    Make one with `json`, `list` or `spans`, and give it to `TrieLogitsProcessor` in place of a
    trie.

    Examples:
        >>> cities = Trie.from_strings(["Paris", "Rome"], "openai-community/gpt2")
        >>> Pattern.list(cities, "openai-community/gpt2")
        <Pattern: list>
    """

    __slots__ = ("_matcher",)

    _matcher: Matcher

    def __init__(self) -> None:
        raise InputTypeError("make a Pattern with json, list or spans")

    @classmethod
    def json(cls, schema: Any, tokenizer: Any, *, tries: Mapping[str, Trie]) -> "Pattern":
        """Makes a pattern of JSON in which some strings are items.

        Args:
            schema: A JSON schema, as a mapping, as JSON or as a Pydantic model. A field
                `{"type": "string", "x-trie": name}` holds an item of `tries[name]`.
            tokenizer: The model's tokenizer, or its name or path.
            tries: The tries that the schema names.

        Returns:
            The pattern.

        Raises:
            ValueError: A trie is unknown or is for another tokenizer, or a keyword that bears on a
                catalog field cannot be enforced.
            TypeError: An argument or a keyword has the wrong type.
            ImportError: The `xgrammar` extra is not installed.

        Examples:
            >>> cities = Trie.from_strings(["Paris", "Rome"], "openai-community/gpt2")
            >>> schema = {"type": "array", "items": {"type": "string", "x-trie": "cities"}}
            >>> Pattern.json(schema, "openai-community/gpt2", tries={"cities": cities})
            <Pattern: grammar>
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
        return _pattern(*marked.plan(any_whitespace=False), tokenizer, lexicon)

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
        """Makes a pattern of items with a separator between them.

        Args:
            trie: The items.
            tokenizer: The model's tokenizer, or its name or path.
            separator: The text between two items, of up to 64 bytes.
            min_items: The fewest items in an answer.
            max_items: The most, or None for no limit.
            distinct: Whether an item may come only once, under any of its names.

        Returns:
            The pattern.

        Raises:
            ValueError: The bounds cannot be met, or the trie is for another tokenizer.
            TypeError: An argument has the wrong type.

        Examples:
            >>> cities = Trie.from_strings(["Paris", "Rome"], "openai-community/gpt2")
            >>> Pattern.list(cities, "openai-community/gpt2", separator="; ", min_items=2)
            <Pattern: list>
        """
        plan = list_plan(separator, min_items, max_items, distinct)
        return _pattern(plan, [as_trie(trie)], tokenizer, _lexicon(tokenizer))

    @classmethod
    def spans(
        cls, trie: Trie, tokenizer: Any, *, start: str = "[", end: str | None = "]"
    ) -> "Pattern":
        """Makes a pattern of free text in which whatever stands between two marks is an item.

        If the prompt ends in the start mark, the answer begins with an item.

        Args:
            trie: The items.
            tokenizer: The model's tokenizer, or its name or path.
            start: The mark before an item, of 1 to 64 bytes.
            end: The mark after it. With None, the answer ends with `start` and one item.

        Returns:
            The pattern.

        Raises:
            ValueError: A mark is too long or cannot be written, `start` is empty, or the trie is
                for another tokenizer.
            TypeError: An argument has the wrong type.

        Examples:
            >>> cities = Trie.from_strings(["Paris", "Rome"], "openai-community/gpt2")
            >>> Pattern.spans(cities, "openai-community/gpt2", start="Answer: ", end=None)
            <Pattern: spans>
        """
        return _pattern(spans_plan(start, end), [as_trie(trie)], tokenizer, _lexicon(tokenizer))

    def items(
        self, token_ids: Iterable[int], *, prompt: Iterable[int] | None = None
    ) -> builtins.list[builtins.list[ItemId]]:
        """Finds the items in an answer.

        Args:
            token_ids: One answer's tokens, after the prompt. They may end with EOS and padding.
            prompt: The prompt's tokens, which say whether it ends in the start mark of a span.
                Without them, it is taken to if the answer begins with an item and its end mark.

        Returns:
            For each item, in order, its ids. An item that was cut off is left out.

        Raises:
            ValueError: The answer does not fit the pattern.
            TypeError: `token_ids` is not a flat list of integers.

        Examples:
            >>> cities = Trie.from_strings(["Paris", "Rome"], "openai-community/gpt2")
            >>> pattern = Pattern.spans(cities, "openai-community/gpt2")
            >>> pattern.items([2514, 685, 40313, 60])  # "To [Paris]"
            [['Paris']]
        """
        matcher, tokens = self._matcher, _token_list(token_ids, "answer")
        matchers = [matcher if prompt is None else matcher.after(_token_list(prompt, "prompt"))]
        if prompt is None and matcher.plan.kind == "spans":
            matchers += map(matcher.opened, range(1, len(matcher.plan.start.encode()) + 1))
        readings = [each.read(tokens, ()) for each in matchers]
        fitting = [items for n, items in readings if matcher.lexicon.special.issuperset(tokens[n:])]
        if not fitting:
            at = readings[0][0]
            raise InputError(f"token {at} of the answer, {tokens[at]}, does not fit the pattern")
        return max(fitting, key=len)

    def __repr__(self) -> str:
        return f"<Pattern: {self._matcher.plan.kind}>"


def matcher_of(pattern: Pattern) -> Matcher:
    return pattern._matcher


def _pattern(plan: Plan, tries: Sequence[Trie], tokenizer: Any, lexicon: Lexicon) -> Pattern:
    """Checks the tries against the tokenizer, and wraps their matcher in a `Pattern`."""
    for trie in tries:
        check_tokenizer(trie, tokenizer)
    pattern = object.__new__(Pattern)
    pattern._matcher = Matcher(plan, tries, lexicon)
    pattern._matcher.start()  # Compiles any grammar now, rather than in the first step.
    return pattern


def _token_list(token_ids: Any, name: str) -> list[int]:
    given = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    tokens: Any = [*given] if isinstance(given, Iterable) else [None]
    if not set(map(type, tokens)) <= {int}:
        raise InputTypeError(f"expected one {name}'s token ids, not {token_ids!r:.60}")
    return tokens


def _lexicon(tokenizer: Any) -> Lexicon:
    if isinstance(tokenizer, str | os.PathLike):
        return Lexicon(Detokenizer.from_pretrained(tokenizer))
    # Tokens can be added to a tokenizer, so the cache goes by its size. Without one, read it again.
    size = getattr(tokenizer, "__len__", None) or getattr(tokenizer, "get_vocab_size", None)
    if size is not None:
        with suppress(TypeError):  # It cannot be weakly referenced.
            return _cached_lexicon(tokenizer, version=size())
    return Lexicon(Detokenizer.from_tokenizer(tokenizer))


_cached_lexicon = PerTokenizer(lambda tokenizer: Lexicon(Detokenizer.from_tokenizer(tokenizer)))
