"""From a JSON schema or a structural tag to a grammar with a slot wherever an item stands."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.patterns.grammar import MAX_SLOTS, placeholder, xgrammar
from gen_plugins.patterns.lexicon import Lexicon
from gen_plugins.patterns.plan import Plan, Slot
from gen_plugins.trie.trie import Trie

KEYWORD = "x-trie"
MAX_SCHEMA_DEPTH = 128
LARGE_ENUM = 256
_MOST_IN_AN_ANSWER = 65_536  # A larger catalog is never used up.

_DEFINITIONS = ("$defs", "definitions")
_MAPS = (*_DEFINITIONS, "properties", "patternProperties", "dependentSchemas")
_DATA = ("const", "default", "enum", "example", "examples")
_OF_STRINGS = ("const", "enum", "format", "maxLength", "minLength", "pattern")
_UNIONS = ("anyOf", "oneOf")
_MARKER = re.compile(r'(\\"|)slot-([0-9a-f]{20})-([0-9]+)-')  # In EBNF, after any opening quote.


class _Field(NamedTuple):
    trie: Trie
    is_enum: bool
    array: int = 0  # From 1, if it is an entry of an array of distinct items.


class Marked:
    """A schema in which each field that holds an item has become a constant, its *marker*.

    `named` finds the trie that `x-trie` names. `listed` may make one of a large enum.
    """

    def __init__(
        self,
        schema: Any,
        named: Callable[[str], Trie],
        listed: Callable[[list[str]], Trie | None] = lambda _: None,
    ) -> None:
        self._named, self._listed = named, listed
        text = as_text(schema)
        # The same for the same schema, so that its grammar is cached. No schema can hold its own.
        self._prefix = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:20]
        self._fields: list[_Field] = []
        self._needed: set[int] = set()  # Those outside `$defs`, which the grammar must have.
        self._arrays = 0
        parsed = parse(text)
        self.schema = self._mark(parsed, parsed, 0, is_used=True)

    @property
    def has_items(self) -> bool:
        return bool(self._fields)

    def _mark(self, node: Any, root: Any, depth: int, *, is_used: bool) -> Any:
        if depth > MAX_SCHEMA_DEPTH:
            raise InputError(f"the schema is nested more than {MAX_SCHEMA_DEPTH} deep")
        if isinstance(node, list):
            return [self._mark(each, root, depth + 1, is_used=is_used) for each in node]
        if not isinstance(node, dict):
            return node
        if (replaced := self._replaced(node, root, is_used)) is not None:
            node = {key: value for key, value in node.items() if key in _DEFINITIONS}
        marked = {}
        for key, value in node.items():
            own_root = value if key in ("json_schema", "schema") else root  # In a structural tag.
            if key in _MAPS and isinstance(value, dict):
                used = is_used and key not in _DEFINITIONS
                marked[key] = {
                    n: self._mark(v, root, depth + 1, is_used=used) for n, v in value.items()
                }
            else:
                marked[key] = (
                    value
                    if key in _DATA
                    else self._mark(value, own_root, depth + 1, is_used=is_used)
                )
        return marked | (replaced or {})

    def _replaced(self, node: dict[str, Any], root: Any, is_used: bool) -> dict[str, Any] | None:
        """None unless the node is a field of items, or an array of distinct ones."""
        if node.get("uniqueItems") is True and (entry := self._entry(node.get("items"), root)):
            self._arrays += 1
            marker = self._marker(entry._replace(array=self._arrays), is_used)
            return _of_distinct(node, len(entry.trie)) | {"items": marker}
        if (field := self._field(node)) is None:
            return None
        marker = self._marker(field, is_used)
        return {"anyOf": [marker, {"type": "null"}]} if _is_nullable(node) else marker

    def _field(self, node: dict[str, Any]) -> _Field | None:
        if KEYWORD in node:
            _check_string(node)
            return _Field(self._named(node[KEYWORD]), False)
        values = node.get("enum")
        if not isinstance(values, list) or len(values) < LARGE_ENUM:
            return None
        strings = [value for value in values if value is not None]
        is_plain = node.keys() & {*_OF_STRINGS, *_UNIONS, "allOf", "$ref"} == {"enum"}
        if not is_plain or _types(node) - {"null"} not in ({"string"}, set()):
            return None
        trie = self._listed(strings) if set(map(type, strings)) == {str} and all(strings) else None
        return None if trie is None else _Field(trie, True)

    def _entry(self, node: Any, root: Any) -> _Field | None:
        """The field that the entries of an array are. Nulls are left out, lest they repeat."""
        for _ in range(MAX_SCHEMA_DEPTH):
            if not isinstance(node, dict) or (field := self._field(node)):
                return field if isinstance(node, dict) else None
            branches = [
                b
                for key in (*_UNIONS, "allOf")
                for b in _list(node.get(key))
                if b != {"type": "null"}
            ]
            if len(branches) > 1 and any(
                KEYWORD in _list_of_keys(_target(b, root)) for b in branches
            ):
                raise InputError(f"with uniqueItems, an entry that has {KEYWORD} cannot be a union")
            if len(branches) != 1 and "$ref" not in node:
                break
            node = branches[0] if len(branches) == 1 else _target(node, root)
        return None

    def _marker(self, field: _Field, is_used: bool) -> dict[str, str]:
        self._fields.append(field)
        self._needed |= {len(self._fields) - 1} if is_used else set()
        return {"const": f"slot-{self._prefix}-{len(self._fields) - 1}-"}

    def plan(
        self, lexicon: Lexicon, *, is_tag: bool = False, **style: Any
    ) -> tuple[Plan, list[Trie]]:
        """`style` is for xgrammar: how a schema's answer is spaced."""
        tries: dict[int, Trie] = {}
        slots: dict[tuple[Slot, int], int] = {}
        seen = set()

        def slot_for(found: re.Match[str]) -> str:
            if found[2] != self._prefix:
                return found[0]
            seen.add(int(found[3]))
            field = self._fields[int(found[3])]
            tries.setdefault(id(field.trie), field.trie)
            # Tags that write arguments as XML leave a string unquoted.
            slot = Slot(
                list(tries).index(id(field.trie)),
                bool(found[1]),
                field.array > 0,
                not field.is_enum,
            )
            number = slots.setdefault((slot, field.array), len(slots))
            return f'{found[1]}" Token({placeholder(lexicon, number)}) "'

        text = _MARKER.sub(slot_for, self._grammar(is_tag, style))
        if self._needed - seen or not slots:
            raise InputError(
                f"{KEYWORD} stands where no answer would be held to it: under a keyword that "
                "xgrammar ignores, such as not or if, or in a definition that nothing uses"
            )
        if len(slots) > MAX_SLOTS:
            raise InputError(f"the schema has over {MAX_SLOTS} tries and arrays of distinct items")
        return Plan("grammar", tuple(slot for slot, _ in slots), text), list(tries.values())

    def _grammar(self, is_tag: bool, style: dict[str, Any]) -> str:
        with xgrammar() as module:
            if not is_tag:
                return str(module.Grammar.from_json_schema(json.dumps(self.schema), **style))
            if "structures" not in self.schema:
                return str(module.Grammar.from_structural_tag(json.dumps(self.schema)))
            tags = [  # The older form.
                module.StructuralTagItem(
                    begin=tag["begin"], schema=json.dumps(tag["schema"]), end=tag["end"]
                )
                for tag in self.schema["structures"]
            ]
            return str(module.Grammar.from_structural_tag(tags, self.schema["triggers"]))


def as_text(schema: Any) -> str:
    """`schema` is JSON, a mapping, or a Pydantic model."""
    if isinstance(schema, str):
        return schema
    schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
    if not isinstance(schema, Mapping):
        raise InputTypeError(f"expected a JSON schema or a Pydantic model, not {schema!r:.60}")
    try:
        return json.dumps(dict(schema))
    except (RecursionError, TypeError, ValueError) as error:
        raise InputError(f"the schema cannot be written as JSON: {error!s:.200}") from None


def parse(text: str) -> Any:
    try:
        return json.loads(text)
    except (RecursionError, ValueError) as error:
        raise InputError(f"the schema is not valid JSON: {error!s:.200}") from None


def _list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [] if given is None else [given]


def _list_of_keys(node: Any) -> list[str]:
    return list(node) if isinstance(node, dict) else []


def _types(node: dict[str, Any]) -> set[str]:
    """Pydantic writes an optional string as a union, with the field's keywords beside it."""
    branches = [branch for key in _UNIONS for branch in _list(node.get(key))]
    plain = [b["type"] if _list_of_keys(b) == ["type"] else "other" for b in branches]
    return set(map(str, [*_list(node.get("type")), *plain]))


def _is_nullable(node: dict[str, Any]) -> bool:
    if KEYWORD in node:
        return "null" in _types(node)
    return None in node["enum"] and _types(node) != {"string"}


def _check_string(node: dict[str, Any]) -> None:
    if not isinstance(name := node[KEYWORD], str):
        raise InputTypeError(f"{KEYWORD} must be the name of a trie, not {name!r:.60}")
    if _types(node) - {"null"} != {"string"}:
        hint = ". For an array, put it on the items" if "array" in _types(node) else ""
        raise InputError(f'{KEYWORD} {name!r:.60} must stand beside "type": "string"{hint}')
    if other := sorted(node.keys() & {*_OF_STRINGS, "allOf", "$ref"}):
        raise InputError(f"{KEYWORD} {name!r:.60} decides the whole string, so drop {other[0]}")


def _target(node: Any, root: Any) -> Any:
    """What a local `$ref` points at, or else the node itself."""
    if not isinstance(node, dict) or not isinstance(path := node.get("$ref"), str):
        return node
    for part in path.split("/")[1:]:
        root = (
            root.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
        )
    return root


def _of_distinct(array: dict[str, Any], items: int) -> dict[str, Any]:
    """Bounded by the catalog, so that no comma leads to a dead end."""
    if "prefixItems" in array:
        raise InputError(f"with uniqueItems, an array of {KEYWORD} cannot have prefixItems")
    bounds: dict[str, int] = {key: array[key] for key in ("minItems", "maxItems") if key in array}
    if not all(type(bound) is int for bound in bounds.values()):
        raise InputTypeError("minItems and maxItems must be integers")
    if bounds.get("minItems", 0) > items:
        raise InputError(
            f"an array of {bounds['minItems']:,} distinct items cannot be made of {items:,}"
        )
    if items < bounds.get("maxItems", _MOST_IN_AN_ANSWER):
        bounds["maxItems"] = items
    return {"type": array.get("type", "array"), **bounds}
