"""A JSON schema as a graph of subschemas, each with its path, and the CPU time that it may cost."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from gen_plugins.errors import InputError, InputTypeError, require

KEYWORD = "x-trie"
MISSPELLING = re.compile(r"(?i:\W?(?:x[\W_]?(?:tries?|tire|trei)|trie)\W?)")
MAX_SCHEMA_DEPTH = 128

_DEFINITIONS = ("$defs", "definitions", "components")  # The last is OpenAPI's.
# Keywords whose keys are the user's names, and keywords that hold values rather than schemas.
_OF_KEYS = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_MAPS = (*_OF_KEYS, "$defs", "definitions", "schemas")
_DATA = ("const", "default", "enum", "example", "examples", "dependentRequired", "discriminator")
# Keywords whose subschemas apply to the value, or to a part of it.
APPLICATORS = {*_OF_KEYS} | set(
    """allOf anyOf oneOf not if then else extends items prefixItems additionalItems contains
    unevaluatedItems additionalProperties unevaluatedProperties propertyNames $ref""".split()
)
# Any other keyword that begins with $ could be a reference that we would not follow.
_CORE = "$ref $defs $id $anchor $dynamicAnchor $recursiveAnchor $schema $vocabulary $comment"
MAX_REWRITE_SECONDS, MAX_COMPILE_SECONDS = 2, 10
_TOO_INTRICATE = (
    "the schema is too intricate: {} it would take over {:.2g} s of CPU. Use fewer unions, "
    "patterns or optional keys, and maxLength in place of a pattern's long repeat"
)


class OutOfTime(InputError):
    """Rewriting a schema has used up its time."""


class Budget:
    """Bounds the CPU time of one schema, since merging unions multiplies the work.

    Our own time is measured. xgrammar cannot be interrupted, so its time is estimated beforehand.
    """

    def __init__(self, text: str, seconds: float = MAX_REWRITE_SECONDS) -> None:
        self._seconds = seconds + min(len(text) / 1e6, 3)  # Large enums must become tries.
        self._deadline = time.thread_time() + self._seconds
        self._soonest = time.monotonic() + self._seconds  # This clock is far cheaper to read.
        self.compile_seconds: float = MAX_COMPILE_SECONDS  # What is left.

    def spend(self, compile_seconds: float = 0) -> None:
        """Raises once either limit is passed. Every loop that a schema can multiply calls it."""
        self.compile_seconds -= compile_seconds
        if self.compile_seconds < 0:
            raise InputError(_TOO_INTRICATE.format("compiling", MAX_COMPILE_SECONDS))
        if time.monotonic() > self._soonest and time.thread_time() > self._deadline:
            raise OutOfTime(_TOO_INTRICATE.format("rewriting", self._seconds))


@dataclass(eq=False)
class Node:
    """One subschema. Those that we make ourselves have an `origin`, and may hold other nodes."""

    keywords: dict[str, Any]
    path: str = "#"  # A JSON pointer, for errors. A long one is cut.
    parent: "Node | None" = None
    is_definition: bool = False  # It lies under `$defs`, so it need not be used.
    has_items: bool = False  # It is, holds or refers to a catalog field.
    target: "Node | None" = None  # What its `$ref` points at.
    origin: "Keyword | None" = None  # The user's keyword that it helps to enforce.
    excludes: "tuple[Node, ...] | None" = None  # A value must fail at least one of these.

    def get(self, keyword: str, kind: Any, default: Any = None) -> Any:
        """The value of a keyword, which must be an instance of `kind`."""
        if (value := self.keywords.get(keyword)) is None:
            return default
        if not isinstance(value, kind):
            raise InputTypeError(f"{Keyword(self, keyword)} cannot be {value!r:.60}")
        return value

    def lineage(self) -> list["Node"]:
        """The nodes from the root down to this one."""
        return [*(self.parent.lineage() if self.parent else ()), self]


class Keyword(NamedTuple):
    """A keyword in its place, as an error names it."""

    node: Node
    name: str

    def __str__(self) -> str:
        return f"{self.name:.60} at {self.node.path}"


ANYTHING, NOTHING = Node({}), Node({"enum": []})


class Document:
    """Every subschema of a schema. `fields` are the catalog fields: those that have `x-trie`."""

    def __init__(self, schema: dict[str, Any], budget: Budget, path: str = "#") -> None:
        self.budget = budget
        self.nodes: list[Node] = []
        self._by_identity: dict[int, Node] = {id(True): ANYTHING, id(False): NOTHING}
        self._inner: dict[int, list[Any]] = defaultdict(list)  # The subschemas of each, as JSON.
        self._uses: dict[Node, list[Node]] = defaultdict(list)  # Those that apply where it does.
        self.root = self._add(Node(schema, path), 0)
        self.fields = [node for node in self.nodes if KEYWORD in node.keywords]

    def node(self, value: Any, holder: Node, keyword: str) -> Node:
        """The node of `value`, which stands where `holder` needs a schema under `keyword`."""
        if (node := value if isinstance(value, Node) else self._by_identity.get(id(value))) is None:
            raise InputTypeError(f"{Keyword(holder, keyword)} needs a schema, not {value!r:.60}")
        return node

    def child(self, holder: Node, keyword: str) -> tuple[Node, ...]:
        """The one subschema under a keyword, or none."""
        value = holder.keywords.get(keyword)
        return () if value is None else (self.node(value, holder, keyword),)

    def children(self, holder: Node, keyword: str) -> list[Node]:
        """The subschemas under a keyword that lists them."""
        self.budget.spend()
        return [self.node(each, holder, keyword) for each in holder.get(keyword, list, ())]

    def link(self) -> None:
        """Sets `target` and `has_items` on each node that is used.

        A reference that we cannot follow is refused wherever it stands, since it may have been
        meant for a catalog field.
        """
        users = defaultdict(list)
        for node in _reached([self.root], self._uses):
            for key, value in node.keywords.items():
                is_unknown = key.startswith("$") and key not in _CORE.split()
                if is_unknown or (key.lower() == "ref" and "#" in str(value)):
                    raise InputError(
                        f"{Keyword(node, key)} cannot be enforced in a schema with {KEYWORD}. "
                        "For a reference, write $ref"
                    )
            if node.get("$ref", str) is not None:
                node.target = self._target(node)
                self._uses[node].append(node.target)
            for used in self._uses[node]:
                users[used].append(node)
        for node in _reached(self.fields, users):
            node.has_items = True

    def _add(self, node: Node, depth: int) -> Node:
        self.budget.spend()
        self.nodes.append(node)
        self._by_identity[id(node.keywords)] = node
        for key, value in node.keywords.items():
            if isinstance(value, str) and key != KEYWORD and MISSPELLING.fullmatch(key):
                raise InputError(f"unknown keyword {Keyword(node, key)}: did you mean {KEYWORD}?")
            if key in _DATA or not isinstance(value, dict | list):
                continue
            places = {_escaped(key): value}
            if key in _MAPS and isinstance(value, dict):
                places = {f"{key}/{_escaped(name)}": each for name, each in value.items()}
            for step, each in places.items():
                for found, path, level in _objects(each, f"{node.path}/{step}"[:300], depth + 1):
                    child = Node(found, path, node, node.is_definition or key in _DEFINITIONS)
                    self._add(child, level)
                    self._inner[id(node.keywords)].append(found)
                    if key in APPLICATORS:
                        self._uses[node].append(child)
        return node

    def _target(self, node: Node) -> Node:
        self.budget.spend()
        require("referencing", "xgrammar")  # Here, since errors are swallowed below.
        reference, lineage = node.keywords["$ref"], node.lineage()
        # Generators often give a definition an `$id`, and still point from the root.
        for scopes in lineage, lineage[:1]:
            # On a malformed schema or pointer, `referencing` raises errors of many types.
            with suppress(Exception):
                dialect, resolver = self._references
                for scope in scopes:
                    resolver = resolver.in_subresource(dialect.create_resource(scope.keywords))
                return self._by_identity[id(resolver.lookup(reference).contents)]
        raise InputError(
            f"{Keyword(node, '$ref')} points at nothing in this schema: {reference!r:.200}"
        )

    @cached_property
    def _references(self) -> tuple[Any, Any]:
        """A dialect and a resolver. Few schemas name their draft, so the dialect takes all."""
        referencing = require("referencing", "xgrammar")
        id_key = "id" if "draft-04" in str(self.root.keywords.get("$schema")) else "$id"

        def anchors_in(dialect: Any, own: dict[str, Any]) -> list[Any]:
            in_id = str(own.get(id_key)).partition("#")[2]
            names = own.get("$anchor"), own.get("$dynamicAnchor"), in_id
            return [referencing.Anchor(n, dialect.create_resource(own)) for n in names if n]

        dialect = referencing.Specification(
            name="any draft",
            id_of=lambda own: str(own.get(id_key, "")).partition("#")[0] or None,
            subresources_of=lambda own: self._inner[id(own)],
            anchors_in=anchors_in,
            maybe_in_subresource=lambda segments, resolver, subresource: resolver,
        )
        root = dialect.create_resource(self.root.keywords)
        return dialect, referencing.Registry().with_resource("", root).crawl().resolver()


def _reached(starts: Iterable[Node], edges: dict[Node, list[Node]]) -> Iterator[Node]:
    """Each node that the edges lead to, once. A node's edges are read after it is yielded."""
    pending, seen = list(starts), set()
    for node in pending:
        if node not in seen:
            seen.add(node)
            yield node
            pending += edges[node]


def _objects(value: Any, path: str, depth: int) -> Iterator[tuple[dict[str, Any], str, int]]:
    """The value if it is an object, or else the objects that it lists, with path and depth."""
    if depth > MAX_SCHEMA_DEPTH:
        raise InputError(f"the schema is nested more than {MAX_SCHEMA_DEPTH} deep")
    if isinstance(value, dict):
        yield value, path, depth
    for place, each in enumerate(value if isinstance(value, list) else ()):
        yield from _objects(each, f"{path}/{place}", depth + 1)


def _escaped(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")
