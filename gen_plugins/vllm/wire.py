"""All that we attach to vLLM's objects, or send between its processes.

    config      Configured                                      launcher -> every process
    request     Constrained, BeamStep or Search                 handler -> input processor
                Mask, BeamStep or Search, as bytes              input processor -> engine, worker
    output      a BeamStep's scores, in its logprobs            worker -> front end
                a SearchResult, in its prompt logprobs

No client can send an object or bytes, and the input processor refuses any other value.
"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Generic, TypeVar

import msgspec

from gen_plugins.beam.options import SearchOptions
from gen_plugins.errors import InputError
from gen_plugins.patterns.plan import Plan
from gen_plugins.rows.ids import ItemId
from gen_plugins.vllm.catalogs.boosts import SentBonuses
from gen_plugins.vllm.catalogs.recipes import Constraint, Recipe
from gen_plugins.vllm.compat import hooks, ledger
from gen_plugins.vllm.settings import KEY, Settings

Value = TypeVar("Value")


# The config


class Configured(str):
    """Takes the place of the settings in `additional_config`, once they have been checked.

    As a string it is always the same, so a trie's path does not change the key of vLLM's compile
    cache. A process that unpickles it installs the plugin, which vLLM does not do in one that is
    only handed a config.
    """

    settings: Settings
    served: tuple[Recipe, ...]  # What was served at the start.

    @staticmethod
    def of(settings: Settings, served: tuple[Recipe, ...]) -> "Configured":
        hooks.install(ledger.AT_LOAD)
        configured = Configured("on")
        configured.settings, configured.served = settings, served
        return configured

    def __reduce__(self) -> tuple[Any, ...]:
        return Configured.of, (self.settings, self.served)

    def __deepcopy__(self, _: Any) -> "Configured":
        return self


def configured(holder: Any) -> Configured | None:
    ours = _ours(holder)
    return ours if isinstance(ours, Configured) else None


def settings_of(holder: Any) -> Settings | None:
    """Our settings in vLLM's config or engine arguments. None if the backend is not configured."""
    if (ours := _ours(holder)) is _ABSENT:
        return None
    return ours.settings if isinstance(ours, Configured) else Settings.parse(ours)


def config_among(*arguments: Any) -> Any:
    """The argument that is vLLM's config, so that a trie is noticed even under a new signature."""
    return next((each for each in arguments if hasattr(each, "additional_config")), None)


_ABSENT = object()


def _ours(holder: Any) -> Any:
    additional = getattr(holder, "additional_config", None)
    return additional.get(KEY, _ABSENT) if isinstance(additional, dict) else _ABSENT


# Requests


Items = list[list[ItemId]]  # The ids of each item in an answer.


@dataclass(frozen=True)
class Constrained:
    """A request's constraint, with what its handler knows and its parameters do not say."""

    constraint: Constraint | None  # None until admission has resolved the request's final schema.
    chat_template_kwargs: dict[str, Any] | None = None  # None unless the prompt is a chat.
    max_tokens: int | None = None  # What a limit that was left unset is raised to.
    on_answer: Callable[[int, Items], None] | None = None  # It takes a sample's index and items.
    # By schema, the task that resolves it. The prompts of one HTTP request share this dictionary.
    resolving: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)

    def limit(self, max_tokens: int | None) -> int | None:
        return max_tokens and max(max_tokens, self.max_tokens or 0)

    def report(self, index: int, items: Items) -> None:
        """Tell the handler of a finished answer. The strings of a `choice` have no ids to tell."""
        if self.on_answer and self.constraint and self.constraint.snapshot:
            self.on_answer(index, items)

    def __deepcopy__(self, _: Any) -> "Constrained":
        return self


class Mask(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Keep a sampled answer on this trie."""

    recipe: Recipe
    eos_token_ids: tuple[int, ...]
    on_device: bool  # By the logits processor in the worker, and not the grammar in the engine.
    pattern: tuple[Plan, tuple[Recipe, ...]] | None = None  # With the recipe of each of its tries.


class Search(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Run this whole beam search in the worker, right after the prompt."""

    recipe: Recipe
    eos_token_ids: tuple[int, ...]
    options: SearchOptions
    bonuses: SentBonuses | None = None
    # Whether the worker may answer `busy`, in place of making other requests wait for the rules.
    may_retry: bool = False


class Score(Search, frozen=True, tag=True, array_like=True):
    """Score these sequences in the worker, right after the prompt. It travels as a search does."""

    ends: bytes = b""  # int32: the node where each ends.
    nodes: int = 0  # How many nodes must be run for them,
    depth: int = 0  # and how deep the deepest is.


class BeamStep(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Score one beam's candidates. It brings them along, so the worker needs no trie."""

    tokens: bytes  # int32: the tokens that end an item here, if any, and then the children's.
    sure: int  # This many at the start are wanted whatever they score.
    keep: int  # How many are wanted in all.
    catalog: bytes  # As packed bits, the tokens that the softmax is over. Empty for all.


Message = Mask | Search | Score | BeamStep


def attached(params: Any) -> Constrained | Search | BeamStep | None:
    """What a handler or a beam search has put on sampling parameters, within the front end."""
    ours = (getattr(params, "extra_args", None) or {}).get(KEY)
    if not isinstance(ours, Constrained | Search | BeamStep | None):
        raise InputError(f"the argument {KEY!r} is internal, and a request cannot set it")
    return ours


def attach(params: Any, ours: Constrained | Search | BeamStep) -> None:
    params.extra_args = (params.extra_args or {}) | {KEY: ours}


def send(params: Any, message: Message | None) -> None:
    """Put a message on sampling parameters, for the engine and the workers. None removes it."""
    others = {key: value for key, value in (params.extra_args or {}).items() if key != KEY}
    params.extra_args = others if message is None else others | {KEY: _encoded(message)}


def received(params: Any) -> Message | None:
    ours = (getattr(params, "extra_args", None) or {}).get(KEY)
    return _decoder(Message).decode(ours) if isinstance(ours, bytes) else None


# The prompts of one request send the same mask. Across machines it may be large, so they share it.
_last_sent: tuple[Message, bytes] | None = None


def _encoded(message: Message) -> bytes:
    global _last_sent
    if (last := _last_sent) is None or last[0] != message:
        last = _last_sent = message, msgspec.msgpack.encode(message)
    return last[1]


@cache
def _decoder(kind: Any) -> Any:
    return msgspec.msgpack.Decoder(kind)


# What vLLM must see to do its part. Its chat parsers know a constraint only as a structured
# output, and its scheduler fills a bitmask only for a request that has a grammar.
PLACEHOLDER_CHOICE = ["<gen-plugins trie>"]
GRAMMAR = "trie"


# Outputs

ANSWERED = -7  # Stands first in the logprob ids of a beam step that the worker has scored.


class SearchResult(msgspec.Struct, array_like=True):
    """What a worker answers a `Search` with. Just one of the first four fields is set."""

    arrays: bytes = b""  # Packed: the fields of a `Found`, or a score's log-probabilities.
    declined: str = ""  # Why the search must be run as steps.
    failed: str = ""
    busy: bool = False  # Its rules are still being worked out, so it must be sent again.
    nodes: int = 0  # How many tokens the model ran for it after the prompt,
    passes: int = 0  # and in how many passes.

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @staticmethod
    def of(output: Any) -> "SearchResult | None":
        """Read it from a `RequestOutput`. None if the worker has not answered the search."""
        packed = getattr(output, "prompt_token_id_logprobs", None)
        return None if packed is None else _decoder(SearchResult).decode(packed.tobytes())


# Attributes


class AddedAttribute(Generic[Value]):
    """An attribute that we add to objects of vLLM's. It is no field, so it stays in its process."""

    def __init__(self, name: str) -> None:
        self._name = f"{KEY}_{name}"

    def get(self, holder: Any) -> Value | None:
        return getattr(holder, self._name, None)

    def set(self, holder: Any, value: Value) -> None:
        vars(holder)[self._name] = value


ASKS_FOR_TRIE = AddedAttribute[bool]("asks_for_trie")  # On a `StructuredOutputsConfig`.
COMMAND = AddedAttribute[Namespace]("command")  # On `EngineArgs` that come from a command line.
SEARCHES = AddedAttribute[Any]("searches")  # On a model runner whose worker runs searches.
