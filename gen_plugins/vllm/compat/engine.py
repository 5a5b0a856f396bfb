"""What the engine core relies on in vLLM."""

from gen_plugins.internals import Calls, Reads, imports
from gen_plugins.vllm.compat.hooks import Wraps

_GRAMMARS = "vllm.v1.structured_output"

AT_LOAD = (
    Wraps(
        _GRAMMARS,
        "StructuredOutputManager.grammar_init",
        "request",
        by="engine.startup:start_grammar",
    ),
)

WITH_TRIES = (
    *imports(f"{_GRAMMARS}.backend_types", "StructuredOutputGrammar"),
    Reads(
        _GRAMMARS,
        "StructuredOutputManager",
        "_grammar_bitmask _use_async_grammar_compilation executor tokenizer vllm_config",
    ),
    Reads(f"{_GRAMMARS}.request", "StructuredOutputRequest", "grammar params"),
    Reads("vllm.sampling_params", "StructuredOutputsParams", "_backend"),
    Reads("vllm.v1.request", "Request", "sampling_params structured_output_request"),
    Calls(
        f"{_GRAMMARS}.backend_types", "StructuredOutputGrammar.fill_bitmask", "bitmask batch_index"
    ),
)
