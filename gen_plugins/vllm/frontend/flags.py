"""The flags of `vllm serve`. They only write `additional_config`, which reaches every process."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from gen_plugins.vllm import wire
from gen_plugins.vllm.compat.hooks import Original
from gen_plugins.vllm.settings import DEFAULT, KEY, NAME


def add_cli_args(original: Original, parser: Any, *args: Any, **kwargs: Any) -> Any:
    from gen_plugins.vllm.compat import StructuredOutputsBackend

    parser = original(parser, *args, **kwargs)
    group = parser.add_argument_group(
        "GuidedDecoding",
        "--guided-decoding-backend, --guided-decoding-trie-path and the routes, from gen-plugins.",
    )
    group.add_argument(
        "--guided-decoding-backend",
        choices=["trie", *get_args(StructuredOutputsBackend)],
        help="With 'trie', tries constrain requests and every beam, and choice lists become tries. "
        "Any other value picks vLLM's own backend for structured outputs.",
    )
    group.add_argument(
        "--guided-decoding-trie-path",
        nargs="+",
        action="extend",
        metavar="[NAME=]FILE",
        help="Trie files to serve. One without a name is 'default', which constrains every "
        "request that brings no tools and no other constraint.",
    )
    group.add_argument(
        "--guided-decoding-trie-routes",
        action="store_true",
        help="Serve POST /v1/trie/search and GET /v1/tries.",
    )
    if action := parser._option_string_actions.get("--structured-outputs-config"):
        action.type = _accepting_trie(action.type)
    return parser


def _accepting_trie(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """vLLM's backend is a closed Literal, so take "trie" out and leave a note of it."""

    def parse_config(text: str) -> Any:
        given = None
        with suppress(ValueError):
            given = json.loads(text)
        if not isinstance(given, dict) or given.get("backend") != "trie":
            return parse(text)
        config = parse(json.dumps(given | {"backend": "auto"}))
        wire.ASKS_FOR_TRIE.set(config, True)
        return config

    return parse_config


def parse_args(original: Original, *args: Any, **kwargs: Any) -> Namespace:
    """Translate at once: an API server's process reads the arguments before it loads plugins."""
    return _translate(original(*args, **kwargs))


def from_cli_args(original: Original, cls: Any, args: Namespace, *more: Any, **kwargs: Any) -> Any:
    _translate(args)  # Again, for a parser that is not vLLM's.
    engine_args = original(cls, args, *more, **kwargs)
    wire.COMMAND.set(engine_args, args)
    return engine_args


def _translate(args: Namespace) -> Namespace:
    backend = getattr(args, "guided_decoding_backend", None)
    paths = getattr(args, "guided_decoding_trie_path", None) or []
    routes = getattr(args, "guided_decoding_trie_routes", False)
    structured = getattr(args, "structured_outputs_config", None)
    if backend not in (None, "trie"):
        if args.structured_outputs_config.backend not in ("auto", backend):
            sys.exit("--guided-decoding-backend and --structured-outputs-config name two backends")
        args.structured_outputs_config = replace(args.structured_outputs_config, backend=backend)
    if backend == "trie" or paths or routes or wire.ASKS_FOR_TRIE.get(structured):
        others = args.additional_config or {}
        ours = others.get(KEY, {})
        if isinstance(ours, dict) and isinstance(tries := ours.get("tries", {}), dict):
            ours = ours | {"tries": tries | _by_name(paths)} | ({"routes": True} if routes else {})
        args.additional_config = others | {KEY: ours}
    return args


def _by_name(paths: list[str]) -> dict[str, str]:
    tries: dict[str, str] = {}
    for given in paths:
        name, equals, path = given.partition("=")
        if not equals or not NAME.fullmatch(name):  # As in ./day=3/catalog.trie
            name, path = DEFAULT, given
        if tries.setdefault(name, path) != path:
            sys.exit(f"--guided-decoding-trie-path gives two files for {name!r}; use NAME=FILE")
    return tries
