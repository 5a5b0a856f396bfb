"""From a JSON schema or a structural tag to a grammar with a slot wherever an item stands."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import islice, takewhile
from typing import Any, NamedTuple

from gen_plugins.errors import InputError, InputTypeError, parse_json
from gen_plugins.patterns.distinct import distinct_count
from gen_plugins.patterns.grammar import MAX_SLOTS, placeholder, xgrammar
from gen_plugins.patterns.lexicon import Lexicon
from gen_plugins.patterns.plan import Plan, Slot
from gen_plugins.patterns.schema.document import (
    APPLICATORS,
    KEYWORD,
    MAX_REWRITE_SECONDS,
    MISSPELLING,
    Budget,
    Document,
    Keyword,
    Node,
)
from gen_plugins.patterns.schema.shapes import JsonShape, misplaced
from gen_plugins.patterns.schema.writer import Writer, unreached
from gen_plugins.trie.facts import is_spaced
from gen_plugins.trie.trie import Trie

LARGE_ENUM = 256
# xgrammar's time to compile a string grows faster than its length: 2 s at 64,000 characters.
MAX_LITERAL = 100_000
MAX_ITEMS_READ = 10_000  # Of a trie, to see whether its items satisfy another keyword.

_SPELLED_OUT = ("const", "enum", "pattern", "patternProperties", "properties", "required")
_OF_STRINGS = ("const", "enum", "format", "maxLength", "minLength", "pattern")
# Where response formats and tool definitions keep their schema.
_WRAPPERS = """response_format format json_schema schema function parameters input_schema
    inputSchema structured_outputs json""".split()
_NAMING_KEY = re.compile(rf'"{KEYWORD}"|"{MISSPELLING.pattern}"\s*:\s*"')
_MARKER = re.compile(r'(\\"|)slot-([0-9a-f]{20})-([0-9]+)-')  # In EBNF, after any opening quote.
# The rule for a character of a string with a length bound, which lets control characters in.
_COUNTED_CHARACTER = re.compile(r'(?m)^(\w*_characters\w* ::= \(\(\[\^)(?=\\"\\\\\\r\\n\])')
_NO_CONTROLS = r"\1\\0-\\x1f"


class _Marking(NamedTuple):
    """What a marker stands for."""

    trie: Trie
    is_enum: bool
    array: int = 0  # From 1, if it is an entry of an array of distinct items.


class Marked:
    """A schema, rewritten so that each field that holds an item is a constant, its *marker*.

    `named` finds the trie that `x-trie` names. `listed` may make one of a large enum. With
    `is_tag`, the schema is a structural tag, and each schema inside it is rewritten. After
    `seconds` of CPU time, it raises `OutOfTime`.
    """

    def __init__(
        self,
        schema: Any,
        lexicon: Callable[[], Lexicon],
        named: Callable[[str], Trie],
        listed: Callable[[list[str]], Trie | None] = lambda _: None,
        *,
        is_tag: bool = False,
        seconds: float = MAX_REWRITE_SECONDS,
    ) -> None:
        self._lexicon, self._named, self._listed, self._is_tag = lexicon, named, listed, is_tag
        text = as_text(schema)
        # Markers hold the schema's hash, so no user's string can pass for one, and the same schema
        # gives the same grammar, which is cached.
        self._prefix = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:20]
        self._fields: list[_Marking] = []
        self._texts = cache(partial(_first_texts, lexicon, named))
        self._arrays = 0
        self.loose: list[Keyword] = []  # What is left to xgrammar, away from the catalog.
        self._schema = parse_json(text, "the schema")
        if not isinstance(self._schema, dict):
            raise InputTypeError(f"expected a JSON schema, which is an object, not {text!r:.60}")
        document = Document(self._schema, Budget(text, seconds))
        self._first_field = next(iter(document.fields), document.root)
        for field in document.fields:
            _check_field(field)
            named(field.keywords[KEYWORD])
        self.has_items = bool(document.fields)
        if not self.has_items and not any(map(_is_large_enum, document.nodes)):
            return
        try:
            if is_tag:
                self._rewrite_tag(document)
            else:
                _check_unwrapped(document)
                self._schema = self._rewritten(document, is_json=True)
        except RecursionError:
            raise InputError("the schema's references are nested too deep") from None
        except OverflowError:
            raise InputError("the schema has a number that is too large") from None
        self.has_items |= bool(self._fields)

    def _rewritten(self, document: Document, *, is_json: bool) -> dict[str, Any]:
        document.link()
        writer = Writer(document, self._texts, self._marker, is_json)
        schema = writer.write()
        self.loose += dict.fromkeys(writer.loose)
        return schema

    def _rewrite_tag(self, tag: Document) -> None:
        inside: set[int] = set()  # The subschemas of the schemas that are rewritten.
        for holder in tag.nodes:
            own = holder.keywords
            key = "json_schema" if "json_schema" in own else "schema"
            if id(own) not in inside and isinstance(own.get(key), dict):
                document = Document(own[key], tag.budget, f"{holder.path}/{key}")
                inside.update(id(node.keywords) for node in document.nodes)
                is_json = own.get("style", "json") == "json" and not own.get("excludes")
                is_json &= own.get("type") != "qwen_xml_parameter"
                if document.fields or any(map(_is_large_enum, document.nodes)):
                    own[key] = self._rewritten(document, is_json=is_json)
        for field in tag.fields:
            if id(field.keywords) not in inside:
                raise unreached(field)

    def _marker(self, shape: JsonShape, distinct: bool) -> tuple[dict[str, Any], int] | None:
        trie, values = None, shape.values or []
        if shape.trie is not None:
            trie = self._named(shape.trie)
        elif shape.type == "string" and len(values) >= LARGE_ENUM - 1 and all(values):
            trie = self._listed(values) if any(map(_is_large_enum, shape.nodes)) else None
        if trie is None:
            return None
        self._arrays += distinct
        self._fields.append(_Marking(trie, shape.trie is None, self._arrays * distinct))
        marker = {"const": f"slot-{self._prefix}-{len(self._fields) - 1}-"}
        return marker, distinct_count(trie) if distinct else 0

    def plan(self, **style: Any) -> tuple[Plan, list[Trie]]:
        """The plan and its tries. `style` is for xgrammar: how a schema's answer is spaced."""
        lexicon = self._lexicon()
        tries: dict[int, Trie] = {}
        slots: dict[tuple[Slot, int], int] = {}

        def slot_for(found: re.Match[str]) -> str:
            if found[2] != self._prefix:
                return found[0]
            field = self._fields[int(found[3])]
            tries.setdefault(id(field.trie), field.trie)
            # Tags that write arguments as XML leave a string unquoted.
            index, is_quoted = list(tries).index(id(field.trie)), bool(found[1])
            slot = Slot(index, is_quoted, field.array > 0, not field.is_enum)
            number = slots.setdefault((slot, field.array), len(slots))
            return f'{found[1]}" Token({placeholder(lexicon, number)}) "'

        text = _MARKER.sub(slot_for, self._grammar(style))
        if "_characters" in text:
            text = _COUNTED_CHARACTER.sub(_NO_CONTROLS, text)
        if not slots:
            raise unreached(self._first_field)
        if len(slots) > MAX_SLOTS:
            raise InputError(f"the schema has over {MAX_SLOTS} tries and arrays of distinct items")
        return Plan("grammar", tuple(slot for slot, _ in slots), text), list(tries.values())

    def _grammar(self, style: dict[str, Any]) -> str:
        with xgrammar() as module:
            if not self._is_tag:
                return str(module.Grammar.from_json_schema(json.dumps(self._schema), **style))
            if "structures" not in self._schema:
                return str(module.Grammar.from_structural_tag(json.dumps(self._schema)))
            tags = [  # The older form.
                module.StructuralTagItem(
                    begin=tag["begin"], schema=json.dumps(tag["schema"]), end=tag["end"]
                )
                for tag in self._schema["structures"]
            ]
            return str(module.Grammar.from_structural_tag(tags, self._schema["triggers"]))


def _first_texts(
    lexicon: Callable[[], Lexicon], named: Callable[[str], Trie], name: str
) -> tuple[list[str], bool]:
    items = [tokens for _, tokens in islice(named(name).items(), MAX_ITEMS_READ + 1)]
    text = partial(lexicon().text, slot=Slot(is_spaced=is_spaced(named(name))))
    return list(map(text, items)), len(items) <= MAX_ITEMS_READ


def as_text(schema: Any) -> str:
    """A schema's JSON, checked against `MAX_LITERAL`. It may be a mapping or a Pydantic model."""
    text = schema if isinstance(schema, str) else _dumped(schema)
    # Splitting is much quicker than parsing, and few schemas have a long string of any kind.
    if len(text) > MAX_LITERAL:
        unescaped = text.replace("\\\\", "_").replace('\\"', "_")
        if max(map(len, unescaped.split('"'))) > MAX_LITERAL:
            _check_literals(text)
    return text


def names_a_trie(text: str) -> int:
    """How many keys in a schema's JSON are `x-trie`, or a misspelling that `Marked` refuses."""
    unescaped = re.sub(r"\\u([0-9a-fA-F]{4})", lambda found: chr(int(found[1], 16)), text)
    return len(_NAMING_KEY.findall(unescaped))


def needs_rewrite(text: str) -> bool:
    """A quick test of a schema's JSON. If it is false, `Marked` would find nothing to do."""
    return ('"enum"' in text and text.count(",") >= LARGE_ENUM - 1) or names_a_trie(text) > 0


def _check_literals(text: str) -> None:
    schema = parse_json(text, "the schema")
    for node in Document(schema, Budget(text)).nodes if isinstance(schema, dict) else ():
        for name in _SPELLED_OUT:
            given = node.keywords.get(name)
            for value in given if isinstance(given, list | dict) and name != "const" else [given]:
                if (size := len(value if isinstance(value, str) else str(value))) > MAX_LITERAL:
                    raise InputError(
                        f"{Keyword(node, name)} has a string of {size:,} characters, and the "
                        f"limit is {MAX_LITERAL:,}"
                    )


def _dumped(schema: Any) -> str:
    schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
    if not isinstance(schema, Mapping):
        raise InputTypeError(f"expected a JSON schema or a Pydantic model, not {schema!r:.60}")
    try:
        return json.dumps(dict(schema))
    except (RecursionError, TypeError, ValueError) as error:
        raise InputError(f"the schema cannot be written as JSON: {error!s:.200}") from None


def _is_large_enum(node: Node) -> bool:
    return isinstance(values := node.keywords.get("enum"), list) and len(values) >= LARGE_ENUM


def _check_field(node: Node) -> None:
    """Refuses the mistakes that can be seen in the subschema that has `x-trie` itself."""
    where, stated = Keyword(node, KEYWORD), node.keywords.get("type", "string")
    if not isinstance(name := node.keywords[KEYWORD], str):
        raise InputTypeError(f"{where} must be the name of a trie, not {name!r:.60}")
    types = stated if isinstance(stated, list) else [stated]
    if {str(each) for each in types} - {"null"} not in ({"string"}, set()):
        raise misplaced(node, types)
    if other := sorted(node.keywords.keys() & _OF_STRINGS):
        raise InputError(f"{where} decides the whole string, so drop {other[0]}")


def _check_unwrapped(document: Document) -> None:
    """Refuses a whole response format or tool definition, and says where its schema is."""
    path = document.fields[0].path if document.fields else "#"
    steps = "".join(f'["{key}"]' for key in takewhile(_WRAPPERS.__contains__, path.split("/")[1:]))
    if steps and APPLICATORS.isdisjoint(document.root.keywords):
        raise InputError(
            f"this is a response format or a tool definition, not a schema: pass its {steps}"
        )
