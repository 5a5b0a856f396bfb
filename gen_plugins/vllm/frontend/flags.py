"""The flags of `vllm serve`. They only write `additional_config`, which reaches every process."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from gen_plugins.vllm.settings import DEFAULT, KEY, NAME


def add_cli_args(original: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm.config.structured_outputs import StructuredOutputsBackend

    parser = original(parser, *args, **kwargs)
    group = parser.add_argument_group(
        "GuidedDecoding",
        "--guided-decoding-backend and --guided-decoding-trie-path, from gen-plugins.",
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
        vars(config)[KEY] = True
        return config

    return parse_config


def parse_args(original: Callable[..., Namespace], *args: Any, **kwargs: Any) -> Namespace:
    """Translate at once: an API server's process reads the arguments before it loads plugins."""
    return _translate(original(*args, **kwargs))


def from_cli_args(original: Callable[..., Any], cls: Any, args: Namespace) -> Any:
    engine_args = original(cls, _translate(args))  # Again, for a parser that is not vLLM's.
    vars(engine_args)["gen_plugins_command"] = args
    return engine_args


def _translate(args: Namespace) -> Namespace:
    backend = getattr(args, "guided_decoding_backend", None)
    paths = getattr(args, "guided_decoding_trie_path", None) or []
    structured = getattr(args, "structured_outputs_config", None)
    if backend not in (None, "trie"):
        if args.structured_outputs_config.backend not in ("auto", backend):
            sys.exit("--guided-decoding-backend and --structured-outputs-config name two backends")
        args.structured_outputs_config = replace(args.structured_outputs_config, backend=backend)
    if backend == "trie" or paths or getattr(structured, KEY, False):
        others = args.additional_config or {}
        ours = others.get(KEY, {})
        tries = ours.get("tries", {}) | _by_name(paths)
        args.additional_config = others | {KEY: ours | {"tries": tries}}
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
