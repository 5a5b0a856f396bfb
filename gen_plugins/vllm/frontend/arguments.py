"""Reads what a request asks of a trie, from vLLM's requests and parameters."""

from typing import Any

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.requests import (
    ARGUMENTS,
    Schema,
    TrieRequest,
    contradiction,
    meant_argument,
    stops_of,
)
from gen_plugins.vllm.compat import StructuredOutputsParams, VLLMValidationError
from gen_plugins.vllm.frontend.front_end import FrontEnd
from gen_plugins.vllm.frontend.mask_route import PROCESSOR
from gen_plugins.vllm.frontend.served_search import SEARCH_ARGUMENTS, search_arguments
from gen_plugins.vllm.settings import KEY

# vLLM's fields of old, which it now ignores, and what each has become.
_OLD_FIELDS = {
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "guided_json": "json",
    "guided_json_object": "json_object",
    "guided_regex": "regex",
    "guided_whitespace_pattern": "whitespace_pattern",
    "structural_tag": "structural_tag",
}
_WRAPPERS = ("extra_args", "extra_body", "xargs", "vllm-xargs")


def trie_request(
    options: Any, arguments: dict[str, Any] | None, structured: Any, *, takes_default: bool
) -> TrieRequest:
    """`options` is a request or its parameters, and `structured` its structured output."""
    if KEY in (arguments or {}):
        raise InputError(f"the argument {KEY!r} is internal, and a request cannot set it")
    if (choice := getattr(structured, "choice", None)) == wire.PLACEHOLDER_CHOICE:
        raise InputError("vLLM has parted this request from its trie, so it cannot be served")
    return TrieRequest.of(
        arguments or {},
        choice=choice,
        has_other_constraint=structured is not None and choice is None,
        schema=Schema.of(structured),
        is_contradicted=contradiction(options) is not None,
        takes_default=takes_default,
        stops=stops_of(options),
    )


def of_params(params: Any, *, takes_default: bool = False) -> TrieRequest:
    arguments = getattr(params, "extra_args", None)
    if arguments and isinstance(arguments.get(KEY), wire.Deferred):
        arguments = {key: value for key, value in arguments.items() if key != KEY}
    return trie_request(params, arguments, params.structured_outputs, takes_default=takes_default)


def refuse_search_options(front_end: FrontEnd, arguments: dict[str, Any] | None) -> None:
    """Refuse them in a sampled request, unless another logits processor may own their names."""
    processors = front_end.config.model_config.logits_processors or ()
    if (given := search_arguments(arguments)) and all(each == PROCESSOR for each in processors):
        raise InputError(
            f"{min(given)} is an option of a beam search, and this request samples. "
            "Leave it out of the extra arguments, or ask for beams"
        )


def adopt_unknown_fields(request: Any) -> None:
    """vLLM ignores a field that it does not know. If it is a constraint, enforce or refuse it."""
    unknown = {
        name: value for name, value in (request.model_extra or {}).items() if value is not None
    }
    for name, value in unknown.items():
        if meant := meant_argument(name):
            raise InputError(f'{name!r:.60} is no field: send "vllm_xargs": {{"{meant}": ...}}')
        is_wrapper = name in _WRAPPERS and isinstance(value, dict)
        if is_wrapper and any(
            meant_argument(k) or k in (*_OLD_FIELDS, "vllm_xargs") for k in value
        ):
            raise InputError(
                f"{name} is no field: send vllm_xargs, with {', '.join(ARGUMENTS)} in it, and any "
                "structured output at the top level"
            )
    if not (old := {_OLD_FIELDS[name]: unknown[name] for name in unknown if name in _OLD_FIELDS}):
        return
    names = " and ".join(sorted(unknown.keys() & _OLD_FIELDS.keys()))
    if single(request).extract_structured_outputs() is not None:
        raise InputError(f"{names} cannot be combined with another structured output")
    if "choice" in old and not isinstance(old["choice"], list):
        raise InputTypeError("guided_choice must be a list of strings")
    try:
        request.structured_outputs = StructuredOutputsParams(**old)
    except (ValueError, VLLMValidationError) as error:
        cause = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)
        raise InputError(f"{names}: {cause:.200}") from None


def single(request: Any) -> Any:
    """The request itself, or the first chat of a batch: its chats differ only in their messages."""
    is_batch = hasattr(type(request), "to_chat_completion_request")
    return request.to_chat_completion_request(request.messages[0]) if is_batch else request


def as_sent(arguments: dict[str, Any] | None, body: Any) -> dict[str, Any] | None:
    """vLLM's validation turns `true` into 1, so ours are read from the JSON itself."""
    sent = body.get("vllm_xargs") if isinstance(body, dict) else None
    if arguments is None or not isinstance(sent, dict):
        return arguments
    return arguments | {key: sent[key] for key in (*ARGUMENTS, *SEARCH_ARGUMENTS) if key in sent}
