"""What an engine's config rules out for beam search. The front end and the worker both ask."""

from typing import Any

_LARGE_BLOCK = 128
_FUSIONS = ("fuse_attn_quant", "fuse_rope_kvcache", "fuse_qk_norm_rope_kvcache", "enable_sp")


def has_v2_runner(config: Any) -> bool:
    return bool(getattr(config, "use_v2_model_runner", True))


def to_any_search(config: Any) -> str | None:
    return _first(
        {
            "speculative decoding": config.speculative_config is not None,
            "batch-sharded sampling": _has(config.parallel_config, "enable_batch_sharded_sampling"),
            "vLLM's V1 model runner": not has_v2_runner(config),
            "--return-sampling-mask": _has(config.model_config, "return_sampling_mask"),
        }
    )


def to_search_in_worker(config: Any) -> str | None:
    """Only what is known to work is allowed. The worker also looks at each layer."""
    model, parallel = config.model_config, config.parallel_config
    contexts = ("decode_context_parallel_size", "prefill_context_parallel_size")
    in_lockstep = parallel.data_parallel_size > 1 and getattr(model, "is_moe", True)
    return to_any_search(config) or _first(
        {
            "an encoder-decoder model": model.is_encoder_decoder,
            "a multimodal model": model.is_multimodal_model or model.uses_mrope,
            "a hybrid or attention-free model": model.is_hybrid or model.is_attention_free,
            "multi-head latent attention": model.use_mla,
            "--enable-prompt-embeds": model.enable_prompt_embeds,
            "a quantized cache": config.cache_config.cache_dtype
            not in ("auto", "float16", "bfloat16"),
            "a cache connector": config.kv_transfer_config is not None,
            "pipeline parallelism": parallel.pipeline_parallel_size > 1,
            "context parallelism": any(getattr(parallel, name, 1) > 1 for name in contexts),
            "data parallelism in lockstep": in_lockstep,
            "expert load balancing": _has(parallel, "enable_eplb"),
            "--enable-return-routed-experts": _has(model, "enable_return_routed_experts"),
            "attention fused with its neighbours": any(
                _has(config.compilation_config.pass_config, name) for name in _FUSIONS
            ),
        }
    )


def to_prefix_cache(config: Any) -> str | None:
    """Why a beam that is sent as a request would compute much of its prompt again."""
    model, cache = config.model_config, config.cache_config
    return _first(
        {
            "this model has no prefix cache": model.is_encoder_decoder or model.is_attention_free,
            "the prefix cache is off": not cache.enable_prefix_caching,
            "a hybrid model caches only whole, large blocks": model.is_hybrid,
            f"the cache's blocks hold {cache.block_size} tokens": (cache.block_size or 0)
            > _LARGE_BLOCK,
        }
    )


def _has(holder: Any, name: str) -> bool:
    return bool(getattr(holder, name, False))


def _first(obstacles: dict[str, Any]) -> str | None:
    return next((name for name, present in obstacles.items() if present), None)
