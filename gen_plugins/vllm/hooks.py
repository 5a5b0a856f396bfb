"""The ledger of everything that we wrap in vLLM, and the one way to wrap it.

Importing this module does not import vLLM. To follow a new release, start from `LEDGER`.
"""

import functools
import importlib
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Target:
    """A function or method of vLLM that a plugin wraps or calls."""

    module: str
    path: str
    parameters: str = ""
    """The leading parameters that we rely on, in order and without `self` or `cls`."""
    optional: bool = False
    """Whether a supported release may lack it. If it is there, it must fit."""

    def __str__(self) -> str:
        return f"{self.module}.{self.path}"


_OUTPUTS = "vllm.v1.engine.output_processor"
_LOGPROBS = "vllm.v1.engine.logprobs"

# The front end starts: the moment to build a table.
START_OUTPUTS = Target(_OUTPUTS, "OutputProcessor.__init__", "tokenizer")

NEW_DETOKENIZER = Target(
    "vllm.v1.engine.detokenizer", "IncrementalDetokenizer.from_new_request", "tokenizer request"
)
AFTER_STOP_STRING = Target(_OUTPUTS, "OutputProcessor._trim_surplus_tokens", "req_state output")
MAKE_OUTPUT = Target(
    _OUTPUTS,
    "RequestState.make_request_output",
    "new_token_ids pooling_output finish_reason stop_reason",
)
COUNT_FINISHED = Target(
    _OUTPUTS, "OutputProcessor._update_stats_from_finished", "req_state finish_reason"
)

CANDIDATE_TEXTS = Target(_LOGPROBS, "convert_ids_list_to_tokens", "tokenizer token_ids")
PARTIAL_TEXTS = Target(
    _LOGPROBS, "LogprobsProcessor._verify_tokens", "decoded_tokens_list tokens context_token_ids"
)

CHAT_LOGPROBS = Target(
    "vllm.entrypoints.openai.chat_completion.serving",
    "OpenAIServingChat._create_chat_logprobs",
    "token_ids top_logprobs tokenizer",
)
COMPLETION_LOGPROBS = Target(
    "vllm.entrypoints.openai.completion.serving",
    "OpenAIServingCompletion._create_completion_logprobs",
)
RESPONSE_LOGPROBS = Target(
    "vllm.entrypoints.openai.responses.serving",
    "OpenAIServingResponses._create_response_logprobs",
    "token_ids logprobs tokenizer",
)
GENERATE_LOGPROB = Target(
    "vllm.entrypoints.scale_out.token_in_token_out.serving",
    "_logprob_token",
    "token_id logprob tokenizer",
)

LEDGER: dict[str, tuple[Target, ...]] = {
    "detokenizer": (START_OUTPUTS, NEW_DETOKENIZER, AFTER_STOP_STRING, MAKE_OUTPUT, COUNT_FINISHED),
    "token_text": (
        START_OUTPUTS,
        CANDIDATE_TEXTS,
        PARTIAL_TEXTS,
        CHAT_LOGPROBS,
        COMPLETION_LOGPROBS,
        RESPONSE_LOGPROBS,
        GENERATE_LOGPROB,
    ),
}


def disabled(plugin: str) -> bool:
    """Whether GEN_PLUGINS_DISABLE names the plugin, with or without its `gen_plugins_` prefix."""
    names = os.environ.get("GEN_PLUGINS_DISABLE", "").lower().replace(",", " ").split()
    return plugin in (name.removeprefix("gen_plugins_") for name in names)


def misfit(plugin: str) -> str | None:
    """Why the plugin's targets do not fit the installed vLLM, or None if they all do."""
    return "; ".join(filter(None, map(_misfit, LEDGER[plugin]))) or None


def exists(target: Target) -> bool:
    """Whether the installed vLLM has an optional target."""
    try:
        _find(target)
    except (ImportError, AttributeError):
        return False
    return True


def wrap(target: Target, wrapper: Callable[..., Any]) -> None:
    """Make each call of the target a call of `wrapper(original, *args, **kwargs)`.

    `args` starts with `self` or `cls` where the target has one. Applying the same wrapper again
    does nothing, and different wrappers nest. A module that has already imported a plain function
    by name keeps the original, so name that module in the target.
    """
    if target.optional and not exists(target):
        return
    owner, name, found = _find(target)
    original = getattr(found, "__func__", found)
    applied = getattr(original, "_gen_plugins_wrappers", ())
    if wrapper in applied:
        return

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(hooked)["_gen_plugins_wrappers"] = (*applied, wrapper)
    decorated = isinstance(found, classmethod | staticmethod)
    setattr(owner, name, type(found)(hooked) if decorated else hooked)


def _find(target: Target) -> tuple[Any, str, Any]:
    """The target's class or module, its name there, and its unbound value."""
    *parents, name = target.path.split(".")
    owner = functools.reduce(getattr, parents, importlib.import_module(target.module))
    return owner, name, inspect.getattr_static(owner, name)


def _misfit(target: Target) -> str | None:
    try:
        found = _find(target)[2]
        actual = list(inspect.signature(getattr(found, "__func__", found)).parameters)
    except (ImportError, AttributeError) as error:
        return None if target.optional else f"{target} is missing ({error})"
    except Exception as error:  # Importing an unknown release can raise anything.
        return f"{target} cannot be inspected ({error!r})"
    if actual[:1] in (["self"], ["cls"]):
        del actual[0]
    expected = target.parameters.split()
    if actual[: len(expected)] != expected:
        return f"{target} takes ({', '.join(actual)}), not ({', '.join(expected)})"
    return None
