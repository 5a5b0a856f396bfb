"""Multiplies out references, unions and conditions, so that what is left is a flat union.

`{"allOf": [A], "anyOf": [B, C]}` has two *branches*: A with B, and A with C. A branch is a tuple of
nodes, and a value passes it by satisfying the plain keywords of each, such as `type` or `maximum`.
"""

from collections.abc import Iterator
from itertools import product

from gen_plugins.patterns.schema import keywords
from gen_plugins.patterns.schema.document import ANYTHING, Document, Keyword, Node
from gen_plugins.patterns.schema.keywords import Nodes

# The most branches that multiplying two unions may give: near a catalog field, and elsewhere.
MAX_BRANCHES, MAX_PLAIN_BRANCHES = 512, 32
MAX_EXCLUSIVE = 128  # A longer `oneOf` is read as `anyOf`, as each pair would be compared.

_NEVER_ENFORCED = ("extends", "disallow", "divisibleBy")  # Of draft 3.
_DEPENDENCIES = ("dependentRequired", "dependentSchemas", "dependencies")
# A subschema with none of these keywords is already one branch.
_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "nullable", *_DEPENDENCIES}
_IN_PLACE |= {"unevaluatedItems", "unevaluatedProperties", *_NEVER_ENFORCED}
_NULL = Node({"type": "null"})

Union = list[Nodes]  # A value must pass at least one of the branches.


def gap(keyword: Keyword) -> Node:
    """Stands in a branch for a keyword that is not enforced."""
    return Node({}, origin=keyword)


def is_gap(node: Node) -> bool:
    return node.origin is not None and node.excludes is None and not node.keywords


def exclusion(keyword: Keyword, nodes: Nodes) -> Node:
    """Stands in a branch for the values that do not satisfy `nodes`."""
    return Node({}, origin=keyword, excludes=nodes)


class Branches:
    """With `strict` off, `oneOf` is read as `anyOf` and conditions are passed over."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._known: dict[tuple[Node, bool], Union] = {}

    def of(self, nodes: Nodes, strict: bool) -> Union:
        """The branches of a value that must satisfy all of `nodes`."""
        if all(_IN_PLACE.isdisjoint(node.keywords) for node in nodes):
            return [tuple(dict.fromkeys(nodes))]
        union: Union = [()]
        for node in nodes:
            union = self._both(union, self._of(node, strict), Keyword(node, "anyOf"), strict)
        return union

    def _of(self, node: Node, strict: bool) -> Union:
        if (node, strict) not in self._known:
            self._known[node, strict] = []  # A reference back to here adds no value.
            union: Union = [()]
            for name, factor in self._factors(node, strict):
                union = self._both(union, factor, Keyword(node, name), strict)
            union = self._with_unevaluated(node, union)
            # With a type beside it, `nullable` adds to that. Without, it wraps a reference.
            if node.keywords.get("nullable") is True and "type" not in node.keywords:
                union = [*union, (_NULL,)]
            self._known[node, strict] = union
        return self._known[node, strict]

    def _both(self, first: Union, second: Union, keyword: Keyword, strict: bool) -> Union:
        """The product of two unions. If it would be too large, `keyword` is left unenforced."""
        self._document.budget.spend()
        most = MAX_BRANCHES if strict else MAX_PLAIN_BRANCHES
        if len(first) * len(second) > max(most, len(first), len(second)):
            second = [(gap(keyword),)]
        both = (tuple(dict.fromkeys(one + other)) for one, other in product(first, second))
        return list(dict.fromkeys(both))

    def _factors(self, node: Node, strict: bool) -> Iterator[tuple[str, Union]]:
        """The unions that must all hold, by keyword. Their order is that of an object's keys."""
        document, own = self._document, node.keywords
        inherited = [("$ref", self._of(node.target, strict))] if node.target else []
        inherited += [("allOf", self._of(e, strict)) for e in document.children(node, "allOf")]
        for name, union in inherited:
            is_nullable = own.get("nullable") is True and "type" in own
            yield name, [*union, (_NULL,)] if is_nullable else union
        yield "allOf", [(node,)]
        for name in "anyOf", "oneOf":
            if own.get(name) is not None:
                yield name, list(self._options(Keyword(node, name), strict))
        if denied := document.child(node, "not"):
            yield "not", [(exclusion(Keyword(node, "not"), denied),)]
        for name in _NEVER_ENFORCED:
            if name in own:
                yield name, [(gap(Keyword(node, name)),)]
        if strict:
            yield from self._conditions(node)

    def _options(self, keyword: Keyword, strict: bool) -> Iterator[Nodes]:
        options = self._document.children(*keyword)
        is_exclusive = strict and keyword.name == "oneOf" and len(options) <= MAX_EXCLUSIVE
        rivals = [exclusion(keyword, (option,)) for option in options] if is_exclusive else []
        for place, option in enumerate(options):
            self._document.budget.spend()
            for branch in self._of(option, strict):
                yield (*branch, *rivals[:place], *rivals[place + 1 :])

    def _conditions(self, node: Node) -> Iterator[tuple[str, Union]]:
        condition, then, otherwise = (self._document.child(node, k) for k in ("if", "then", "else"))
        if condition and (then or otherwise):
            fails = exclusion(Keyword(node, "if"), condition)
            yield "if", self.of(condition + then, True) + self.of((*otherwise, fails), True)
        for name in _DEPENDENCIES:
            origin = Keyword(node, name)
            for key, needs in node.get(name, dict, {}).items():
                is_list = isinstance(needs, list)
                absent = Node({"properties": {key: False}}, origin=origin)
                present = Node({"required": [key, *(needs if is_list else ())]}, origin=origin)
                more = () if is_list else (self._document.node(needs, *origin),)
                yield name, [(absent,), *self.of((present, *more), True)]

    def _with_unevaluated(self, node: Node, union: Union) -> Union:
        """Restates `unevaluated...` for each branch, now that we know what the branch evaluates."""
        document = self._document
        for rest in document.child(node, "unevaluatedProperties"):
            origin = Keyword(node, "unevaluatedProperties")
            union = [branch + _other_keys(origin, branch, rest) for branch in union]
        for rest in document.child(node, "unevaluatedItems"):
            origin = Keyword(node, "unevaluatedItems")
            union = [branch + self._other_entries(origin, branch, rest) for branch in union]
        return union

    def _other_entries(self, origin: Keyword, branch: Nodes, rest: Node) -> Nodes:
        if keywords.entry_schemas(self._document, branch, float("inf")):
            return ()
        length = max(len(keywords.prefix(self._document, node)) for node in branch)
        return (Node({"prefixItems": [True] * length, "items": rest}, origin=origin),)


def _other_keys(origin: Keyword, branch: Nodes, rest: Node) -> Nodes:
    if keywords.holders(branch, "additionalProperties"):
        return ()
    evaluated = {
        name: {key: ANYTHING for node in branch for key in node.get(name, dict, ())}
        for name in ("properties", "patternProperties")
    }
    return (Node(evaluated | {"additionalProperties": rest}, origin=origin),)
