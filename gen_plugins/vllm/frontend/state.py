"""A front end's view of the trie backend: what a request asks for, and whether it may have it."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.tokenizers import cached_tokenizer_from_config

from gen_plugins.errors import GenPluginsError, InputError, InputTypeError
from gen_plugins.serving.choices import Choices
from gen_plugins.serving.constraint import Constraint, Recipe
from gen_plugins.serving.store import Catalog
from gen_plugins.trie.fit import as_eos_ids, check_model, check_tokenizer, item_with
from gen_plugins.trie.trie import Trie
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.reasoning import Reasoning
from gen_plugins.vllm.settings import DEFAULT, KEY, MAX_FILTER_IDS, NONE, Settings

_ARGUMENTS = ("trie", "trie_include", "trie_exclude")
_CONTRADICTING = (
    "min_tokens",
    "ignore_eos",
    "allowed_token_ids",
    "stop",
    "bad_words",
    "repetition_detection",
)


class Refusal(VLLMValidationError, InputError):
    """Ours for a caller in Python, and a 400 for vLLM's server."""


class TypeRefusal(Refusal, InputTypeError):
    pass


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except GenPluginsError as error:
        metrics.ERRORS.labels("refused").inc()
        raise (TypeRefusal if isinstance(error, TypeError) else Refusal)(str(error)) from None


@dataclass(frozen=True)
class Ask:
    """The parts of a request that decide its constraint."""

    extra_args: dict[str, Any] = field(default_factory=dict)
    structured_outputs: Any = None
    takes_default: bool = False

    @staticmethod
    def of(params: Any, *, takes_default: bool = False) -> "Ask":
        extra_args = getattr(params, "extra_args", None) or {}
        return Ask(extra_args, params.structured_outputs, takes_default)

    @staticmethod
    def named(trie: str, include: Any, exclude: Any) -> "Ask":
        return Ask(dict(zip(_ARGUMENTS, (trie, include, exclude), strict=True)))


def front_of(engine: Any) -> "Front | None":
    """Of an `LLMEngine` or an `AsyncLLM`. One process may hold engines with and without tries."""
    return getattr(getattr(engine, "input_processor", None), KEY, None)


class Front:
    def __init__(self, config: Any, settings: Settings, catalog: Catalog) -> None:
        self.config, self.settings, self.catalog = config, settings, catalog
        self.tokenizer = cached_tokenizer_from_config(model_config=config.model_config)
        if self.tokenizer is None:
            raise InputError("the trie backend needs the tokenizer: drop skip_tokenizer_init")
        self.generation_config = config.model_config.try_get_generation_config()
        given = self.generation_config.get("eos_token_id"), self.tokenizer.eos_token_id
        self.eos_token_ids = as_eos_ids(
            [token for ids in given if ids not in (None, []) for token in as_eos_ids(ids)]
        )
        self.reasoning = Reasoning(config, self.tokenizer)
        model = self.eos_token_ids, config.model_config.get_vocab_size()
        self._choices, tokenizer = Choices(self.tokenizer, *model), self.tokenizer

        def check(trie: Trie) -> None:
            check_tokenizer(trie, tokenizer)
            check_model(trie, *model)

        catalog.start(check)

    def resolve(self, ask: Ask) -> Constraint | None:
        """The trie for a request, or None if it is vLLM's to serve."""
        args, structured = ask.extra_args, ask.structured_outputs
        for key in args:
            if key == KEY:
                raise InputError(f"the argument {KEY!r} is internal, and a request cannot set it")
            if str(key).startswith("trie_") and key not in _ARGUMENTS:
                raise InputError(f"unknown argument {key!r:.60}; there are {', '.join(_ARGUMENTS)}")
        name, include, exclude = args.get("trie"), *(_ids(args, key) for key in _ARGUMENTS[1:])
        filtered = include is not None or exclude is not None
        if name is not None and not isinstance(name, str):
            raise InputTypeError(f"trie must be the name of a trie, not {name!r:.60}")
        if structured is not None:
            if name not in (None, NONE) or filtered:
                raise InputError("a trie cannot be combined with another structured output")
            return (
                None if structured.choice is None else self._choices.constraint(structured.choice)
            )
        if name is None and (filtered or ask.takes_default) and DEFAULT in self.catalog.current:
            name = DEFAULT
        if name is None or name == NONE:
            if filtered:
                raise InputError("trie_include and trie_exclude need a trie to filter")
            return None
        snapshot, path = self.catalog.get(name), str(self.catalog.paths.get(name, ""))
        trie = snapshot.trie.filter(include=include, exclude=exclude)
        recipe = Recipe(name, snapshot.version, path, _plain_ids(include), _plain_ids(exclude))
        return Constraint(name, trie, recipe.pack(), snapshot)

    async def resolve_aside(self, ask: Ask) -> Constraint | None:
        """`resolve`, with any list worked on in a thread so that other requests go on."""
        choice = getattr(ask.structured_outputs, "choice", None)
        if choice is None and ask.extra_args.keys().isdisjoint(_ARGUMENTS[1:]):
            return self.resolve(ask)
        return await asyncio.to_thread(self.resolve, ask)


def check_options(options: Any, constraint: Constraint) -> None:
    """Refuse what would cut an item or ban its end. `options` is a request or its parameters."""
    for name in _CONTRADICTING:
        if getattr(options, name, None):
            raise InputError(f"{name} contradicts the trie, which decides where an answer ends")
    for token in getattr(options, "stop_token_ids", None) or ():
        if item_with(constraint.trie, token) is not None:
            raise InputError(f"stop_token_ids contradicts the trie: an item holds token {token}")


def _ids(args: dict[str, Any], key: str) -> Any:
    ids = args.get(key)
    if ids is None:
        return None
    if isinstance(ids, str | bytes | dict) or not isinstance(ids, Iterable):
        raise InputTypeError(f"{key} must be a list of item ids, not {ids!r:.60}")
    ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    if len(ids) > MAX_FILTER_IDS:
        raise InputError(f"{key} has {len(ids):,} ids, and the limit is {MAX_FILTER_IDS:,}")
    return ids


def _plain_ids(ids: list[Any] | None) -> list[Any] | None:
    """Text names the same item as a number, and carries any size or subclass."""
    return ids and [i if type(i) is int and abs(i) < 2**63 else str(i) for i in ids]
