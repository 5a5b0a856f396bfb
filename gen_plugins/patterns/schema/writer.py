"""Writes shapes as a schema for xgrammar, using only keywords that it is known to enforce.

A place in the answer is *strict* if a catalog field may stand at it or beneath it. There, a keyword
that is not enforced is an error. Elsewhere it is noted, and xgrammar does what it can. A place is
*contested*, and so strict, if another branch of a union has a catalog field there.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from itertools import combinations, compress, count
from typing import Any

from gen_plugins.errors import InputError
from gen_plugins.patterns.distinct import MOST_IN_AN_ANSWER
from gen_plugins.patterns.schema import keywords, regexes
from gen_plugins.patterns.schema.document import (
    KEYWORD,
    MAX_COMPILE_SECONDS,
    NOTHING,
    Budget,
    Document,
    Keyword,
    Node,
)
from gen_plugins.patterns.schema.keywords import Nodes, UndecidedError, has_match, holders
from gen_plugins.patterns.schema.shapes import ANY, JsonShape, Shapes, Texts

Json = dict[str, Any]
# Given a shape, and whether it fills an array of distinct items: the schema that stands for its
# trie, and how many distinct items it has. None if it has no trie.
Marker = Callable[[JsonShape, bool], tuple[Json, int] | None]

_OF_A_PLAIN_REFERENCE = {"$ref", "title", "description", "default"}
_CONTAINERS = ("array", "object")
_LONGER_THAN_A_FORMAT = 254  # No date, address or the like is expected to be this long.
_DEEPEST_IN_PLACE = 8  # Deeper members become definitions, so that writing never recurses far.
_FEW_VALUES = 8  # A longer list is written once, however often it is used.


class Writer:
    """`is_json` is false for the styles of tool call that are not JSON, such as XML."""

    def __init__(self, document: Document, texts: Texts, marker: Marker, is_json: bool) -> None:
        self._document, self._marker_for, self._is_json = document, marker, is_json
        self._shapes, self._spend = Shapes(document, texts), document.budget.spend
        # xgrammar compiles a pattern once, however often it is used, so each is paid for once.
        self._pattern = cache(partial(_paid_pattern, document.budget, is_json))
        self._other_than = cache(partial(_paid_other_than, document.budget))
        self._names: dict[tuple[Nodes, bool], str | None] = {}  # None: written once, in place.
        self._pending: deque[tuple[Nodes, bool]] = deque()
        self._serials, self._depth = count(), 0
        self._contested: set[Nodes] = set()
        self._used: set[Node] = set()
        self._spare: set[Node] = set()  # Subschemas that are rightly left unwritten.
        self.loose: list[Keyword] = []  # What is left to xgrammar, away from the catalog.

    def write(self) -> Json:
        """The rewritten schema."""
        schema, definitions = self._union((self._document.root,), False), {}
        while self._pending:
            key = self._pending.popleft()
            definitions[self._names[key]] = self._union(*key)
        for field in self._document.fields:
            is_spare = field.is_definition or not self._spare.isdisjoint(field.lineage())
            if field not in self._used and not is_spare:
                raise unreached(field)
        return schema | ({"$defs": definitions} if definitions else {})

    def _member(self, nodes: Nodes, strict: bool) -> Json:
        """The schema of an entry or a property: in place, or as a reference if it may recur."""
        strict |= nodes in self._contested
        nodes = tuple(dict.fromkeys(map(_dereferenced, nodes)))
        key, shapes = (nodes, strict), self._shapes.of(nodes, strict)
        if all(s.type not in _CONTAINERS and len(s.values or ()) <= _FEW_VALUES for s in shapes):
            return self._union(nodes, strict)
        is_shared = key in self._names or any(node.is_definition for node in nodes)
        if not is_shared and self._depth < _DEEPEST_IN_PLACE:
            self._names[key], self._depth = None, self._depth + 1
            written = self._union(nodes, strict)
            self._depth -= 1
            return written
        if self._names.get(key) is None:
            self._names[key] = f"d{next(self._serials)}"
            self._pending.append(key)
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _union(self, nodes: Nodes, strict: bool) -> Json:
        """Writes each shape of `nodes`. A shape is strict if it *bears* on a catalog field."""
        if not (shapes := self._shapes.of(nodes, strict)):
            raise InputError(f"no value satisfies the schema at {nodes[0].path}")
        if len(shapes) == 1 and not (strict or shapes[0].gaps or shapes[0].type in _CONTAINERS):
            return self._shape(shapes[0], False, False)  # A shortcut, for most members.
        have_items = list(map(self._has_items, shapes))
        with_items = list(compress(shapes, have_items))
        near_items = strict or any(node.has_items for node in nodes)
        written = []
        for shape, has_items in zip(shapes, have_items, strict=True):
            if has_items:
                bears = True
            elif shape.type == ANY or _hides_items(shape) or (shape.gaps and not with_items):
                bears = near_items
            else:
                contests = [self._contests(shape, other) for other in with_items]
                bears = any(contests) or (strict and shape.type in (*_CONTAINERS, "string"))
            self._report(shape.gaps, bears)
            written.append(self._shape(shape, bears, strict))
        return written[0] if len(written) == 1 else {"anyOf": written}

    def _contests(self, shape: JsonShape, other: JsonShape) -> bool:
        """Whether a branch writes where another has a catalog field, and could pass for it.

        The members in which it does so become strict.
        """
        if shape.type != other.type or shape.type not in _CONTAINERS:
            return shape.type == other.type
        if shape.values is not None or self._shapes.differing_tags(shape.nodes, other.nodes):
            return False
        document, both = self._document, (shape.nodes, other.nodes)
        if shape.type == "array":
            pairs = [[keywords.entry_schemas(document, n, p) for n in both] for p in (0, math.inf)]
        else:
            names = keywords.named(shape.nodes + other.nodes * keywords.is_open(shape.nodes))
            pairs = [[self._of_key(nodes, name, False) for nodes in both] for name in names]
        contested = []
        for own, theirs in pairs:
            ours, rivals = self._shapes.of(own), self._shapes.of(theirs)
            types = {rival.type for rival in rivals if self._has_items(rival)}
            if types and any(each.type in (*types, ANY) for each in ours):
                contested.append(own)
        self._contested.update(contested)
        return bool(contested)

    def _has_items(self, shape: JsonShape) -> bool:
        """Whether the shape is a catalog field, or has one among its members."""
        if shape.type not in _CONTAINERS:
            return shape.trie is not None
        return any(
            self._document.node(each, node, name).has_items
            for node in shape.nodes
            for name in (*keywords.CONSTRAINTS[shape.type], "additionalItems")
            for each in _held(name, node.keywords.get(name))
            if isinstance(each, dict | Node)
        )

    def _report(self, gaps: Iterable[Keyword], strict: bool) -> None:
        for keyword in gaps:
            if strict:
                hint = ". Use anyOf, or make its branches exclusive" * (keyword.name == "oneOf")
                raise InputError(
                    f"{keyword} cannot be enforced, and it bears on a field with {KEYWORD}{hint}"
                )
            self.loose.append(keyword)

    def _shape(self, shape: JsonShape, strict: bool, is_contested: bool) -> Json:
        """`is_contested` makes the members strict too, though they hold no catalog field."""
        self._spend(5e-4)
        if marker := self._marker(shape, distinct=False):
            return marker[0]
        if shape.values is not None:
            self._spend(_literal_seconds(shape.values))
            is_whole = shape.type == "null" or (shape.type == "boolean" and len(shape.values) > 1)
            return {"type": shape.type} | ({} if is_whole else {"enum": shape.values})
        if shape.type == ANY:
            return {}
        if shape.type == "string":
            return self._string(shape.nodes, strict)
        if shape.type == "array":
            return self._array(shape.nodes, strict, is_contested)
        if shape.type == "object":
            return self._object(shape.nodes, strict, is_contested)
        return self._number(shape)

    def _marker(self, shape: JsonShape, *, distinct: bool) -> tuple[Json, int] | None:
        self._used.update(holders(shape.nodes, KEYWORD) if shape.trie else ())
        return self._marker_for(shape, distinct)

    def _string(self, nodes: Nodes, strict: bool) -> Json:
        """xgrammar enforces one of a format, a pattern and lengths: the first that it is given."""
        formats, patterns = holders(nodes, "format"), holders(nodes, "pattern")
        written = {"type": "string"} | _sizes(nodes, "string")
        self.loose += [Keyword(node, "format") for node in formats]
        if formats:
            written["format"] = formats[0].keywords["format"]
        if patterns:
            pattern = patterns[0].get("pattern", str)
            written["pattern"] = self._pattern(pattern)
            is_dropped = bool(formats) or regexes.looks_around(pattern)
            others = [n for n in patterns if is_dropped or n.keywords["pattern"] != pattern]
            self._report((Keyword(node, "pattern") for node in others), strict)
        low, high = keywords.bounds(nodes, "string")
        if formats:  # Pydantic's URLs have these bounds, which no answer comes near.
            low, high = low * (low > 1), math.inf if high >= _LONGER_THAN_A_FORMAT else high
        elif patterns and low == 1 and (search := regexes.searcher(pattern)) and not search(""):
            low = 0
        for name in _limits("Length", low, high) if formats or patterns else ():
            self._report(_stated(nodes, name), strict)
        return written

    def _number(self, shape: JsonShape) -> Json:
        written: Json = {"type": shape.type}
        wholes = keywords.bounds(shape.nodes, "integer")
        for side, whole in zip(("min", "max"), wholes, strict=True):
            if abs(whole) == math.inf:
                continue
            bound, is_exclusive = keywords.number_bound(shape.nodes, side)
            if shape.type == "integer" and not isinstance(bound, int):
                bound, is_exclusive = whole, False
            written[f"exclusive{side.title()}imum" if is_exclusive else f"{side}imum"] = bound
        for node in holders(shape.nodes, "multipleOf"):
            written.setdefault("multipleOf", node.keywords["multipleOf"])
            self.loose.append(Keyword(node, "multipleOf"))
        return written

    def _array(self, nodes: Nodes, strict: bool, is_contested: bool) -> Json:
        document, (low, high) = self._document, keywords.bounds(nodes, "array")
        length = max((len(keywords.prefix(document, node)) for node in nodes), default=0)
        entries = [keywords.entry_schemas(document, nodes, place) for place in range(length + 1)]
        if length and not entries[-1] and low <= length:  # As in xgrammar, a prefix closes it.
            high = min(high, length)
        high = min([high, *(place for place, e in enumerate(entries) if not self._shapes.of(e))])
        kept = int(min(high, length + 1))
        self._spare.update(*entries[kept:])
        entries = entries[:kept]
        unique = [Keyword(n, "uniqueItems") for n in nodes if n.keywords.get("uniqueItems") is True]
        if unique and entries and not length and (written := self._distinct(entries[0], low, high)):
            self._check_contains(nodes, [(*entries[0], _STRING)], high, strict)
            return written
        self._report(unique if high > 1 else (), strict)
        self._check_contains(nodes, entries, high, strict)
        members = [self._member(each, is_contested) for each in entries]
        written = {"type": "array", "items": members.pop() if len(members) > length else False}
        written |= {"prefixItems": members} if members else {}
        return written | _limits("Items", low, high)

    def _check_contains(
        self, nodes: Nodes, entries: list[Nodes], high: float, strict: bool
    ) -> None:
        """`contains` is enforced only where the entries that an array must have are enough."""
        for node in holders(nodes, "contains"):
            keyword, low = Keyword(node, "contains"), keywords.bounds(nodes, "array")[0]
            wanted = self._document.child(*keyword)
            self._spare.update(wanted)
            needed = entries[: int(low)]
            fits = [self._shapes.are_within(entry, wanted, keyword) for entry in needed]
            sure = sum(fits) + (low - len(fits)) * (fits[-1:] == [True])
            least = node.get("minContains", int | float, 1)
            if sure < least or node.get("maxContains", int | float, high) < high:
                self._report([keyword], strict)

    def _distinct(self, entry: Nodes, low: float, high: float) -> Json | None:
        """An array of distinct items, or None if the entries are not the items of one trie."""
        # Leave null out, since nothing stops the model from writing it twice.
        shapes = [shape for shape in self._shapes.of(entry) if shape.type != "null"]
        if len(shapes) != 1 and len({shape.trie or id(shape) for shape in shapes}) != 1:
            return None
        markers = [self._marker(shape, distinct=True) for shape in shapes]
        if markers[0] is None:
            return None
        self._report((gap for shape in shapes for gap in shape.gaps), shapes[0].trie is not None)
        marker, size = markers[0]
        if low > size:
            raise InputError(f"an array of {low:,} distinct items cannot be made of {size:,}")
        if size < min(high, MOST_IN_AN_ANSWER):  # So that no comma leads to a dead end.
            high = size
        return {"type": "array", "items": marker} | _limits("Items", low, high)

    def _object(self, nodes: Nodes, strict: bool, is_contested: bool) -> Json:
        names, sizes = keywords.named(nodes), _sizes(nodes, "object")
        keys = self._keys(nodes)
        if keys and (names or sizes.get("minProperties", 0) > 1) and all(k.values for k in keys):
            if keywords.is_open(nodes):  # Named one by one, none of them can come twice.
                names = list(dict.fromkeys(names + [v for key in keys for v in key.values or ()]))
            keys = []
        properties = {}
        for name in names:
            member = self._of_key(nodes, name, strict)
            if self._shapes.of(member, is_contested):
                properties[name] = self._member(member, is_contested)
        needed = [name for name in keywords.required(nodes) if name in properties]
        # xgrammar has a rule for each key and each count of keys, and pairs the optional keys.
        rules = len(names) * min(max(sizes.values(), default=1), len(names))
        optional = len(properties) - len(needed)
        self._spend(_literal_seconds(properties) + 5e-4 * rules + 7e-6 * optional**2)
        written = {"type": "object", "additionalProperties": False, "required": needed} | sizes
        written |= {"properties": properties} if properties else {}
        if any(node.get("patternProperties", dict) for node in nodes):
            return written | self._patterned_keys(nodes, names, strict, is_contested)
        return written | self._other_keys(nodes, names, keys, strict, is_contested)

    def _of_key(self, nodes: Nodes, name: str, strict: bool) -> Nodes:
        """The subschemas for the value under a key. Where that is undecided, those that name it."""
        try:
            return self._shapes.of_key(nodes, name)
        except UndecidedError as error:
            self._report([error.keyword], strict)
        declared = ((node, node.get("properties", dict, {})) for node in nodes)
        return tuple(
            self._document.node(d[name], n, "properties") for n, d in declared if name in d
        )

    def _keys(self, nodes: Nodes) -> list[JsonShape] | None:
        """The shapes of an object's keys. None if they may be any string."""
        if not (schemas := keywords.children(self._document, nodes, "propertyNames")):
            return None
        keys = self._shapes.of((*schemas, _STRING))
        limits = (*keywords.CONSTRAINTS["string"], "format")
        for key in keys:
            if not (key.values or key.gaps or any(holders(key.nodes, name) for name in limits)):
                return None
        return keys

    def _other_keys(
        self,
        nodes: Nodes,
        names: list[str],
        keys: list[JsonShape] | None,
        strict: bool,
        is_contested: bool,
    ) -> Json:
        """The keywords for keys that are not named. None of those may spell a named key."""
        values = keywords.children(self._document, nodes, "additionalProperties")
        least = keywords.bounds(nodes, "object")[0]
        is_open = keywords.is_open(nodes) or least > len(names)
        if not is_open or keys == [] or not self._shapes.of(values, is_contested):
            return {}
        if names and strict and (keys or not self._is_json):
            return {}  # We cannot keep these keys apart from the named ones.
        written = {"additionalProperties": self._member(values, is_contested)}
        if keys:
            schemas = keywords.children(self._document, nodes, "propertyNames")
            written["propertyNames"] = self._union((*schemas, _STRING), False)
            self.loose += _stated(nodes, "propertyNames") if names else ()
            if least > 1 and any(key.trie for key in keys):  # An item could be its key twice.
                self._report(_stated(nodes, "minProperties"), True)
        elif names and self._is_json:
            # xgrammar's own rule lets a named key in again if it is escaped, or is not ASCII.
            written["propertyNames"] = {"type": "string", "pattern": self._other_than(*names)}
        return written

    def _patterned_keys(
        self, nodes: Nodes, names: list[str], strict: bool, is_contested: bool
    ) -> Json:
        """`patternProperties`. xgrammar holds a key to any one pattern, not to all that it fits."""
        document, written = self._document, {}
        owners = {p: n for n in nodes for p in n.get("patternProperties", dict, ())}
        schemas = {}
        for pattern in owners:
            self._spend()
            found: list[Node] = []
            for node in nodes:
                own = node.get("patternProperties", dict, {})
                if pattern in own:
                    found.append(document.node(own[pattern], node, "patternProperties"))
                else:
                    found += document.child(node, "additionalProperties")
            schemas[pattern] = tuple(found)
        for one, other in combinations(owners, 2):
            self._spend()
            first, second = ([node.keywords for node in schemas[p]] for p in (one, other))
            if first != second and not regexes.are_disjoint(one, other):
                self._report([Keyword(owners[other], "patternProperties")], strict)
        if self._keys(nodes) is not None:
            self._report(_stated(nodes, "propertyNames"), strict)
        for pattern, owner in owners.items():
            keyword = Keyword(owner, "patternProperties")
            self._report([keyword] * regexes.looks_around(pattern), strict)
            spells_a_name = True
            with suppress(UndecidedError):
                spells_a_name = any(has_match(document, keyword, pattern, name) for name in names)
            self.loose += [keyword] * (spells_a_name and not strict)
            if self._shapes.of(schemas[pattern], is_contested) and not (strict and spells_a_name):
                written[self._pattern(pattern)] = self._member(schemas[pattern], is_contested)
        extra: Json = {"patternProperties": written} if written else {}
        if not strict and names and holders(nodes, "additionalProperties"):
            self.loose += [Keyword(owner, "patternProperties") for owner in owners.values()]
            values = keywords.children(document, nodes, "additionalProperties")
            if NOTHING not in values and self._shapes.of(values):
                extra["additionalProperties"] = self._member(values, False)
        return extra


_STRING = Node({"type": "string"})


def unreached(field: Node) -> InputError:
    """The error for a catalog field that no answer can have."""
    return InputError(
        f"{Keyword(field, KEYWORD)} stands where no answer would be held to it: under a keyword "
        "that is unknown or only forbids, in a branch that no value can take, or in a definition "
        "that nothing uses"
    )


def _dereferenced(node: Node) -> Node:
    """The target of a plain reference, so that all uses of a definition are written once."""
    return node.target if node.target and node.keywords.keys() <= _OF_A_PLAIN_REFERENCE else node


def _paid_pattern(budget: Budget, is_json: bool, pattern: str) -> str:
    budget.spend(regexes.compile_seconds(pattern))
    return regexes.for_json(pattern) if is_json else pattern


def _paid_other_than(budget: Budget, *names: str) -> str:
    """A pattern for extra keys, which spells out as much of each name as the budget can spare."""
    spare = max(budget.compile_seconds - MAX_COMPILE_SECONDS / 2, 0) / 2
    depth = min(int(spare / regexes.SCAN_SECONDS / len(names)), 64)  # A scan for each character.
    budget.spend(regexes.SCAN_SECONDS * (1 + sum(len(name[:depth]) for name in names)))
    return regexes.other_than(names, depth)


def _literal_seconds(values: Iterable[Any]) -> float:
    """Estimates xgrammar's time to compile some constants or keys."""
    return sum(5e-6 * size + 5e-10 * size**2 for size in map(len, map(str, values)))


def _stated(nodes: Nodes, name: str) -> list[Keyword]:
    """A keyword in each place where the nodes have it."""
    return [Keyword(node, name) for node in holders(nodes, name)]


def _held(keyword: str, value: Any) -> Iterable[Any]:
    """The values under a keyword that could be subschemas."""
    if keyword in ("properties", "patternProperties") and isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else [value]


def _hides_items(shape: JsonShape) -> bool:
    """Whether a gap may conceal a catalog field, in a subschema that is skipped or excluded."""
    return any(
        gap.name not in ("not", "oneOf", "if", "multipleOf", "pattern")
        or (shape.type == "string" and gap.node.has_items)
        for gap in shape.gaps
    )


def _sizes(nodes: Nodes, kind: str) -> Json:
    return _limits(keywords.SIZES[kind], *keywords.bounds(nodes, kind))


def _limits(noun: str, low: float, high: float) -> Json:
    return ({f"min{noun}": low} if low else {}) | ({f"max{noun}": high} if high < math.inf else {})
