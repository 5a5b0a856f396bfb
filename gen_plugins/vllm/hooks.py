"""The ledger of everything that we wrap in vLLM, and the one way to wrap it.

Importing this module does not import vLLM. To follow a new release, start from `LEDGER`.
"""

import functools
import importlib
import inspect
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


TESTED_VERSIONS = ("0.33.", "0.34.", "0.35.")

_CHAT = "vllm.entrypoints.openai.chat_completion"
_COMPLETION = "vllm.entrypoints.openai.completion"
_RESPONSES = "vllm.entrypoints.openai.responses"
_GRAMMARS = "vllm.v1.structured_output"
_INPUTS = "vllm.v1.engine.input_processor"
_REQUEST = "request raw_request"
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
EARLIER_TOKENS = Target(_LOGPROBS, "LogprobsProcessor._get_sampled_context_ids", "logprobs_source")
NEW_LOGPROB = Target("vllm.logprobs", "Logprob.__init__", "logprob rank decoded_token")
APPEND_ROWS = Target(
    _LOGPROBS,
    "LogprobsProcessor._append_rows",
    "container num_logprobs token_ids logprobs ranks detokenize",
    optional=True,
)

CHAT_LOGPROBS = Target(
    f"{_CHAT}.serving",
    "OpenAIServingChat._create_chat_logprobs",
    "token_ids top_logprobs tokenizer",
)
COMPLETION_LOGPROBS = Target(
    f"{_COMPLETION}.serving",
    "OpenAIServingCompletion._create_completion_logprobs",
)
RESPONSE_LOGPROBS = Target(
    f"{_RESPONSES}.serving",
    "OpenAIServingResponses._create_response_logprobs",
    "token_ids logprobs tokenizer",
)
GENERATE_LOGPROB = Target(
    "vllm.entrypoints.scale_out.token_in_token_out.serving",
    "_logprob_token",
    "token_id logprob tokenizer",
)

# The trie plugin wraps these six at once, and the rest when one of them finds a trie configured.
ADD_FLAGS = Target("vllm.engine.arg_utils", "EngineArgs.add_cli_args", "parser")
PARSE_FLAGS = Target("vllm.utils.argparse_utils", "FlexibleArgumentParser.parse_args")
READ_FLAGS = Target("vllm.engine.arg_utils", "EngineArgs.from_cli_args", "args")
MAKE_CONFIG = Target("vllm.engine.arg_utils", "EngineArgs.create_engine_config")
START_GRAMMARS = Target(_GRAMMARS, "StructuredOutputManager.__init__", "vllm_config")
START_WORKER = Target("vllm.v1.worker.worker_base", "WorkerBase.__init__", "vllm_config")

START_INPUTS = Target(_INPUTS, "InputProcessor.__init__", "vllm_config")
ADD_REQUEST = Target("vllm.v1.engine.async_llm", "AsyncLLM.add_request", "request_id prompt params")
PROCESS_INPUTS = Target(_INPUTS, "InputProcessor.process_inputs", "request_id prompt params")
TRACK_REQUEST = Target(_OUTPUTS, "OutputProcessor.add_request", "request prompt parent_req")
START_GRAMMAR = Target(_GRAMMARS, "StructuredOutputManager.grammar_init", "request")
SAMPLERS = tuple(
    (
        Target(module, f"{name}.add_request", "req_idx sampling_params", optional),
        Target(module, f"{name}.__call__", "logits input_batch", optional),
    )
    for module, name, optional in (
        ("vllm.v1.worker.gpu.sample.sampler", "Sampler", False),
        ("vllm.v1.worker.cpu.sampler", "CPUSampler", True),
    )
)
SERVER_DOORS = (
    Target(f"{_COMPLETION}.serving", "OpenAIServingCompletion.create_completion", _REQUEST),
    Target(f"{_CHAT}.serving", "OpenAIServingChat.create_chat_completion", _REQUEST),
    Target(
        f"{_CHAT}.batch_serving", "OpenAIServingChatBatch.create_batch_chat_completion", _REQUEST
    ),
    Target(f"{_RESPONSES}.serving", "OpenAIServingResponses.create_responses", _REQUEST),
)
MAKE_PARAMS = (
    *(
        Target(f"{module}.protocol", f"{name}Request.to_{kind}_params", "max_tokens")
        for module, name in ((_COMPLETION, "Completion"), (_CHAT, "ChatCompletion"))
        for kind in ("sampling", "beam_search")
    ),
    Target(f"{_RESPONSES}.protocol", "ResponsesRequest.to_sampling_params"),
)
SERVER_BEAMS = (
    Target(
        f"{_COMPLETION}.serving", "OpenAIServingCompletion.beam_search", "prompt request_id params"
    ),
    Target(f"{_CHAT}.serving", "OpenAIServingChat.beam_search", "prompt request_id params"),
)
LLM_DOORS = (
    Target("vllm", "LLM.generate", "prompts sampling_params"),
    Target("vllm", "LLM.enqueue", "prompts sampling_params"),
    Target("vllm", "LLM.chat", "messages sampling_params"),
    Target("vllm", "LLM.enqueue_chat", "messages sampling_params"),
)
LLM_BEAMS = Target("vllm", "LLM.beam_search", "prompts params")

_CALLED_BY_TRIE = (
    Target("vllm", "LLM._preprocess_cmpl", "prompts"),
    Target("vllm", "LLM._lora_request_to_seq", "lora_request num_requests"),
    Target("vllm", "LLM._render_and_run_requests", "prompts params output_type"),
    Target("vllm.entrypoints.generate.beam_search.utils", "BeamSearchSequence.get_prompt"),
    Target(f"{_CHAT}.serving", "OpenAIServingChat._effective_chat_template_kwargs", "request"),
    Target(f"{_CHAT}.protocol", "ChatCompletionRequest.extract_structured_outputs"),
    Target(f"{_COMPLETION}.protocol", "CompletionRequest.extract_structured_outputs"),
    Target(f"{_RESPONSES}.protocol", "ResponsesRequest.extract_structured_outputs"),
    Target(
        f"{_RESPONSES}.serving", "OpenAIServingResponses._effective_chat_template_kwargs", "request"
    ),
    Target("vllm.v1.worker.gpu.sample.logits_processor", "LogitsProcessor.apply", "logits ctx"),
)
_CALLED_BY_ROUTES = (
    Target("vllm.entrypoints.serve.utils.api_utils", "with_cancellation"),
    Target(
        f"{_COMPLETION}.serving", "OpenAIServingCompletion.render_completion_request", "request"
    ),
    Target(f"{_CHAT}.serving", "OpenAIServingChat.render_chat_request", "request"),
    Target(f"{_CHAT}.serving", "OpenAIServingChat._maybe_get_adapters", "request"),
)

LEDGER: dict[str, tuple[Target, ...]] = {
    "trie": (
        *(ADD_FLAGS, PARSE_FLAGS, READ_FLAGS, MAKE_CONFIG, START_GRAMMARS, START_WORKER),
        *(START_INPUTS, ADD_REQUEST, PROCESS_INPUTS, TRACK_REQUEST, MAKE_OUTPUT, START_GRAMMAR),
        *(target for pair in SAMPLERS for target in pair),
        *(*SERVER_DOORS, *MAKE_PARAMS, *SERVER_BEAMS, *LLM_DOORS, LLM_BEAMS, *_CALLED_BY_TRIE),
    ),
    "routes": _CALLED_BY_ROUTES,
    "detokenizer": (START_OUTPUTS, NEW_DETOKENIZER, AFTER_STOP_STRING, MAKE_OUTPUT, COUNT_FINISHED),
    "token_text": (
        START_OUTPUTS,
        CANDIDATE_TEXTS,
        PARTIAL_TEXTS,
        EARLIER_TOKENS,
        NEW_LOGPROB,
        APPEND_ROWS,
        CHAT_LOGPROBS,
        COMPLETION_LOGPROBS,
        RESPONSE_LOGPROBS,
        GENERATE_LOGPROB,
    ),
}


def misfit(plugin: str) -> str | None:
    """Why the plugin's targets do not fit the installed vLLM, or None if they all do."""
    return "; ".join(filter(None, map(_misfit, LEDGER[plugin]))) or None


def fits(target: Target) -> bool:
    return _misfit(target) is None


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
