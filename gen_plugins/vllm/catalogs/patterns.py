"""From a request's schema, list or spans to its constraint."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gen_plugins.errors import GenPluginsError, InputError
from gen_plugins.patterns.lexicon import Lexicon
from gen_plugins.patterns.matcher import Matcher
from gen_plugins.patterns.plan import Plan
from gen_plugins.patterns.schema.document import KEYWORD, MAX_REWRITE_SECONDS, OutOfTime
from gen_plugins.patterns.schemas import Marked
from gen_plugins.text import Detokenizer
from gen_plugins.trie.trie import Trie
from gen_plugins.vllm.catalogs.recipes import Constraint
from gen_plugins.vllm.catalogs.requests import Schema, TrieRequest
from gen_plugins.vllm.settings import NONE


class Grammars(NamedTuple):
    """How the engine treats a schema of its own."""

    style: dict[str, Any]  # xgrammar's options for spacing.
    is_unsupported: Callable[[Any], bool]  # Whether xgrammar would let an invalid answer through.
    takes_enums: bool  # False if the engine would not use xgrammar, whose answers may differ.


class Patterns:
    """Makes patterns' constraints. `served` finds a named trie's; `listed` builds a list's."""

    def __init__(
        self,
        detokenizer: Detokenizer | None,
        grammars: Grammars,
        served: Callable[[str, TrieRequest], Constraint],
        listed: Callable[[list[str]], Constraint | None],
    ) -> None:
        self._detokenizer, self._grammars = detokenizer, grammars
        self._served, self._listed = served, listed

    def of_marks(self, plan: Plan, whole: Constraint | None) -> Constraint:
        """The constraint of a list or of spans, whose items are those of `whole`."""
        if whole is None:
            raise InputError("a list or spans need a trie, or choices that the tokenizer can write")
        slot = replace(plan.slots[0], opens_text=whole.snapshot is not None)
        return self._constraint(replace(plan, slots=(slot,)), [whole])

    def of_schema(self, schema: Schema, request: TrieRequest, seconds: float) -> Constraint | None:
        """A schema's constraint, or None if the engine serves it. An enum never makes this fail.

        Raises:
            OutOfTime: If it takes over `seconds` of CPU time, and either names a trie or has not
                had all the time that a schema may take.
        """
        named: dict[str, Constraint | None] = {}
        try:
            return self._of_schema(schema, request, named, seconds)
        except GenPluginsError as error:
            is_cut_short = isinstance(error, OutOfTime) and seconds < MAX_REWRITE_SECONDS
            if named or schema.names_a_trie or is_cut_short:
                raise
            return None

    def _of_schema(
        self,
        schema: Schema,
        request: TrieRequest,
        named: dict[str, Constraint | None],
        seconds: float,
    ) -> Constraint | None:
        parts: dict[int, Constraint] = {}

        def kept(constraint: Constraint) -> Trie:
            parts[id(constraint.trie)] = constraint
            return constraint.trie

        def served(name: str) -> Trie:
            is_filtered = request.name in (None, NONE, name)
            known = named.setdefault(name, None)
            named[name] = known = known or self._served(
                name, request if is_filtered else TrieRequest()
            )
            return kept(known)

        def listed(strings: list[str]) -> Trie | None:
            constraint = self._listed(strings) if self._grammars.takes_enums else None
            return None if constraint is None else kept(constraint)

        marked = Marked(
            schema.text, self._lexicon, served, listed, is_tag=schema.is_tag, seconds=seconds
        )
        is_plain = request.name in (None, NONE) and not (request.is_filtered or request.stops)
        if not named and not (marked.has_items and is_plain and not request.is_contradicted):
            return None
        if request.name not in (None, NONE, *named):
            raise InputError(
                f"trie names {request.name!r:.60}, which no {KEYWORD} of the schema does"
            )
        for keyword in () if schema.is_tag else marked.loose:
            if self._grammars.is_unsupported(_without_subschemas(keyword.node.keywords)):
                raise InputError(
                    f"xgrammar cannot enforce {keyword}, so the schema cannot have {KEYWORD}"
                )
        plan, tries = marked.plan(**self._grammars.style)
        return self._constraint(plan, [parts[id(trie)] for trie in tries])

    def _constraint(self, plan: Plan, parts: Sequence[Constraint]) -> Constraint:
        matcher = Matcher(plan, [part.trie for part in parts], self._lexicon())
        first = min(parts, key=lambda part: part.snapshot is None)
        return replace(first, matcher=matcher, parts=tuple(parts))

    def _lexicon(self) -> Lexicon:
        if self._detokenizer is None:
            raise InputError("a pattern needs a tokenizer that gen-plugins can read")
        return Lexicon.of(self._detokenizer)


def _without_subschemas(keywords: dict[str, Any]) -> dict[str, Any]:
    """So that the engine judges one subschema alone, and not those that we have rewritten."""
    return {
        name: dict.fromkeys(value, True) if isinstance(value, dict) else value
        for name, value in keywords.items()
        if name == "type" or not isinstance(value, list)
    }
