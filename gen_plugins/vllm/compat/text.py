"""What the two text plugins rely on in vLLM. They run in the front end."""

from gen_plugins.internals import Calls, Reads, imports
from gen_plugins.vllm.compat.hooks import Wraps

_OUTPUTS = "vllm.v1.engine.output_processor"
_LOGPROBS = "vllm.v1.engine.logprobs"
_OPENAI = "vllm.entrypoints.openai"

DETOKENIZER = (
    *imports("vllm.v1.engine", "FinishReason"),
    Wraps(_OUTPUTS, "OutputProcessor.__init__", "tokenizer", by="text.detokenizer:start"),
    Wraps(
        "vllm.v1.engine.detokenizer",
        "IncrementalDetokenizer.from_new_request",
        "tokenizer request",
        by="text.detokenizer:new_detokenizer",
    ),
    Wraps(
        _OUTPUTS,
        "OutputProcessor._trim_surplus_tokens",
        "req_state output",
        by="text.detokenizer:after_stop_string",
    ),
    Wraps(
        _OUTPUTS,
        "OutputProcessor._update_stats_from_finished",
        "req_state finish_reason",
        by="text.detokenizer:count_finished",
    ),
    Calls(
        _OUTPUTS,
        "RequestState.make_request_output",
        "new_token_ids pooling_output finish_reason stop_reason",
    ),
    Reads(_OUTPUTS, "RequestState", "detokenizer logprobs_processor request_id streaming_input"),
    Reads("vllm.v1.engine.detokenizer", "IncrementalDetokenizer", "token_ids"),
)

TOKEN_TEXT = (
    *imports("vllm.logprobs", "Logprob"),
    Wraps(_OUTPUTS, "OutputProcessor.__init__", "tokenizer", by="text.token_text:start"),
    Wraps(
        _LOGPROBS,
        "convert_ids_list_to_tokens",
        "tokenizer token_ids",
        by="text.token_text:candidate_texts",
    ),
    Wraps(
        _LOGPROBS,
        "LogprobsProcessor._verify_tokens",
        "decoded_tokens_list tokens context_token_ids",
        by="text.token_text:partial_texts",
    ),
    Wraps(
        _LOGPROBS,
        "LogprobsProcessor._append_rows",
        "container num_logprobs token_ids logprobs ranks detokenize",
        optional=True,
        by="text.token_text:append_rows",
    ),
    Wraps(
        f"{_OPENAI}.chat_completion.serving",
        "OpenAIServingChat._create_chat_logprobs",
        "token_ids top_logprobs tokenizer",
        by="text.token_text:chat",
    ),
    Wraps(
        f"{_OPENAI}.completion.serving",
        "OpenAIServingCompletion._create_completion_logprobs",
        by="text.token_text:completion",
    ),
    Wraps(
        f"{_OPENAI}.responses.serving",
        "OpenAIServingResponses._create_response_logprobs",
        "token_ids logprobs tokenizer",
        by="text.token_text:response",
    ),
    Wraps(
        "vllm.entrypoints.scale_out.token_in_token_out.serving",
        "_logprob_token",
        "token_id logprob tokenizer",
        by="text.token_text:generate",
    ),
    Calls(_LOGPROBS, "LogprobsProcessor._get_sampled_context_ids", "logprobs_source"),
    Calls("vllm.logprobs", "Logprob.__init__", "logprob rank decoded_token"),
    Reads(_LOGPROBS, "LogprobsProcessor", "tokenizer"),
)
