"""What an engine's config rules out for beam search. The front end and the worker both ask.

Every setting is read without a default. So one that vLLM has renamed fails at start, and is never
taken to be off.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gen_plugins.errors import InputError

_LARGE_BLOCK = 128
_FUSIONS = ("fuse_attn_quant", "fuse_rope_kvcache", "fuse_qk_norm_rope_kvcache")


def why_no_search(config: Any) -> str | None:
    """What this engine has that rules out constrained beams altogether."""
    with _strictly():
        drafts = config.speculative_config
        is_adaptive = drafts is not None and drafts.enable_adaptive_verification
        reasons = {
            # Only the device knows which rows of the logits are whose.
            "speculative decoding with adaptive verification": is_adaptive,
            "batch-sharded sampling": config.parallel_config.enable_batch_sharded_sampling,
            "--return-sampling-mask": config.model_config.return_sampling_mask,
        }
        return _first(reasons)


def why_not_in_worker(config: Any) -> str | None:
    """What this engine has that makes searches run as steps. The worker also checks each layer."""
    try:
        return why_no_search(config) or _first(_limits_of_the_worker(config))
    except AttributeError as error:
        return f"a config that is not known ({error})"


def _limits_of_the_worker(config: Any) -> dict[str, Any]:
    model, parallel, cache = config.model_config, config.parallel_config, config.cache_config
    contexts = parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size
    fusions = [getattr(config.compilation_config.pass_config, name) for name in _FUSIONS]
    is_recurrent = model.is_hybrid or model.is_attention_free
    return {
        "an encoder-decoder model": model.is_encoder_decoder,
        "speculative decoding on a recurrent model": is_recurrent and config.speculative_config,
        "--use-replayssm": cache.use_replayssm,
        "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
        "a window that always holds the prompt": model.rswa_window is not None,
        "LoRA on latent attention": model.use_mla and config.lora_config is not None,
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "a cache connector": config.kv_transfer_config is not None,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": max(contexts) > 1,
        "data parallelism in lockstep": model.is_moe and parallel.data_parallel_size > 1,
        "expert load balancing": parallel.enable_eplb,
        "--enable-return-routed-experts": config.aux_output_config.enable_return_routed_experts,
        "attention fused with its neighbours": any(fusions),
    }


def why_no_prefix_cache(config: Any) -> str | None:
    """Why a beam that is sent as a request would compute much of its prompt again."""
    model, cache = config.model_config, config.cache_config
    with _strictly():
        size = cache.block_size or 0
        reasons = {
            "this model has no prefix cache": model.is_encoder_decoder | model.is_attention_free,
            "the prefix cache is off": not cache.enable_prefix_caching,
            "a hybrid model caches only whole, large blocks": model.is_hybrid,
            f"the cache's blocks hold {size} tokens": size > _LARGE_BLOCK,
        }
        return _first(reasons)


@contextmanager
def _strictly() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        raise InputError(f"gen_plugins_trie does not fit this version of vLLM: {error}") from None


def _first(reasons: dict[str, Any]) -> str | None:
    return next((name for name, applies in reasons.items() if applies), None)


def is_quantized(config: Any) -> bool:
    """Whether the model or its cache is in a format narrower than 16 bits."""
    is_plain = config.cache_config.cache_dtype in ("auto", "float16", "bfloat16")
    return bool(config.model_config.quantization) or not is_plain
