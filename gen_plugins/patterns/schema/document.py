"""A JSON schema as a graph of subschemas, each of which knows its path."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

from gen_plugins.errors import InputError, InputTypeError

KEYWORD = "x-trie"
MAX_SCHEMA_DEPTH = 128

_DEFINITIONS = ("$defs", "definitions")
# Keywords whose keys are the user's names, and keywords that hold values rather than schemas.
_MAPS = (*_DEFINITIONS, "properties", "patternProperties", "dependentSchemas", "dependencies")
_DATA = ("const", "default", "enum", "example", "examples", "dependentRequired")


@dataclass(eq=False)
class Node:
    """One subschema. Those that we make ourselves have an `origin`, and may hold other nodes."""

    keywords: dict[str, Any]
    path: str = "#"  # A JSON pointer.
    resource: "Node | None" = None  # The nearest subschema with an `$id`, or the root.
    is_definition: bool = False  # It lies under `$defs`, so it need not be used.
    has_items: bool = False  # It holds or refers to a catalog field.
    origin: "Keyword | None" = None  # The user's keyword that it helps to enforce.
    excludes: "tuple[Node, ...] | None" = None  # A value must fail at least one of these.

    def get(self, keyword: str, kind: Any, default: Any = None) -> Any:
        """The value of a keyword, which must be an instance of `kind`."""
        if (value := self.keywords.get(keyword)) is None:
            return default
        if not isinstance(value, kind):
            raise InputTypeError(f"{Keyword(self, keyword)} cannot be {value!r:.60}")
        return value


class Keyword(NamedTuple):
    """A keyword in its place, as an error names it."""

    node: Node
    name: str

    def __str__(self) -> str:
        return f"{self.name} at {self.node.path:.300}"


ANYTHING, NOTHING = Node({}), Node({"enum": []})


class Document:
    """Finds every subschema, follows references, and marks what leads to a catalog field."""

    def __init__(self, schema: dict[str, Any], path: str = "#") -> None:
        self.nodes: list[Node] = []
        self._by_identity: dict[int, Node] = {}
        self._by_uri: dict[str, Node] = {}
        self._uris: dict[Node | None, str] = {None: ""}
        self._users: dict[Node, list[Node]] = defaultdict(list)
        self.root = self._add(schema, path, None, False, 0)
        self._targets: dict[Node, Node | None] = {}
        for node in self.nodes:  # The list grows if a reference points into data.
            if isinstance(reference := node.keywords.get("$ref"), str):
                self._targets[node] = target = self._find(node, reference)
                if target is not None:
                    self._users[target].append(node)
        self.fields = [node for node in self.nodes if KEYWORD in node.keywords]
        pending = list(self.fields)
        while pending:
            if not (node := pending.pop()).has_items:
                node.has_items = True
                pending += self._users[node]

    def node(self, value: Any, holder: Node, keyword: str) -> Node:
        """The node of `value`, which stands where `holder` needs a schema under `keyword`."""
        if isinstance(value, Node):
            return value
        if isinstance(value, bool):
            return ANYTHING if value else NOTHING
        if id(value) not in self._by_identity:
            raise InputTypeError(f"{Keyword(holder, keyword)} needs a schema, not {value!r:.60}")
        return self._by_identity[id(value)]

    def child(self, holder: Node, keyword: str) -> tuple[Node, ...]:
        """The one subschema under a keyword, or none."""
        value = holder.keywords.get(keyword)
        return () if value is None else (self.node(value, holder, keyword),)

    def children(self, holder: Node, keyword: str) -> list[Node]:
        """The subschemas under a keyword that lists them."""
        return [self.node(each, holder, keyword) for each in holder.get(keyword, list, ())]

    def target(self, node: Node) -> Node | None:
        """What a node's `$ref` points at. None if that lies in another document."""
        reference = node.get("$ref", str, "")
        if (target := self._targets.get(node)) is None and reference.startswith("#/"):
            raise InputError(f"{Keyword(node, '$ref')} points at nothing: {reference!r:.200}")
        return target

    def _add(
        self, keywords: dict[str, Any], path: str, above: Node | None, defined: bool, depth: int
    ) -> Node:
        node = Node(keywords, path, above and above.resource, defined)
        self.nodes.append(node)
        self._by_identity[id(keywords)] = node
        uri, anchor = _resolved(self._uris[node.resource], keywords.get("$id"))
        if above is None or uri != self._uris[node.resource]:
            node.resource, self._uris[node] = node, uri
            self._by_uri.setdefault(uri, node)
        if anchor := keywords.get("$anchor", anchor):
            self._by_uri.setdefault(f"{uri}#{anchor}", node)
        for key, value in keywords.items():
            if key in _DATA or not isinstance(value, dict | list):
                continue
            named = value.items() if key in _MAPS and isinstance(value, dict) else None
            inner = [(f"{key}/{_escaped(n)}", v) for n, v in named] if named is not None else None
            is_definition = key in (*_DEFINITIONS, "components")  # The last is OpenAPI's.
            for step, each in [(_escaped(key), value)] if inner is None else inner:
                for found, at, level in _objects(each, f"{path}/{step}", depth + 1):
                    child = self._add(found, at, node, defined or is_definition, level)
                    self._users[child] += [] if is_definition else [node]
        return node

    def _find(self, node: Node, reference: str) -> Node | None:
        uri, fragment = _resolved(self._uris[node.resource], reference)
        if fragment and not fragment.startswith("/"):
            return self._by_uri.get(f"{uri}#{fragment}")
        # Generators often give a definition an `$id`, and still point from the root.
        starts = self._by_uri.get(uri), self.root if reference.startswith("#") else None
        for start in filter(None, starts):
            for pointer in unquote(fragment), fragment:
                found = _follow(start.keywords, pointer)
                if isinstance(found, dict) and id(found) not in self._by_identity:
                    return self._add(found, start.path + pointer, start, True, 0)
                if isinstance(found, dict | bool):
                    return self.node(found, node, "$ref")
        return None


def _objects(value: Any, path: str, depth: int) -> Iterator[tuple[dict[str, Any], str, int]]:
    """The value if it is an object, or else the objects that it lists, with path and depth."""
    if depth > MAX_SCHEMA_DEPTH:
        raise InputError(f"the schema is nested more than {MAX_SCHEMA_DEPTH} deep")
    if isinstance(value, dict):
        yield value, path, depth
    for place, each in enumerate(value if isinstance(value, list) else ()):
        yield from _objects(each, f"{path}/{place}", depth + 1)


def _resolved(base: str, reference: Any) -> tuple[str, str]:
    """The URI and the fragment that a reference names."""
    if not isinstance(reference, str):
        return base, ""
    if reference.startswith("#"):
        return base, reference[1:]
    try:
        uri, fragment = urldefrag(urljoin(base, reference))
    except ValueError:
        return reference, ""
    return uri, fragment


def _follow(value: Any, pointer: str) -> Any:
    for step in pointer.split("/")[1:]:
        if isinstance(value, list):
            value = {str(place): each for place, each in enumerate(value)}
        key = step.replace("~1", "/").replace("~0", "~")
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _escaped(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")
