"""Works out which values a schema allows, as a union of *shapes*, each of one JSON type.

`{"type": ["string", "null"], "x-trie": "p"}` has two shapes: the items of the trie "p", and null.
`Shapes.of` finds them in three steps, for each branch of the schema (see `branches.py`):

1. Split the branch by type. A shape may be narrowed to a list of values, or to a trie.
2. Take away the values that `not`, a failed `if` or the other options of a `oneOf` exclude. Each
   branch of what is excluded is a *rival*.
3. Drop the shapes that no value can have.

A shape may allow fewer values than the schema does, since the answer is then still valid. It allows
more only where it names a *gap*: a keyword that it does not enforce. The writer decides whether a
gap is an error.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Context, Decimal, localcontext
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

from gen_plugins.errors import InputError
from gen_plugins.patterns.schema import keywords, regexes
from gen_plugins.patterns.schema.branches import Branches, exclusion, is_gap
from gen_plugins.patterns.schema.document import KEYWORD, NOTHING, Document, Keyword, Node
from gen_plugins.patterns.schema.keywords import Nodes, UndecidedError, holders, identity

ANY = "any"
_OF_MEMBERS = ("properties", "patternProperties", "additionalProperties", "items", "prefixItems")

# The texts of a trie's first items, by its name, and whether those are all of them.
Texts = Callable[[str], tuple[list[str], bool]]


class JsonShape(NamedTuple):
    type: str  # A JSON type, or ANY.
    # A value must pass these subschemas' keywords for its type, such as `maxLength`. Here a node
    # is a subschema, and not a node of a trie.
    nodes: Nodes
    values: list[Any] | None = None  # If set, it allows only these.
    trie: str | None = None  # If set, it allows only the items of the trie with this name.
    gaps: tuple[Keyword, ...] = ()

    def with_gap(self, keyword: Keyword) -> "JsonShape":
        return self._replace(gaps=(*self.gaps, keyword))


class Shapes:
    """Finds the shapes of one document's subschemas, and remembers them."""

    def __init__(self, document: Document, texts: Texts) -> None:
        self._document, self._texts, self._branches = document, texts, Branches(document)
        self._spend = document.budget.spend
        self._known: dict[tuple[Nodes, bool], list[JsonShape]] = {}
        self._tags = cache(partial(keywords.tags, document))
        # One node for each exclusion. Nodes compare by identity, so `_known` would miss a new one.
        self._exclusion = cache(exclusion)

    def of(self, nodes: Nodes, strict: bool = False) -> list[JsonShape]:
        """The shapes of a value that satisfies all of `nodes`. There are none if no value does.

        `if`, dependencies and the exclusiveness of `oneOf` count only if `strict`, or if one of the
        nodes leads to a catalog field.
        """
        key = nodes, strict or any(node.has_items for node in nodes)
        if key not in self._known:
            # A placeholder, so that a schema that refers to itself does not recurse for ever. It
            # allows any value, and reports `$ref` as a gap.
            gaps = tuple(Keyword(node, "$ref") for node in nodes)
            self._known[key] = [JsonShape(ANY, nodes, gaps=gaps)]
            found = []
            for branch in self._branches.of(*key):
                shapes = list(self._typed(branch))
                for node in branch:
                    shapes = shapes if node.excludes is None else self._without(shapes, node)
                found += [shape for shape in shapes if self._is_possible(shape, key[1])]
            self._known[key] = found
        return self._known[key]

    def of_key(self, nodes: Nodes, name: str) -> Nodes:
        """The subschemas that hold for the value under a key, or NOTHING if the key is banned."""
        self._spend()
        own = keywords.property_schemas(self._document, nodes, name)
        for holder in holders(nodes, "propertyNames"):
            (names,) = self._document.child(holder, "propertyNames")
            if not self._satisfying((names,), "string", [name]):
                return (NOTHING,)
        return own

    def differing_tags(self, one: Nodes, other: Nodes) -> list[str]:
        """The keys for which two objects list values that differ, as in a discriminated union."""
        self._spend()
        ours, theirs = self._tags(one), self._tags(other)
        return [key for key in ours if key in theirs and ours[key].isdisjoint(theirs[key])]

    def are_within(self, nodes: Nodes, wider: Nodes, origin: Keyword) -> bool:
        """Whether every value that we write for `nodes` is known to satisfy `wider`."""
        return not self.of((*nodes, self._exclusion(origin, wider)), True)

    def _typed(self, branch: Nodes) -> Iterator[JsonShape]:
        """Step 1: the shapes of a branch, before anything is excluded."""
        self._spend()
        nodes = tuple(node for node in branch if node.keywords)
        gaps = tuple(node.origin for node in branch if is_gap(node) and node.origin)
        types = keywords.stated_types(nodes)
        if fields := holders(nodes, KEYWORD):  # A catalog field, which may also be null.
            for kind in ["string"] if types is None else types:
                if kind not in ("string", "null"):
                    raise misplaced(fields[0], types or [])
                shape = JsonShape(kind, nodes, gaps=gaps)
                name = fields[0].keywords[KEYWORD]
                yield from self._field(shape, name) if kind == "string" else self._listed(shape)
            return
        lists = [values for node in nodes for values in keywords.literals(node)]
        if lists:  # Start from one `enum` or `const`. `_listed` holds its values to the others.
            by_type = defaultdict(list)
            for value in lists[0]:
                by_type[keywords.type_of(value)].append(value)
            for kind, values in by_type.items():
                if types is None or kind in types:
                    yield from self._listed(JsonShape(kind, nodes, values, gaps=gaps))
            return
        if types is None:  # As xgrammar does, take the type from the keywords.
            types = [kind for kind in keywords.CONSTRAINTS if _constraints(nodes, kind)]
            if not types and all(node.excludes is None for node in branch):
                yield JsonShape(ANY, nodes, gaps=gaps)
                return
            types = types or list(keywords.CONSTRAINTS)
        for kind in types:
            shape = JsonShape(kind, nodes, gaps=gaps)
            if kind in ("boolean", "null"):
                yield from self._listed(shape)
            elif kind != "integer" or "number" not in types:  # A number's shape covers integers.
                yield shape

    def _listed(self, shape: JsonShape) -> Iterator[JsonShape]:
        """The shape with just the values that pass its other keywords, if any do."""
        values = shape.values or ([True, False] if shape.type == "boolean" else [None])
        try:
            values = self._passing(shape.nodes, shape.type, values)
        except UndecidedError as error:
            shape = shape.with_gap(error.keyword)
        yield from [shape._replace(values=values)] if values else ()

    def _field(self, shape: JsonShape, name: str) -> Iterator[JsonShape]:
        """The shape of a catalog field, or nothing if no item passes one of its other keywords.

        We cannot filter the trie here. So a keyword that only some items pass is a gap, as is any
        keyword if the trie is too large to read.
        """
        shape = shape._replace(trie=name)
        names = (*keywords.CONSTRAINTS["string"], "enum", "const")
        for node, keyword in product(shape.nodes, names):
            value = node.keywords.get(keyword)
            if keyword not in node.keywords or (keyword, value) == (KEYWORD, name):
                continue
            (texts, is_all), passing = self._texts(name), None
            with suppress(UndecidedError):
                alone = Node({keyword: value}, node.path)
                passing = self._passing((alone,), "string", texts) if is_all else None
            if passing == []:
                return
            shape = shape if passing == texts else shape.with_gap(Keyword(node, keyword))
        yield shape

    def _is_possible(self, shape: JsonShape, strict: bool) -> bool:
        """Step 3: false if the bounds cross, or if a member that is needed can have no value."""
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
                # Unless strict, ignore a required key that is not declared, as xgrammar does.
                if not self.of(self.of_key(nodes, name)) and (strict or name in declared):
                    return False
        except UndecidedError:
            return True  # The writer will meet the same keyword, and report it.
        return len(needed) <= high

    def _satisfying(
        self, nodes: Nodes, kind: str, values: list[Any], assume: bool = False
    ) -> list[Any]:
        """The values, all of the type `kind`, that pass some branch of `nodes`."""
        branches = self._branches.of(nodes, True)
        kept = {identity(v) for each in branches for v in self._passing(each, kind, values, assume)}
        return [value for value in values if identity(value) in kept]

    def _passing(
        self, branch: Nodes, kind: str, values: list[Any], assume: bool = False
    ) -> list[Any]:
        """Validates values, all of the type `kind`, against one branch, and keeps those that pass.

        It raises `UndecidedError` at a keyword that it cannot judge. For `assume`, see `_assumes`.
        """
        if (types := keywords.stated_types(branch)) is not None and kind not in types:
            return []
        for listed in (each for node in branch for each in keywords.literals(node)):
            self._spend()
            if listed != values or kind != "string":  # A shortcut, for a large enum.
                allowed = {identity(value) for value in listed if keywords.type_of(value) == kind}
                values = [value for value in values if identity(value) in allowed]
        low, high = keywords.bounds(branch, kind)
        if kind in ("integer", "number"):
            values = [value for value in values if low <= value <= high]
        elif kind in keywords.SIZES and (low, high) != (0, float("inf")):
            values = [value for value in values if low <= len(value) <= high]
        for node in branch:
            self._spend()
            if values and node.origin and is_gap(node):
                raise UndecidedError(node.origin)
            if node.excludes is not None:
                excluded = self._satisfying(node.excludes, kind, values, _assumes(node.origin))
                values = _difference(values, excluded)
            for name in (*keywords.CONSTRAINTS[kind], "format"):
                if values and node.keywords.get(name) is not None:
                    values = self._passing_keyword(Keyword(node, name), values, assume)
        return values

    def _passing_keyword(self, keyword: Keyword, values: list[Any], assume: bool) -> list[Any]:
        node, name = keyword
        if name.startswith(("min", "max", "exclusive")):  # `_passing` has checked the bounds.
            return values
        if name == "format":
            # We cannot test a format, so strings pass. Only when the options of a `oneOf` are
            # compared do we assume that they fail, so that the options do not overlap.
            return [] if assume and isinstance(values[0], str) else values
        if name == "pattern":
            matches = partial(keywords.has_match, self._document, keyword, node.get(name, str))
            return list(filter(matches, values))
        if name == "multipleOf" and (divisor := node.get(name, int | float)):
            # As floats, 0.5 would be no multiple of 0.1.
            with localcontext(Context(prec=700, traps=[])):
                return [own for own in values if Decimal(str(own)) % Decimal(str(divisor)) == 0]
        if name == KEYWORD:
            texts, is_all = self._texts(node.keywords[name])
            if is_all or assume:
                return list(filter(set(texts).__contains__, values))
        if name == "required":
            needed = set(keywords.required((node,)))
            return [value for value in values if value.keys() >= needed]
        if name in _OF_MEMBERS:
            return [value for value in values if self._members_pass(node, value, assume)]
        raise UndecidedError(keyword)

    def _members_pass(self, node: Node, value: Any, assume: bool) -> bool:
        """Whether each member of an object or an array passes what one node asks of it."""
        self._spend()
        is_object = isinstance(value, dict)
        schemas_at: Any = keywords.property_schemas if is_object else keywords.entry_schemas
        for place, member in value.items() if is_object else enumerate(value):
            schemas = schemas_at(self._document, (node,), place)
            if not self._satisfying(schemas, keywords.type_of(member), [member], assume):
                return False
        return True

    def _without(self, shapes: list[JsonShape], node: Node) -> list[JsonShape]:
        """Step 2: what is left of some shapes without the values that a node excludes."""
        assert node.excludes is not None and node.origin is not None
        for rival in self._branches.of(node.excludes, True):
            shapes = [left for s in shapes for left in self._outside(s, rival, node.origin)]
        return shapes

    def _outside(self, shape: JsonShape, rival: Nodes, origin: Keyword) -> list[JsonShape]:
        """The shapes of those values that fit `shape` and fail `rival`.

        That is `[shape]` if the two never meet, and `[]` if the rival takes all. Where we cannot
        tell, it is the shape with a gap for `origin`, the keyword that excludes the rival.
        """
        self._spend()
        kind, assume = shape.type, _assumes(origin)
        tags = self.differing_tags(shape.nodes, rival) if kind == "object" else ()
        if tags and not set(tags).isdisjoint(keywords.required(shape.nodes)):
            return [shape]
        if (types := keywords.stated_types(rival)) is None:
            types = ["string"] if holders(rival, KEYWORD) else [*keywords.CONSTRAINTS]
        if kind not in types and not (kind == "number" and "integer" in types):
            return [shape]
        try:
            if shape.values is not None:
                values = _difference(shape.values, self._passing(rival, kind, shape.values, assume))
                return [shape._replace(values=values)] if values else []
            if self._never_meets(shape, rival, assume):
                return [shape]
            # A rival is plain if none of its nodes is conditional. It then matches every value of
            # this type that passes the keywords in `constraints`.
            is_plain = not any(map(_is_conditional, rival))
            constraints = _constraints(rival, kind)
            if is_plain and kind in types and not constraints:
                return []
            if kind == "object":
                is_simple = constraints <= {"properties", "required", "additionalProperties"}
                return self._objects_outside(shape, rival, origin, is_plain and is_simple)
            if kind == "array":
                return self._arrays_outside(shape, rival, origin)
            tries = {node.keywords[KEYWORD] for node in holders(rival, KEYWORD)}
            if is_plain and constraints == {KEYWORD} and tries == {shape.trie}:
                return []
        except UndecidedError as error:
            if assume and error.keyword.name == "pattern":
                return [shape]
        return [shape.with_gap(origin)]

    def _never_meets(self, shape: JsonShape, rival: Nodes, assume: bool) -> bool:
        """Whether bounds, listed values or patterns show that no value of a shape fits a rival."""
        kind = shape.type
        if shape.trie is not None:
            texts, is_all = self._texts(shape.trie)
            return (is_all or assume) and not self._passing(rival, kind, texts, assume)
        low, high = keywords.bounds(shape.nodes + rival, kind)
        if low > high:
            return True
        for listed in (each for node in rival for each in keywords.literals(node)):
            kinds = ["number", "integer"] if kind == "number" else [kind]
            groups = ((k, [v for v in listed if keywords.type_of(v) == k]) for k in kinds)
            if not any(self._passing(shape.nodes, k, own, assume) for k, own in groups):
                return True
        if kind != "string":
            return False
        for node in holders(rival, KEYWORD):
            texts, is_all = self._texts(node.keywords[KEYWORD])
            if is_all or assume:
                return not self._passing(shape.nodes, kind, texts, assume)
        own, theirs = _string_rules(shape.nodes), _string_rules(rival)
        if assume and own and theirs and own.isdisjoint(theirs):
            return True
        for (name, one), (other_name, other) in product(own, theirs):
            self._spend()
            if name == other_name == "pattern" and regexes.are_disjoint(one, other):
                return True
        return False

    def _compared(self, own: Nodes, theirs: Nodes, origin: Keyword) -> str:
        """How many of the values of `own` fit `theirs`: "none", "some", "all" or "unknown"."""
        before, after = self.of(own, True), self.of((*own, self._exclusion(origin, theirs)), True)
        gaps = {gap for shape in before for gap in shape.gaps}
        if before == after:
            return "none"
        if any(gap not in gaps for shape in after for gap in shape.gaps):
            return "unknown"
        return "some" if after else "all"

    def _objects_outside(
        self, shape: JsonShape, rival: Nodes, origin: Keyword, is_complete: bool
    ) -> list[JsonShape]:
        """`_outside` for an object: one shape for each *way* in which it can fail the rival.

        A way is a schema to add: leave out a key that the rival requires, or write a key with a
        value that the rival rejects. `is_complete` says that there is no other way to fail it.
        """
        nodes, needed = shape.nodes, keywords.required(shape.nodes)
        is_open = keywords.is_open(nodes) or bool(holders(nodes, "patternProperties"))
        names = dict.fromkeys(needed + keywords.named(nodes + rival if is_open else nodes))
        ways: list[dict[str, Any]] = []
        for name in keywords.required(rival):
            if name not in names or not self.of(self.of_key(nodes, name)):
                return [shape]
            ways += [] if name in needed else [{"properties": {name: False}}]
        is_complete &= not (is_open and holders(rival, "additionalProperties"))
        has_tag = False  # Whether writing some optional key, with any value, fails the rival.
        for name in names:
            own, theirs = self.of_key(nodes, name), self.of_key(rival, name)
            if not theirs or not self.of(own):
                continue
            fitting = self._compared(own, theirs, origin)
            if fitting == "none" and name in needed:
                return [shape]
            if fitting in ("none", "some"):
                narrowed = {name: self._exclusion(origin, theirs)} if fitting == "some" else {}
                ways.append({"required": [name], "properties": narrowed})
            has_tag |= fitting == "none"
            is_complete &= fitting != "unknown"
        # Each way that we found gives only valid answers. But if we missed some, the others could
        # rule out most valid answers. That is a gap, unless a key tells the two options apart.
        if not (is_complete or has_tag):
            return [shape.with_gap(origin)]
        return [shape._replace(nodes=(*nodes, Node(way, origin=origin))) for way in ways]

    def _arrays_outside(self, shape: JsonShape, rival: Nodes, origin: Keyword) -> list[JsonShape]:
        """`_outside` for an array: find an entry that the rival always rejects, and require it."""
        document = self._document
        longest = max(len(keywords.prefix(document, node)) for node in shape.nodes + rival)
        for place in range(longest + 1):
            own, theirs = (keywords.entry_schemas(document, n, place) for n in (shape.nodes, rival))
            if theirs and self._compared(own, theirs, origin) == "none":
                if keywords.bounds(shape.nodes + rival, "array")[0] > place:
                    return [shape]
                longer = Node({"minItems": place + 1}, origin=origin)
                return [shape._replace(nodes=(*shape.nodes, longer))]
        return [shape.with_gap(origin)]


def misplaced(field: Node, types: list[Any]) -> InputError:
    """The error for `x-trie` on something other than a string."""
    hint = ". For an array, put it on the items" if "array" in types else ""
    return InputError(f'{Keyword(field, KEYWORD)} must stand beside "type": "string"{hint}')


def _assumes(origin: Keyword | None) -> bool:
    """Whether to assume that a rival does not overlap, where we cannot prove it: only for `oneOf`.

    A large trie is then judged by its first items, and different formats or patterns are taken to
    be disjoint. At worst the answer fits two options, and a catalog field still holds an item.
    """
    return origin is not None and origin.name == "oneOf"


def _is_conditional(node: Node) -> bool:
    """Whether a node restricts values by something other than their type's keywords."""
    return node.excludes is not None or is_gap(node) or bool(keywords.literals(node))


def _constraints(nodes: Nodes, kind: str) -> set[str]:
    """The keywords in `nodes` that constrain a value of this type."""
    return {name for name in keywords.CONSTRAINTS[kind] if holders(nodes, name)}


def _string_rules(nodes: Nodes) -> set[tuple[str, str]]:
    return {(key, n.get(key, str)) for key in ("pattern", "format") for n in holders(nodes, key)}


def _difference(values: list[Any], others: list[Any]) -> list[Any]:
    dropped = set(map(identity, others))
    return [value for value in values if identity(value) not in dropped]
