"""`x-trie` in a tool's parameters: enforced if vLLM constrains the call, or else refused."""

import json
from typing import Any

from gen_plugins.errors import InputError
from gen_plugins.patterns.schemas import names_a_trie
from gen_plugins.vllm.catalogs.requests import Schema


def schemas_with_tries(tools: Any, choice: Any = None) -> list[dict[str, Any]]:
    """The parameters of each tool that may be called, if they name a trie."""
    return [_get(function, "parameters") for function in _with_tries(tools, choice)]


def make_strict(tools: Any, choice: Any) -> None:
    """Many parsers hold only a strict tool to its parameters, and clients send False unasked."""
    for function in _with_tries(tools, choice):
        if hasattr(function, "strict"):
            function.strict = True


def _with_tries(tools: Any, choice: Any) -> list[Any]:
    chosen = _get(_function(choice), "name")
    return [
        function
        for function in map(_function, () if choice == "none" else tools or ())
        if chosen in (None, _get(function, "name"))
        and isinstance(parameters := _get(function, "parameters"), dict)
        and _count(parameters)
    ]


def check_enforced(parameters: list[dict[str, Any]], final: Schema | None) -> None:
    """`final` is what vLLM has made of the tools, in which they share their definitions."""
    shared = {name: each for own in parameters for name, each in _definitions(own).items()}
    wanted = _count(shared) + sum(_count(own) - _count(_definitions(own)) for own in parameters)
    if wanted > (0 if final is None else names_a_trie(final.text)):
        raise InputError(
            "a tool has x-trie, but vLLM would not constrain its call. Set tool_choice to required "
            "or to that tool"
        )


def _definitions(schema: dict[str, Any]) -> dict[str, Any]:
    return found if isinstance(found := schema.get("$defs"), dict) else {}


def _count(schema: Any) -> int:
    return names_a_trie(json.dumps(schema, default=str))


def _function(tool: Any) -> Any:
    """Chat wraps a function in its tool, and the Responses API does not."""
    return _get(tool, "function") or tool


def _get(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)
