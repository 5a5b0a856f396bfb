"""Reads what a request asks of a trie, from vLLM's requests and parameters."""

from collections.abc import Mapping
from typing import Any

from gen_plugins.beam.options import SearchOptions
from gen_plugins.errors import InputError, InputTypeError, parse_json
from gen_plugins.patterns.schemas import as_text, names_a_trie
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.boosts import ServedBoost
from gen_plugins.vllm.catalogs.recipes import Constraint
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
# Extra arguments may hold a search's options. These have another name there, or no place.
_RENAMED = {
    "num_beams": "the request's own beam width",
    "include": "trie_include",
    "exclude": "trie_exclude",
    "where": "trie_where",
    "strict": "the search route",
    "think": "the search route",
}
_SEARCH_ARGUMENTS = {*SearchOptions.__dataclass_fields__, "boost", *_RENAMED}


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
    if arguments and isinstance(arguments.get(KEY), wire.Constrained):
        arguments = {key: value for key, value in arguments.items() if key != KEY}
    return trie_request(params, arguments, params.structured_outputs, takes_default=takes_default)


def refuse_search_options(front_end: FrontEnd, arguments: dict[str, Any] | None) -> None:
    """Refuse them in a sampled request, unless another logits processor may own their names."""
    processors = front_end.config.model_config.logits_processors or ()
    given = _SEARCH_ARGUMENTS & (arguments or {}).keys()
    if given and all(each == PROCESSOR for each in processors):
        raise InputError(
            f"{min(given)} is an option of a beam search, and this request samples. "
            "Leave it out of the extra arguments, or ask for beams"
        )


def beam_settings(
    front_end: FrontEnd,
    constraint: Constraint,
    width: int,
    length_penalty: float | None,
    extra: Mapping[str, Any] | None,
    max_tokens: int | None = None,
) -> tuple[SearchOptions, ServedBoost]:
    """The options and the boost of beams on one of vLLM's own routes. Extra arguments win.

    Args:
        length_penalty: The request's own, or None if it has set none.
        max_tokens: The request's own, which the bonuses depend on.
    """
    given = {key: value for key, value in (extra or {}).items() if key in _SEARCH_ARGUMENTS}
    for name in given.keys() & _RENAMED.keys():
        raise InputError(f"{name} cannot be an extra argument: use {_RENAMED[name]}")
    boost = given.pop("boost", None)
    if isinstance(boost, str) and boost.startswith("{"):  # Extra arguments cannot be nested.
        boost = parse_json(boost, "boost")
    if length_penalty is not None:
        given.setdefault("length_penalty", length_penalty)
    front_end.check_searchable(options := SearchOptions(num_beams=width, **given))
    # Work the bonuses out now, which may be in a thread. Each prompt then finds them ready.
    checked = ServedBoost(boost)
    if bonuses := checked.on(constraint.trie, options.max_new_tokens or max_tokens):
        checked.packed(bonuses, constraint, one_machine=front_end.one_machine)
    return options, checked


def refuse_other_constraints_on_beams(structured: Any) -> None:
    """vLLM's own beam search would ignore them, or follow them only roughly."""
    if structured is None:
        return
    if structured.choice is not None:
        raise InputError("beam search cannot keep to these choices: the tokenizer alters one")
    raise InputError(
        "beam search can keep to a trie or a choice, not to JSON, a regex or a grammar. "
        "Sample instead"
    )


def adopt_ignored_fields(request: Any, body: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields that vLLM ignores. One that is a constraint is enforced or refused.

    Args:
        body: The JSON that was sent. A route such as /v1/messages makes a chat request of the
            fields that it knows, so only this still has the others.
    """
    unknown = request.model_extra or {}
    dropped = {name: body[name] for name in body.keys() - request.model_fields_set}
    ignored = {name: value for name, value in (unknown | dropped).items() if value is not None}
    _refuse_misplaced(ignored, "vllm_xargs")
    if isinstance(extra := ignored.get("vllm_xargs"), dict):
        request.vllm_xargs = {
            k: v for k, v in extra.items() if meant_argument(k) or k in _SEARCH_ARGUMENTS
        }
    given = ignored.get("response_format")
    if isinstance(given, dict) and names_a_trie(as_text(given)):
        raise InputError(
            "this route ignores response_format: put the schema in its own field for one"
        )

    if not (names := sorted(ignored.keys() & {*_OLD_FIELDS, "structured_outputs"})):
        return ignored
    listed = " and ".join(names)
    if single(request).extract_structured_outputs() is not None:
        raise InputError(f"{listed} cannot be combined with another structured output")
    if not isinstance(ignored.get("guided_choice", []), list):
        raise InputTypeError("guided_choice must be a list of strings")
    old = {_OLD_FIELDS[name]: ignored[name] for name in names if name in _OLD_FIELDS}
    new = ignored.get("structured_outputs", {})
    try:
        request.structured_outputs = StructuredOutputsParams(**old, **new)
    except (TypeError, ValueError, VLLMValidationError) as error:
        cause = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)
        raise InputError(f"{listed}: {cause:.200}") from None
    return ignored


def refuse_top_level_rules(ignored: dict[str, Any]) -> None:
    """Refuse the search route's rules among the ignored fields of a request that has a trie."""
    for name in ("include", "exclude", "where", "boost"):
        if name in ignored:
            raise InputError(
                f'{name} is no field: send "vllm_xargs": {{"{_RENAMED.get(name, name)}": ...}}'
            )


def refuse_unknown_form_fields(unknown: dict[str, Any]) -> None:
    """OpenAI's client sends a mapping in a form as fields such as `vllm_xargs[trie]`."""
    for name in unknown:
        for part in name.replace("]", "").split("["):
            if meant_argument(part) or part in (*_OLD_FIELDS, "structured_outputs"):
                raise InputError(f"{name!r:.60} is no field: send vllm_xargs as a string of JSON")


def refuse_outside_extra_args(fields: dict[str, Any]) -> None:
    """For a body or its `sampling_params`, where only the `extra_args` of the latter are read."""
    is_params = "token_ids" not in fields
    known = ("extra_args", "structured_outputs") if is_params else ()
    fields = {name: value for name, value in fields.items() if value and name not in known}
    _refuse_misplaced(fields, "sampling_params.extra_args")
    for name in fields.keys() & {*_OLD_FIELDS, "structured_outputs", "vllm_xargs"}:
        raise InputError(
            f"{name} is no field here: send extra_args or structured_outputs in sampling_params"
        )


def _refuse_misplaced(ignored: dict[str, Any], place: str) -> None:
    for name, value in ignored.items():
        if meant := meant_argument(name):
            raise InputError(f'{name!r:.60} is no field: send "{place}": {{"{meant}": ...}}')
        inner = value if name in _WRAPPERS and isinstance(value, dict) else ()
        if any(meant_argument(key) or key in (*_OLD_FIELDS, "vllm_xargs") for key in inner):
            raise InputError(
                f"{name} is no field: send {place}, with {', '.join(ARGUMENTS)} in it, and any "
                "structured output beside it"
            )


def single(request: Any) -> Any:
    """The request itself, or the first chat of a batch: its chats differ only in their messages."""
    is_batch = hasattr(type(request), "to_chat_completion_request")
    return request.to_chat_completion_request(request.messages[0]) if is_batch else request


def as_sent(arguments: dict[str, Any] | None, body: dict[str, Any]) -> dict[str, Any] | None:
    """vLLM's validation turns `true` into 1, so ours are read from the JSON itself."""
    sent = body.get("vllm_xargs")
    if arguments is None or not isinstance(sent, dict):
        return arguments
    return arguments | {key: sent[key] for key in (*ARGUMENTS, *_SEARCH_ARGUMENTS) if key in sent}
