"""What a request asks of a trie, and the rules for what it may ask."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gen_plugins.beam.per_prompt import each_once, named_lists, one_for_each
from gen_plugins.beam.request import Request
from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.patterns.plan import Plan, list_plan, spans_plan
from gen_plugins.patterns.schemas import as_text, names_a_trie, needs_rewrite
from gen_plugins.rows.ids import Ids
from gen_plugins.trie.where import from_json

MAX_FILTER_IDS, MAX_WHERE_CHARS = 1_000_000, 4_000_000
_OF_LISTS = ("trie_separator", "trie_min_items", "trie_max_items", "trie_distinct")
_OF_SPANS = ("trie_start", "trie_end")
ARGUMENTS = ("trie", "trie_include", "trie_exclude", "trie_where", *_OF_LISTS, *_OF_SPANS)
_LOOKS_LIKE_OURS = re.compile(
    r"(guided.)?trie($|[\W_]|include|exclude|where|name|path)", re.IGNORECASE
)
_CONTRADICTING = "min_tokens ignore_eos allowed_token_ids bad_words repetition_detection".split()


@dataclass(frozen=True)
class Stops:
    """What would end an answer early."""

    strings: tuple[str, ...] = ()
    token_ids: frozenset[int] = frozenset()
    hides_special_tokens: bool = True

    def __bool__(self) -> bool:
        return bool(self.strings or self.token_ids)


@dataclass(frozen=True)
class Schema:
    """A JSON schema or a structural tag that may hold `x-trie` or a large enum."""

    text: str
    is_tag: bool = False

    @staticmethod
    def of(structured: Any) -> "Schema | None":
        """Of vLLM's structured outputs. None if a search of its text finds neither."""
        tag = getattr(structured, "structural_tag", None)
        if not isinstance(given := tag or getattr(structured, "json", None), str | Mapping):
            return None
        return Schema(text, tag is not None) if needs_rewrite(text := as_text(given)) else None

    @property
    def names_a_trie(self) -> bool:
        """Whether it has `x-trie`, or a misspelling of that, which will be refused."""
        return names_a_trie(self.text) > 0


@dataclass(frozen=True, eq=False)
class TrieRequest:
    """The parts of a request that decide its constraint."""

    name: str | None = None
    include: Any = None
    exclude: Any = None
    where: str = ""  # As JSON.
    strict: bool = False
    choice: Any = None
    has_other_constraint: bool = False  # Such as a schema or a regex.
    schema: Schema | None = None
    marks: Plan | None = None  # Of a list, or of spans.
    is_contradicted: bool = False  # By an option such as `min_tokens`.
    takes_default: bool = False
    stops: Stops = field(default_factory=Stops)

    @property
    def is_filtered(self) -> bool:
        return self.include is not None or self.exclude is not None or bool(self.where)

    @property
    def listed_ids(self) -> int:
        return sum(len(ids) for ids in (self.include, self.exclude) if ids is not None)

    @staticmethod
    def of(arguments: Mapping[str, Any], **rest: Any) -> "TrieRequest":
        """Read a request's extra arguments, among which may be those of other plugins."""
        for key in arguments:
            if key not in ARGUMENTS and (meant := meant_argument(key)):
                raise InputError(
                    f"unknown argument {key!r:.60}: did you mean {meant}? "
                    f"There are {', '.join(ARGUMENTS)}"
                )
        name = checked_name(arguments.get("trie"))
        include, exclude = (id_list(key, arguments.get(key)) for key in ARGUMENTS[1:3])
        where = where_text("trie_where", arguments.get("trie_where"))
        return TrieRequest(name, include, exclude, where, marks=_marks(arguments), **rest)


def requests_of_each(request: Request, prompts: int) -> list[TrieRequest]:
    """The filter of each prompt of a batch. Prompts with the same rules share one."""
    where = request.where
    filters = [
        (f"where[{number}]" if own is not where else "where", own)
        for number, own in enumerate(one_for_each("filters in where", where, prompts))
    ]
    columns = [
        each_once(id_list, named_lists("include", request.include, prompts)),
        each_once(id_list, named_lists("exclude", request.exclude, prompts)),
        each_once(where_text, filters),
    ]
    made: dict[tuple[int, int, str], TrieRequest] = {}
    return [
        made.setdefault(
            (id(include), id(exclude), text),
            TrieRequest(None, include, exclude, text, request.strict),
        )
        for include, exclude, text in zip(*columns, strict=True)
    ]


def checked_name(name: Any) -> str | None:
    if not isinstance(name, str | None):
        raise InputTypeError(f"trie must be the name of a trie, not {name!r:.60}")
    return name


def _marks(arguments: Mapping[str, Any]) -> Plan | None:
    given = {key: value for key, value in arguments.items() if value is not None}
    listed = {key.removeprefix("trie_"): given[key] for key in _OF_LISTS if key in given}
    marked = {key.removeprefix("trie_"): given[key] for key in _OF_SPANS if key in given}
    if marked and (listed or "start" not in marked):
        raise InputError("spans need trie_start, and cannot be combined with a list's arguments")
    return list_plan(**listed) if listed else spans_plan(**marked) if marked else None


def meant_argument(key: object) -> str | None:
    """The nearest of our arguments, if `key` looks like one of them."""
    if not _LOOKS_LIKE_OURS.match(str(key)):
        return None
    return difflib.get_close_matches(str(key)[:40].lower(), ARGUMENTS, 1, 0)[0]


def id_list(key: str, ids: Any) -> Any:
    """A list or an array of a size within the limit. Its entries are checked when it is used."""
    if ids is None:
        return None
    if isinstance(ids, str | bytes | dict) or not isinstance(ids, Iterable | Ids):
        raise InputTypeError(f"{key} must be a list of item ids, not {ids!r:.60}")
    ids = ids if isinstance(ids, list | Ids) or hasattr(ids, "__array__") else list(ids)
    if len(ids) > MAX_FILTER_IDS:
        raise InputError(f"{key} has {len(ids):,} ids, and the limit is {MAX_FILTER_IDS:,}")
    return ids


def where_text(key: str, where: Any) -> str:
    """A filter as JSON, which is how it travels. It may be given so, or as a mapping."""
    if where is None:
        return ""
    if not isinstance(where, str | Mapping) or where == "":
        raise InputTypeError(f"{key} must be a filter in JSON, not {where!r:.60}")
    try:
        text = where if isinstance(where, str) else json.dumps(where, default=_as_json)
    except (RecursionError, TypeError, ValueError) as error:
        raise InputTypeError(f"{key} cannot be written as JSON: {error!s:.200}") from None
    if len(text) > MAX_WHERE_CHARS:
        raise InputError(
            f"{key} has {len(text):,} characters, and the limit is {MAX_WHERE_CHARS:,}"
        )
    # As ASCII, since UTF-8 could not hold a lone surrogate.
    return text if text.isascii() else json.dumps(from_json(text))


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else list(value)


def stops_of(options: Any) -> Stops:
    """`options` has the fields of OpenAI's requests and vLLM's, or some of them."""
    strings = getattr(options, "stop", None) or ()
    return Stops(
        (strings,) if isinstance(strings, str) else tuple(strings),
        frozenset(getattr(options, "stop_token_ids", None) or ()),
        getattr(options, "skip_special_tokens", None) is not False,
    )


def contradiction(options: Any) -> str | None:
    """An option that would ban an item's tokens or its end."""
    return next((name for name in _CONTRADICTING if getattr(options, name, None)), None)


def check_options(options: Any) -> None:
    if name := contradiction(options):
        raise InputError(f"{name} contradicts the trie, which decides where an answer ends")
