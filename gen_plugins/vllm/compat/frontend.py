"""What the front end relies on in vLLM."""

from gen_plugins.internals import Calls, Reads, imports
from gen_plugins.vllm.compat.hooks import Wraps

_ARGS = "vllm.engine.arg_utils"
_CHAT = "vllm.entrypoints.openai.chat_completion"
_COMPLETION = "vllm.entrypoints.openai.completion"
_RESPONSES = "vllm.entrypoints.openai.responses"
_BEAMS = "vllm.entrypoints.generate.beam_search"
_SCALE_OUT = "vllm.entrypoints.scale_out"
_INPUTS = "vllm.v1.engine.input_processor"
_OUTPUTS = "vllm.v1.engine.output_processor"
_LOGPROBS = "vllm.v1.engine.logprobs"
_ASYNC = "vllm.v1.engine.async_llm"
_PARAMS = "vllm.sampling_params"
_XGRAMMAR = "vllm.v1.structured_output.backend_xgrammar"

AT_LOAD = (
    *imports("vllm.config.structured_outputs", "StructuredOutputsBackend"),
    Wraps(_ARGS, "EngineArgs.add_cli_args", "parser", by="frontend.flags:add_cli_args"),
    Wraps(_ARGS, "EngineArgs.from_cli_args", "args", by="frontend.flags:from_cli_args"),
    Wraps(
        "vllm.utils.argparse_utils",
        "FlexibleArgumentParser.parse_args",
        by="frontend.flags:parse_args",
    ),
    Wraps(_ARGS, "EngineArgs.create_engine_config", by="frontend.startup:make_config"),
    Wraps(_INPUTS, "InputProcessor.__init__", by="frontend.startup:start_input_processor"),
    Wraps(
        _INPUTS,
        "InputProcessor.process_inputs",
        "request_id prompt params",
        by="frontend.startup:refuse_without_tries",
    ),
    Reads(_INPUTS, "InputProcessor", "vllm_config"),
)

_HANDLERS = (
    (f"{_COMPLETION}.serving", "OpenAIServingCompletion.create_completion"),
    (f"{_CHAT}.serving", "OpenAIServingChat.create_chat_completion"),
    (f"{_CHAT}.batch_serving", "OpenAIServingChatBatch.create_batch_chat_completion"),
    (f"{_RESPONSES}.serving", "OpenAIServingResponses.create_responses"),
)
_REQUESTS = (
    (f"{_COMPLETION}.protocol", "CompletionRequest"),
    (f"{_CHAT}.protocol", "ChatCompletionRequest"),
    (f"{_RESPONSES}.protocol", "ResponsesRequest"),
)

WITH_TRIES = (
    *imports("vllm", "CompletionOutput LLM RequestOutput SamplingParams __version__"),
    *imports(f"{_BEAMS}.utils", "BeamSearchOutput BeamSearchSequence"),
    *imports("vllm.exceptions", "MaxQueuedTokensError QueueOverflowError VLLMValidationError"),
    *imports("vllm.logprobs", "Logprob"),
    *imports("vllm.platforms", "current_platform"),
    *imports("vllm.reasoning", "ReasoningParserManager"),
    *imports("vllm.renderers.inputs.preprocess", "prompt_to_seq"),
    *imports(_PARAMS, "RequestOutputKind StructuredOutputsParams"),
    *imports("vllm.tokenizers", "cached_tokenizer_from_config"),
    *imports("vllm.v1.engine", "FinishReason"),
    *imports(_LOGPROBS, "LogprobsProcessor convert_ids_list_to_tokens"),
    *imports(_XGRAMMAR, "has_xgrammar_unsupported_json_features"),
    # A server's requests
    *(Wraps(*at, "request raw_request", by="frontend.handlers:handle") for at in _HANDLERS),
    *(
        Wraps(module, f"{name}.to_sampling_params", by="frontend.handlers:make_params")
        for module, name in _REQUESTS
    ),
    Wraps(
        f"{_SCALE_OUT}.token_in_token_out.serving",
        "ServingTokens.serve_tokens",
        "request raw_request",
        by="frontend.handlers:handle_tokens",
    ),
    *(
        Wraps(
            f"{_SCALE_OUT}.render.serving",
            f"ServingRender.render_{kind}_request",
            "request",
            by="frontend.handlers:handle_rendering",
        )
        for kind in ("chat", "completion", "responses")
    ),
    Wraps(
        "vllm.entrypoints.speech_to_text.base.serving",
        "SpeechToTextBaseServing._create_speech_to_text",
        "audio_data request",
        by="frontend.handlers:handle_speech",
    ),
    Wraps(
        "vllm.entrypoints.speech_to_text.realtime.connection",
        "RealtimeConnection.start_generation",
        by="frontend.handlers:handle_realtime",
    ),
    Wraps(
        f"{_BEAMS}.online",
        "BeamSearchOnlineMixin.beam_search",
        "prompt request_id params",
        by="frontend.online_beams:beam_search",
    ),
    *(Calls(module, f"{name}.extract_structured_outputs") for module, name in _REQUESTS),
    Calls(f"{_CHAT}.serving", "OpenAIServingChat._effective_chat_template_kwargs", "request"),
    Calls(
        f"{_RESPONSES}.serving", "OpenAIServingResponses._effective_chat_template_kwargs", "request"
    ),
    Reads(f"{_CHAT}.serving", "OpenAIServingChat", "engine_client override_max_tokens"),
    # An `LLM`'s
    *(
        Wraps("vllm", f"LLM.{name}", f"{first} sampling_params", by="frontend.offline:handle")
        for name, first in (
            ("generate", "prompts"),
            ("enqueue", "prompts"),
            ("chat", "messages"),
            ("enqueue_chat", "messages"),
        )
    ),
    Wraps("vllm", "LLM.beam_search", "prompts params", by="frontend.offline:beam_search"),
    Calls("vllm", "LLM._preprocess_cmpl", "prompts"),
    Calls("vllm", "LLM._preprocess_chat", "conversations"),
    Calls("vllm", "LLM._render_and_run_requests", "prompts params output_type"),
    Calls("vllm.v1.engine.llm_engine", "LLMEngine.abort_request", "request_ids internal"),
    # An `AsyncLLM`'s
    Calls("vllm.renderers", "BaseRenderer.render_cmpl_async", "prompts"),
    Calls("vllm.renderers", "BaseRenderer.render_chat_async", "conversations"),
    Calls(_ASYNC, "AsyncLLM.check_admission", "n"),
    Reads(_ASYNC, "AsyncLLM", "input_processor model_config renderer"),
    # The config, beyond what `config.py` reads
    Reads("vllm.config", "VllmConfig", "additional_config instance_id num_speculative_tokens"),
    Reads(
        "vllm.config",
        "ModelConfig",
        "get_vocab_size logits_processors max_model_len try_get_generation_config",
    ),
    Reads(
        "vllm.config", "SchedulerConfig", "max_num_queued_reqs max_num_queued_tokens max_num_seqs"
    ),
    Reads(
        "vllm.config",
        "ParallelConfig",
        "data_parallel_backend data_parallel_size_local distributed_executor_backend "
        "local_engines_only nnodes",
    ),
    Reads(
        "vllm.config",
        "StructuredOutputsConfig",
        "backend disable_any_whitespace enable_in_reasoning reasoning_parser",
    ),
    Reads(
        "vllm.reasoning",
        "ReasoningParser",
        "is_reasoning_end reasoning_end_str reasoning_start_str",
    ),
    Reads(
        _PARAMS,
        "SamplingParams",
        "allowed_token_ids bad_words extra_args ignore_eos min_tokens num_logprobs "
        "repetition_detection thinking_token_budget",
    ),
    # Schemas
    Calls(_XGRAMMAR, "has_xgrammar_unsupported_json_features", "schema"),
    Reads(_PARAMS, "StructuredOutputsParams", "json structural_tag"),
    # Every request
    Wraps(
        _ASYNC,
        "AsyncLLM.add_request",
        "request_id prompt params",
        by="frontend.admission:add_request",
    ),
    Wraps(
        _INPUTS,
        "InputProcessor.process_inputs",
        "request_id prompt params",
        by="frontend.admission:process_inputs",
    ),
    Reads(
        "vllm.v1.engine", "EngineCoreRequest", "prompt_token_ids reasoning_ended sampling_params"
    ),
    # Every answer
    Wraps(
        _OUTPUTS,
        "OutputProcessor.add_request",
        "request prompt parent_req",
        by="frontend.answers:track",
    ),
    Wraps(
        _OUTPUTS,
        "RequestState.make_request_output",
        "new_token_ids pooling_output finish_reason stop_reason",
        by="frontend.answers:make_output",
    ),
    Reads(_OUTPUTS, "OutputProcessor", "request_states"),
    Reads(_OUTPUTS, "RequestState", "detokenizer request_id request_index"),
    # Beams
    Reads(
        _PARAMS,
        "BeamSearchParams",
        "beam_width include_stop_str_in_output length_penalty max_tokens skip_special_tokens "
        "structured_outputs temperature",
    ),
    Calls(f"{_BEAMS}.utils", "BeamSearchSequence.get_prompt"),
    Calls(_LOGPROBS, "convert_ids_list_to_tokens", "tokenizer token_ids"),
    Calls(
        _LOGPROBS,
        "LogprobsProcessor._verify_tokens",
        "decoded_tokens_list tokens context_token_ids",
    ),
    Reads("vllm.logprobs", "FlatLogprobs", "logprobs token_ids"),
)

ROUTES = (
    *imports(f"{_CHAT}.protocol", "ChatCompletionRequest"),
    *imports(f"{_COMPLETION}.protocol", "CompletionRequest"),
    *imports("vllm.entrypoints.serve.utils.api_utils", "with_cancellation"),
    # Wrapped only with --guided-decoding-trie-routes.
    Wraps("vllm.plugins", "load_endpoint_plugins", by="frontend.startup:load_endpoint_plugins"),
    Calls("vllm.entrypoints.serve.utils.api_utils", "with_cancellation"),
    Calls(f"{_COMPLETION}.serving", "OpenAIServingCompletion.render_completion_request", "request"),
    Calls(f"{_CHAT}.serving", "OpenAIServingChat.render_chat_request", "request"),
    Calls(f"{_CHAT}.serving", "OpenAIServingChat._maybe_get_adapters", "request"),
)
