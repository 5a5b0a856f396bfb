"""What the keywords of several subschemas say together, when all must hold."""

import json
import math
from typing import Any

from gen_plugins.errors import InputError
from gen_plugins.patterns.schema import regexes
from gen_plugins.patterns.schema.document import KEYWORD, NOTHING, Document, Keyword, Node

Nodes = tuple[Node, ...]  # Subschemas that one value must satisfy, all of them.

_OF_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_OF_OBJECTS = """properties required additionalProperties patternProperties propertyNames
    minProperties maxProperties"""
# Each type, with the keywords that constrain it. They say nothing of a value of another type.
CONSTRAINTS = {
    "string": (KEYWORD, "minLength", "maxLength", "pattern"),
    "integer": _OF_NUMBERS,
    "number": _OF_NUMBERS,
    "boolean": (),
    "null": (),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"),
    "object": tuple(_OF_OBJECTS.split()),
}
SIZES = {"string": "Length", "array": "Items", "object": "Properties"}
_BOUNDS = {*_OF_NUMBERS, *(side + size for side in ("min", "max") for size in SIZES.values())}
_DECIDE_THE_TYPE = ("enum", "const", "$ref", "anyOf", "oneOf", "allOf")
_TYPES = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}


class UndecidedError(Exception):
    """We cannot tell what a keyword allows."""

    def __init__(self, keyword: Keyword) -> None:
        self.keyword = keyword


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _TYPES.get(type(value), "null")


def identity(value: Any) -> Any:
    """A hashable stand-in for a JSON value. It tells apart the values of one JSON type."""
    return json.dumps(value, sort_keys=True) if isinstance(value, list | dict) else value


def holders(nodes: Nodes, keyword: str) -> list[Node]:
    """The nodes that give the keyword a value."""
    return [node for node in nodes if node.keywords.get(keyword) is not None]


def stated_types(nodes: Nodes) -> list[str] | None:
    """The types that every `type` allows, or None if there is none. A number may be an integer."""
    common = None
    for node in holders(nodes, "type"):
        given = node.get("type", str | list)
        names = [given] if isinstance(given, str) else list(given)
        if unknown := [name for name in names if str(name) not in CONSTRAINTS]:
            if node.keywords.keys().isdisjoint(_DECIDE_THE_TYPE):
                raise InputError(f"{Keyword(node, 'type')} is no JSON type: {unknown[0]!r:.60}")
        elif names:
            names += ["integer"] * ("number" in names)
            names += ["null"] * (node.keywords.get("nullable") is True)
            common = [name for name in dict.fromkeys(common or names) if name in names]
            if not common:
                break
    return common


def literals(node: Node) -> list[list[Any]]:
    """The values that `const` allows, and those that `enum` does, for each that is there."""
    const = [[node.keywords["const"]]] if "const" in node.keywords else []
    return const + [each.get("enum", list) for each in holders((node,), "enum")]


def bounds(nodes: Nodes, kind: str) -> tuple[float, float]:
    """The least and the greatest size of a value, or for a number, the value itself."""
    if all(_BOUNDS.isdisjoint(node.keywords) for node in nodes):  # A shortcut, for most.
        return 0 if kind in SIZES else -math.inf, math.inf
    if kind in SIZES:
        lows, highs = (
            [node.get(name, int | float) for node in holders(nodes, name)]
            for name in (f"min{SIZES[kind]}", f"max{SIZES[kind]}")
        )
        low, high = max([0, *lows]), min([math.inf, *highs])
        return _whole(low, math.ceil), _whole(high, math.floor)
    (low, is_low_out), (high, is_high_out) = number_bound(nodes, "min"), number_bound(nodes, "max")
    if kind == "integer":
        low = _whole(low, math.floor) + 1 if is_low_out else _whole(low, math.ceil)
        return low, _whole(high, math.ceil) - 1 if is_high_out else _whole(high, math.floor)
    low = math.nextafter(low, math.inf) if is_low_out else low
    return low, math.nextafter(high, -math.inf) if is_high_out else high


def number_bound(nodes: Nodes, side: str) -> tuple[float, bool]:
    """The tightest bound on the side "min" or "max", and whether it is exclusive."""
    sign = 1 if side == "min" else -1
    found = [(-math.inf, False)]
    for node in nodes:
        inclusive = node.get(f"{side}imum", int | float)
        exclusive = node.get(f"exclusive{side.title()}imum", int | float)
        if inclusive is not None:  # OpenAPI 3.0 makes a bound exclusive with a flag.
            found.append((sign * inclusive, exclusive is True))
        if not isinstance(exclusive, bool | None):
            found.append((sign * exclusive, True))
    bound, is_exclusive = max(found)
    return sign * bound, is_exclusive


def _whole(bound: float, rounded: Any) -> float:
    return bound if isinstance(bound, float) and not math.isfinite(bound) else rounded(bound)


def required(nodes: Nodes) -> list[str]:
    """The keys that an object must have. Draft 3's `"required": true` is ignored."""
    lists = (node.keywords.get("required") for node in nodes)
    names = (name for each in lists if isinstance(each, list) for name in each)
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def named(nodes: Nodes) -> list[str]:
    """The keys of an object that its schemas declare or require, in their order."""
    declared = [name for node in nodes for name in node.get("properties", dict, ())]
    return list(dict.fromkeys(declared + required(nodes)))


def tags(document: Document, nodes: Nodes) -> dict[str, set[Any]]:
    """For each key of an object that has a `const` or an `enum`, the values that it may have."""
    found = {}
    for node in nodes:
        for name, value in node.get("properties", dict, {}).items():
            member = document.node(value, node, "properties")
            member = member.target or member
            for values in () if member.keywords.get("nullable") else literals(member):
                found[name] = set(map(identity, values))
    return found


def has_match(document: Document, keyword: Keyword, pattern: str, text: str) -> bool:
    document.budget.spend()
    if len(text) > regexes.MAX_MATCHED or (search := regexes.searcher(pattern)) is None:
        raise UndecidedError(keyword)
    return search(text)


def property_schemas(document: Document, nodes: Nodes, name: str) -> Nodes:
    """The subschemas that hold for the value under a key."""
    found: list[Node] = []
    for node in nodes:
        declared, keyword = node.get("properties", dict, {}), Keyword(node, "patternProperties")
        own = [document.node(declared[name], node, "properties")] if name in declared else []
        for pattern, value in node.get(keyword.name, dict, {}).items():
            if has_match(document, keyword, pattern, name):
                own.append(document.node(value, *keyword))
        found += own or document.child(node, "additionalProperties")
    return tuple(dict.fromkeys(found))


def prefix(document: Document, node: Node) -> list[Node]:
    """The schemas of an array's first entries. Older drafts list them under `items`."""
    is_listed = isinstance(node.keywords.get("items"), list)
    return document.children(node, "items" if is_listed else "prefixItems")


def entry_schemas(document: Document, nodes: Nodes, place: float) -> Nodes:
    """The subschemas that hold for an array's entry. At infinity, for those after any prefix."""
    found: list[Node] = []
    for node in nodes:
        rest = "additionalItems" if isinstance(node.keywords.get("items"), list) else "items"
        first = prefix(document, node)
        found += [first[int(place)]] if place < len(first) else document.child(node, rest)
    return tuple(dict.fromkeys(found))


def children(document: Document, nodes: Nodes, keyword: str) -> Nodes:
    """The subschema under a keyword, from each node that has one."""
    return tuple(dict.fromkeys(each for node in nodes for each in document.child(node, keyword)))


def is_open(nodes: Nodes) -> bool:
    """Whether an object gets keys that are not named. As in xgrammar, `properties` closes it."""
    extra = holders(nodes, "additionalProperties")
    if any(node.keywords["additionalProperties"] in (False, NOTHING) for node in extra):
        return False
    return bool(extra) or all(node.origin for node in holders(nodes, "properties"))
