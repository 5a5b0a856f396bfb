"""The values that a schema allows, as a union of *shapes*, each of one JSON type.

A shape may allow fewer values than the schema does. It allows more only where it names a *gap*:
a keyword that it does not enforce.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from gen_plugins.errors import InputError
from gen_plugins.patterns.schema import keywords, regexes
from gen_plugins.patterns.schema.branches import Branches, exclusion, is_gap
from gen_plugins.patterns.schema.document import KEYWORD, NOTHING, Document, Keyword, Node
from gen_plugins.patterns.schema.keywords import (
    CONSTRAINTS,
    Nodes,
    UndecidedError,
    holders,
    identity,
)

ANY = "any"
MAX_STEPS, STEPS_FOR_A_NODE = 50_000, 40

# The texts of a trie's first items, by its name, and whether those are all of them.
Texts = Callable[[str], tuple[list[str], bool]]


class Shape(NamedTuple):
    type: str  # A JSON type, or ANY.
    nodes: Nodes  # Only their own keywords for that type count.
    values: list[Any] | None = None  # If it allows just these.
    trie: str | None = None  # If it allows just the items of this.
    gaps: tuple[Keyword, ...] = ()

    def with_gap(self, keyword: Keyword) -> "Shape":
        return self._replace(gaps=(*self.gaps, keyword))


class Shapes:
    def __init__(self, document: Document, texts: Texts) -> None:
        self._document, self._texts, self._branches = document, texts, Branches(document)
        self._known: dict[tuple[Nodes, bool], list[Shape]] = {}
        self._exclusions: dict[tuple[Keyword, Nodes], Node] = {}
        self._tags: dict[Nodes, dict[str, set[Any]]] = {}
        self._steps_left = MAX_STEPS + STEPS_FOR_A_NODE * len(document.nodes)

    def of(self, nodes: Nodes, strict: bool = False) -> list[Shape]:
        """The shapes of a value that satisfies all of `nodes`. There are none if no value does."""
        key = nodes, strict or any(node.has_items for node in nodes)
        if key not in self._known:
            # Until it is worked out, a schema that refers to itself may be anything.
            self._known[key] = [Shape(ANY, nodes, gaps=tuple(Keyword(n, "$ref") for n in nodes))]
            found = []
            for branch in self._branches.of(*key):
                shapes = list(self._typed(branch))
                for node in branch:
                    shapes = shapes if node.excludes is None else self._without(shapes, node)
                found += [shape for shape in shapes if self._is_possible(shape, key[1])]
            self._known[key] = found
        return self._known[key]

    def step(self) -> None:
        """Counts a unit of work, since unions that are merged can multiply without end."""
        self._steps_left -= 1
        if self._steps_left < 0:
            raise InputError(
                f"the schema is too intricate: merging its unions takes over {MAX_STEPS:,} steps"
            )

    def of_key(self, nodes: Nodes, name: str) -> Nodes:
        """The subschemas that hold for the value under a key, if the key is allowed at all."""
        self.step()
        own = keywords.property_schemas(self._document, nodes, name)
        for holder in holders(nodes, "propertyNames"):
            (names,) = self._document.child(holder, "propertyNames")
            if not self._satisfying((names,), "string", [name], None):
                return (NOTHING,)
        return own

    def differing_tags(self, one: Nodes, other: Nodes) -> list[str]:
        """The keys for which two objects list values that differ, as in a discriminated union."""
        for nodes in one, other:
            if nodes not in self._tags:
                self._tags[nodes] = keywords.tags(self._document, nodes)
        theirs = self._tags[other]
        return [
            k for k, own in self._tags[one].items() if k in theirs and own.isdisjoint(theirs[k])
        ]

    def are_within(self, nodes: Nodes, wider: Nodes, origin: Keyword) -> bool:
        """Whether every value that we write for `nodes` is known to satisfy `wider`."""
        return not self.of((*nodes, self._exclusion(origin, wider)), True)

    def _exclusion(self, origin: Keyword, nodes: Nodes) -> Node:
        return self._exclusions.setdefault((origin, nodes), exclusion(origin, nodes))

    def _typed(self, branch: Nodes) -> Iterator[Shape]:
        """The shapes of a branch, before its exclusions."""
        self.step()
        nodes = tuple(node for node in branch if node.keywords)
        gaps = tuple(node.origin for node in branch if is_gap(node) and node.origin)
        types = keywords.stated_types(nodes)
        if fields := holders(nodes, KEYWORD):
            for kind in ["string"] if types is None else types:
                if kind not in ("string", "null"):
                    raise misplaced(fields[0], types or [])
                shape = Shape(kind, nodes, gaps=gaps)
                name = fields[0].keywords[KEYWORD]
                yield from self._field(shape, name) if kind == "string" else self._listed(shape)
            return
        lists = [values for node in nodes for values in keywords.literals(node)]
        if lists:
            by_type = defaultdict(list)
            for value in lists[0]:
                by_type[keywords.type_of(value)].append(value)
            for kind, values in by_type.items():
                if types is None or kind in types:
                    yield from self._listed(Shape(kind, nodes, values, gaps=gaps))
            return
        if types is None:  # As xgrammar does, take the type from the keywords.
            types = [t for t, names in CONSTRAINTS.items() if any(holders(nodes, n) for n in names)]
            if not types and all(node.excludes is None for node in branch):
                yield Shape(ANY, nodes, gaps=gaps)
                return
            types = types or list(CONSTRAINTS)
        for kind in types:
            shape = Shape(kind, nodes, gaps=gaps)
            if kind in ("boolean", "null"):
                yield from self._listed(shape)
            elif kind != "integer" or "number" not in types:
                yield shape

    def _listed(self, shape: Shape) -> Iterator[Shape]:
        """The shape with just the values that pass its other keywords, if any do."""
        values = shape.values or ([True, False] if shape.type == "boolean" else [None])
        try:
            values = self._passing(shape.nodes, shape.type, values, None)
        except UndecidedError as error:
            shape = shape.with_gap(error.keyword)
        yield from [shape._replace(values=values)] if values else ()

    def _field(self, shape: Shape, name: str) -> Iterator[Shape]:
        """A trie cannot be narrowed here, so any other keyword must hold for all of its items."""
        shape = shape._replace(trie=name)
        for node in shape.nodes:
            for keyword in (*CONSTRAINTS["string"], "enum", "const"):
                if keyword not in node.keywords or (keyword, node.keywords[keyword]) == (
                    KEYWORD,
                    name,
                ):
                    continue
                alone = Node({keyword: node.keywords[keyword]}, node.path)
                (texts, is_all), passing = self._texts(name), None
                with suppress(UndecidedError):
                    passing = self._passing((alone,), "string", texts, None) if is_all else None
                if passing == []:
                    return
                shape = shape if passing == texts else shape.with_gap(Keyword(node, keyword))
        yield shape

    def _is_possible(self, shape: Shape, strict: bool) -> bool:
        if shape.values is not None or shape.trie is not None or shape.type == ANY:
            return True
        nodes, (low, high) = shape.nodes, keywords.bounds(shape.nodes, shape.type)
        if low > high:
            return False
        if shape.type == "array":
            longest = max((len(keywords.prefix(self._document, n)) for n in nodes), default=0)
            places = range(int(min(low, longest + 1)))
            return all(self.of(keywords.entry_schemas(self._document, nodes, p)) for p in places)
        if shape.type != "object":
            return True
        needed = keywords.required(nodes)
        declared = {name for node in nodes for name in node.get("properties", dict, ())}
        try:
            for name in needed:
                # Away from the catalog, a stray name in `required` is passed over.
                if not self.of(self.of_key(nodes, name)) and (strict or name in declared):
                    return False
        except UndecidedError:
            return True  # The writer will meet the same keyword, and report it.
        return len(needed) <= high

    def _satisfying(
        self, nodes: Nodes, kind: str, values: list[Any], origin: Keyword | None
    ) -> list[Any]:
        """The values, all of one type, that satisfy `nodes` with their unions and references."""
        kept = {
            identity(value)
            for branch in self._branches.of(nodes, True)
            for value in self._passing(branch, kind, values, origin)
        }
        return [value for value in values if identity(value) in kept]

    def _passing(
        self, branch: Nodes, kind: str, values: list[Any], origin: Keyword | None
    ) -> list[Any]:
        """The values, all of one type, that pass one branch. `origin` is the keyword that asks."""
        self.step()
        if (types := keywords.stated_types(branch)) is not None and kind not in types:
            return []
        for listed in (each for node in branch for each in keywords.literals(node)):
            if listed != values or kind != "string":
                allowed = {identity(value) for value in listed if keywords.type_of(value) == kind}
                values = [value for value in values if identity(value) in allowed]
        low, high = keywords.bounds(branch, kind) if CONSTRAINTS[kind] else (0, 0)
        if kind not in keywords.SIZES and CONSTRAINTS[kind]:
            values = [value for value in values if low <= value <= high]
        elif kind in keywords.SIZES and (low, high) != (0, float("inf")):
            values = [value for value in values if low <= len(value) <= high]
        for node in branch:
            if values and node.origin and is_gap(node):
                raise UndecidedError(node.origin)
            if node.excludes is not None:
                failing = set(
                    map(identity, self._satisfying(node.excludes, kind, values, node.origin))
                )
                values = [value for value in values if identity(value) not in failing]
            for name in (*CONSTRAINTS[kind], "format"):
                if values and node.keywords.get(name) is not None:
                    values = self._passing_keyword(Keyword(node, name), values, origin)
        return values

    def _passing_keyword(
        self, keyword: Keyword, values: list[Any], origin: Keyword | None
    ) -> list[Any]:
        node, name = keyword
        if name.startswith(("min", "max", "exclusive")):
            return values
        if name == "format":  # The author of a `oneOf` means a format to tell its branches apart.
            return [] if _is_one_of(origin) and isinstance(values[0], str) else values
        if name == "pattern":
            return [v for v in values if keywords.has_match(keyword, node.get(name, str), v)]
        if name == "multipleOf" and (divisor := node.get(name, int | float)):
            return [value for value in values if value % divisor == 0]
        if name == KEYWORD:
            texts, is_all = self._texts(node.keywords[name])
            if is_all or _is_one_of(origin):
                known = set(texts)
                return [value for value in values if value in known]
        if name == "required":
            return [value for value in values if value.keys() >= set(keywords.required((node,)))]
        if name in (
            "properties",
            "patternProperties",
            "additionalProperties",
            "items",
            "prefixItems",
        ):
            return [value for value in values if self._members_pass(node, value, origin)]
        raise UndecidedError(keyword)

    def _members_pass(self, node: Node, value: Any, origin: Keyword | None) -> bool:
        """Whether each member of an object or an array passes what one node asks of it."""
        is_object = isinstance(value, dict)
        schemas: Any = keywords.property_schemas if is_object else keywords.entry_schemas
        return all(
            self._satisfying(
                schemas(self._document, (node,), at), keywords.type_of(own), [own], origin
            )
            for at, own in (value.items() if is_object else enumerate(value))
        )

    def _without(self, shapes: list[Shape], node: Node) -> list[Shape]:
        """What is left of some shapes once the values that a node excludes are taken away."""
        assert node.excludes is not None and node.origin is not None
        for rival in self._branches.of(node.excludes, True):
            shapes = [left for s in shapes for left in self._outside(s, rival, node.origin)]
        return shapes

    def _outside(self, shape: Shape, rival: Nodes, origin: Keyword) -> list[Shape]:
        """The parts of a shape that fail a rival branch, or the shape with a gap."""
        self.step()
        tags = self.differing_tags(shape.nodes, rival) if shape.type == "object" else ()
        if tags and not set(tags).isdisjoint(keywords.required(shape.nodes)):
            return [shape]
        types, kind = keywords.stated_types(rival), shape.type
        if types is None:
            types = ["string"] if holders(rival, KEYWORD) else list(CONSTRAINTS)
        if kind not in types and not (kind == "number" and "integer" in types):
            return [shape]
        try:
            if shape.values is not None:
                failing = set(map(identity, self._passing(rival, kind, shape.values, origin)))
                values = [value for value in shape.values if identity(value) not in failing]
                return [shape._replace(values=values)] if values else []
            is_unconditional = not any(
                node.excludes is not None or is_gap(node) or keywords.literals(node)
                for node in rival
            )
            constraints = {name for name in CONSTRAINTS[kind] if holders(rival, name)}
            if self._never_meets(shape, rival, origin):
                return [shape]
            if is_unconditional and kind in types and not constraints:
                return []
            if kind == "object":
                is_simple = constraints <= {"properties", "required", "additionalProperties"}
                return self._objects_outside(shape, rival, origin, is_unconditional and is_simple)
            if kind == "array":
                return self._arrays_outside(shape, rival, origin)
            fields = {node.keywords[KEYWORD] for node in holders(rival, KEYWORD)}
            if is_unconditional and constraints == {KEYWORD} and fields == {shape.trie}:
                return []
        except UndecidedError as error:
            if _is_one_of(origin) and error.keyword.name == "pattern":
                return [shape]
        return [shape.with_gap(origin)]

    def _never_meets(self, shape: Shape, rival: Nodes, origin: Keyword) -> bool:
        """Whether sizes, bounds or lists of values show that no value of a shape fits a rival."""
        kind = shape.type
        if shape.trie is not None:
            texts, is_all = self._texts(shape.trie)
            return (is_all or _is_one_of(origin)) and not self._passing(rival, kind, texts, origin)
        low, high = keywords.bounds(shape.nodes + rival, kind)
        if low > high:
            return True
        for listed in (each for node in rival for each in keywords.literals(node)):
            kinds = ["number", "integer"] if kind == "number" else [kind]
            groups = ((k, [v for v in listed if keywords.type_of(v) == k]) for k in kinds)
            if not any(self._passing(shape.nodes, k, own, origin) for k, own in groups):
                return True
        if kind != "string":
            return False
        for node in holders(rival, KEYWORD):
            texts, is_all = self._texts(node.keywords[KEYWORD])
            if is_all or _is_one_of(origin):
                return not self._passing(shape.nodes, kind, texts, origin)
        own, theirs = (
            {(name, n.get(name, str)) for name in ("pattern", "format") for n in holders(ns, name)}
            for ns in (shape.nodes, rival)
        )
        return any(
            (one[0] == other[0] == "pattern" and regexes.are_disjoint(one[1], other[1]))
            or (_is_one_of(origin) and own.isdisjoint(theirs))
            for one in own
            for other in theirs
        )

    def _parted(self, own: Nodes, theirs: Nodes, origin: Keyword) -> tuple[str, Node]:
        """How a member's values lie to a rival's, and the node that excludes the rival's.

        They are "apart" from them, "within" them, "split" by them, or it is "unknown".
        """
        node = self._exclusion(origin, theirs)
        before, after = self.of(own, True), self.of((*own, node), True)
        gaps = {gap for shape in before for gap in shape.gaps}
        if before == after:
            return "apart", node
        if any(gap not in gaps for shape in after for gap in shape.gaps):
            return "unknown", node
        return "split" if after else "within", node

    def _objects_outside(
        self, shape: Shape, rival: Nodes, origin: Keyword, is_exact: bool
    ) -> list[Shape]:
        """An object fails a rival by lacking a key that it requires, or by one key's value."""
        nodes, needed = shape.nodes, keywords.required(shape.nodes)
        is_open = keywords.is_open(nodes) or bool(holders(nodes, "patternProperties"))
        names = dict.fromkeys(needed + keywords.named(nodes) + keywords.named(rival) * is_open)
        ways: list[dict[str, Any]] = []
        for name in keywords.required(rival):
            if name not in names or not self.of(self.of_key(nodes, name)):
                return [shape]
            ways += [] if name in needed else [{"properties": {name: False}}]
        is_exact &= not (is_open and holders(rival, "additionalProperties"))
        is_told_apart = False
        for name in names:
            own, theirs = self.of_key(nodes, name), self.of_key(rival, name)
            if not theirs or not self.of(own):
                continue
            relation, node = self._parted(own, theirs, origin)
            if relation == "apart" and name in needed:
                return [shape]
            if relation in ("apart", "split"):
                narrowed = {name: node} if relation == "split" else {}
                ways.append({"required": [name], "properties": narrowed})
            is_told_apart |= relation == "apart"
            is_exact &= relation != "unknown"
        if not (is_exact or is_told_apart):
            return [shape.with_gap(origin)]
        return [shape._replace(nodes=(*nodes, Node(way, origin=origin))) for way in ways]

    def _arrays_outside(self, shape: Shape, rival: Nodes, origin: Keyword) -> list[Shape]:
        """An array fails a rival if some entry must, provided that it is that long."""
        document = self._document
        longest = max(len(keywords.prefix(document, node)) for node in shape.nodes + rival)
        for place in range(longest + 1):
            own, theirs = (keywords.entry_schemas(document, n, place) for n in (shape.nodes, rival))
            if theirs and self._parted(own, theirs, origin)[0] == "apart":
                if keywords.bounds(shape.nodes + rival, "array")[0] > place:
                    return [shape]
                longer = Node({"minItems": place + 1}, origin=origin)
                return [shape._replace(nodes=(*shape.nodes, longer))]
        return [shape.with_gap(origin)]


def misplaced(field: Node, types: list[Any]) -> InputError:
    """The error for `x-trie` on something other than a string."""
    hint = ". For an array, put it on the items" if "array" in types else ""
    return InputError(f'{Keyword(field, KEYWORD)} must stand beside "type": "string"{hint}')


def _is_one_of(origin: Keyword | None) -> bool:
    """A value that fits two branches of `oneOf` still fits one, so there we trust a sample."""
    return origin is not None and origin.name == "oneOf"
