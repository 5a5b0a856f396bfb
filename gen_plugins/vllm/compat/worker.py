"""What a worker relies on in vLLM."""

from gen_plugins.internals import Calls, Reads, Registers, imports
from gen_plugins.vllm.compat.hooks import Wraps

_BASE = "vllm.v1.worker.worker_base"
_GPU = "vllm.v1.worker.gpu"
_RUNNER = f"{_GPU}.model_runner"
_PROCESSORS = f"{_GPU}.sample.logits_processor"
_DRAFTS = f"{_GPU}.spec_decode.rejection_sampler"
_LAYERS = "vllm.model_executor.layers.attention"
_EMBEDDING = "vllm.model_executor.layers.vocab_parallel_embedding"
_OUTPUT = "vllm.v1.core.sched.output"
_MAMBA = "vllm.model_executor.layers.mamba"
_DELTA = f"{_MAMBA}.gdn.qwen_gdn_linear_attn"

# The kind of each class of layer that the worker's search can run.
LAYER_KINDS = {
    f"{_LAYERS}.attention.Attention": "attention",
    f"{_LAYERS}.chunked_local_attention.ChunkedLocalAttention": "attention",
    f"{_LAYERS}.mla_attention.MLAAttention": "latent attention",
    f"{_MAMBA}.short_conv.ShortConv": "short convolution",
    f"{_DELTA}.QwenGatedDeltaNetAttention": "gated delta rule",
    f"{_MAMBA}.gdn.olmo_gdn_linear_attn.OlmoHybridGatedDeltaNetAttention": "gated delta rule",
    f"{_MAMBA}.mamba_mixer2.MambaMixer2": "Mamba2",
}

AT_LOAD = (Wraps(_BASE, "WorkerBase.__init__", by="worker.startup:start_worker"),)

WITH_TRIES = (
    *imports(_PROCESSORS, "LogitsProcessor"),
    *imports("vllm.utils.gpu_sync_debug", "gpu_sync_allowed"),
    *imports("vllm.v1.outputs", "LogprobsTensors"),
    # Beams as steps. The second sampler is that of CPUs other than x86.
    *(
        Wraps(module, f"{name}.{method}", names, optional, by=f"worker.sampler:{wrapper}")
        for module, name, optional in (
            (f"{_GPU}.sample.sampler", "Sampler", False),
            ("vllm.v1.worker.cpu.sampler", "CPUSampler", True),
        )
        for method, names, wrapper in (
            ("add_request", "req_idx sampling_params", "add_request"),
            ("__call__", "logits input_batch", "sample"),
        )
    ),
    Wraps(_DRAFTS, "RejectionSampler.__call__", "logits input_batch", by="worker.sampler:sample"),
    Reads(_DRAFTS, "RejectionSampler", "sampler"),
    Reads(f"{_GPU}.input_batch", "InputBatch", "cu_num_logits_np idx_mapping_np"),
    Reads(f"{_GPU}.sample.output", "SamplerOutput", "logprobs_tensors"),
    Reads(
        "vllm.v1.outputs", "LogprobsTensors", "cu_num_generated_tokens logprob_token_ids logprobs"
    ),
    # The device route
    Calls(_PROCESSORS, "LogitsProcessor.apply", "logits ctx"),
    Reads(
        _PROCESSORS,
        "LogitsContext",
        "expanded_idx_mapping expanded_local_pos idx_mapping_np input_ids pos",
    ),
    Reads(f"{_GPU}.states", "RequestState", "all_token_ids device prompt_len"),
)

# Each kind of worker has its own, so they are wrapped on the worker's class.
LIFE_CYCLE = (
    Wraps(_BASE, "WorkerBase.load_model", by="worker.startup:load_model"),
    Wraps(_BASE, "WorkerBase.compile_or_warm_up_model", by="worker.startup:warm_up"),
    Wraps("vllm.v1.worker.gpu_worker", "Worker.sleep", by="worker.startup:sleep"),
    Wraps("vllm.v1.worker.gpu_worker", "Worker.wake_up", "tags", by="worker.startup:wake_up"),
)

SEARCH = (
    *imports("vllm.config", "CUDAGraphMode"),
    *imports("vllm.distributed", "get_tp_group graph_capture"),
    *imports("vllm.forward_context", "BatchDescriptor get_forward_context set_forward_context"),
    *imports("vllm.model_executor.layers.attention_layer_base", "AttentionLayerBase"),
    *imports(_OUTPUT, "NewRequestData SchedulerOutput"),
    *imports("vllm.v1.request", "Request"),
    *imports(_RUNNER, "GPUModelRunner"),
    *imports(f"{_GPU}.lora_utils", "get_num_active_loras_for_dispatch"),
    Wraps(_LAYERS, "Attention.__init__", by="worker.layers:note_arguments"),
    Wraps(_LAYERS, "MLAAttention.__init__", by="worker.layers:note_arguments"),
    Wraps(
        "vllm.lora.ops.triton_ops.lora_kernel_metadata",
        "LoRAKernelMeta.prepare_tensors",
        "token_lora_mapping",
        by="worker.adapters:prepare_tensors",
    ),
    Wraps(_RUNNER, "GPUModelRunner.capture_model", by="worker.startup:capture_model"),
    Wraps(_RUNNER, "GPUModelRunner.sample_tokens", by="worker.searches:sample_tokens"),
    Reads(
        _RUNNER,
        "GPUModelRunner",
        "block_tables compilation_config cudagraph_manager device execute_model_state "
        "input_buffers kernel_block_sizes kv_cache_config lora_config lora_state max_num_reqs "
        "max_num_tokens model model_state req_states sampler speculator supports_mm_inputs "
        "kv_block_zeroer use_aux_hidden_state_outputs vllm_config",
    ),
    Reads(f"{_GPU}.model_states.default", "DefaultModelState", "dummy_inputs_embeds rope_state"),
    Reads(f"{_GPU}.mm.rope", "RopeState", "positions prefill_delta"),
    Reads(f"{_GPU}.spec_decode.speculator", "DraftModelSpeculator", "draft_attn_layer_names"),
    Reads(_RUNNER, "ExecuteModelState", "hidden_states input_batch"),
    Calls(_RUNNER, "GPUModelRunner._set_active_loras", "prompt_lora_mapping token_lora_mapping"),
    Reads(
        f"{_GPU}.input_batch",
        "InputBatch",
        "num_computed_tokens_np num_scheduled_tokens prefill_len_np query_start_loc_np req_ids",
    ),
    Reads(f"{_GPU}.input_batch", "InputBuffers", "input_ids is_padding positions"),
    Reads(f"{_GPU}.states", "RequestState", "req_id_to_index"),
    Reads(f"{_GPU}.block_table", "BlockTables", "block_tables get_dummy_slot_mappings"),
    Reads(f"{_GPU}.lora_utils", "LoraState", "get_activate_loras lora_ids"),
    Calls(
        f"{_GPU}.lora_utils", "get_num_active_loras_for_dispatch", "lora_config lora_state req_ids"
    ),
    Calls(
        f"{_GPU}.cudagraph_utils",
        "CudaGraphManager.dispatch",
        "num_reqs num_tokens uniform_token_count num_active_loras",
    ),
    Calls(f"{_GPU}.cudagraph_utils", "CudaGraphManager.run_pw_graph", "model model_inputs"),
    Calls("vllm.forward_context", "set_forward_context", "attn_metadata vllm_config num_tokens"),
    Reads(
        _LAYERS,
        "Attention",
        "attn_backend head_size head_size_v impl kv_cache kv_cache_dtype "
        "kv_sharing_target_layer_name num_heads num_kv_heads sliding_window",
    ),
    Registers(f"{_LAYERS}.attention", "Attention", "_k_scale _q_scale _v_scale"),
    Registers(f"{_LAYERS}.mla_attention", "MLAAttention", "W_UK_T W_UV"),
    Reads(
        "vllm.v1.attention.backend", "AttentionBackend", "forward_includes_kv_cache_update get_name"
    ),
    Reads(
        "vllm.v1.attention.backends.triton_attn",
        "TritonAttentionImpl",
        "logits_soft_cap scale sinks",
    ),
    Reads(f"{_LAYERS}.chunked_local_attention", "ChunkedLocalAttention", "attention_chunk_size"),
    Calls(_LAYERS, "MLAAttention.forward_impl", "q k_c_normed k_pe kv_cache attn_metadata output"),
    Reads(_LAYERS, "MLAAttention", "attn_backend head_size kv_cache kv_cache_dtype scale"),
    # The recurrent layers. One that cannot be imported is in no model.
    Calls(_DELTA, "QwenGatedDeltaNetAttention._forward_core", "mixed_qkv b a core_attn_out", True),
    Reads(
        _DELTA,
        "QwenGatedDeltaNetAttention",
        "A_log conv1d dt_bias head_k_dim head_v_dim num_k_heads num_v_heads prefix tp_size",
        True,
    ),
    Calls(
        f"{_MAMBA}.mamba_mixer2", "MambaMixer2.conv_ssm_forward", "projected_states output", True
    ),
    Reads(
        f"{_MAMBA}.mamba_mixer2",
        "MambaMixer2",
        "A D conv1d dt_bias head_dim n_groups num_heads prefix ssm_state_size tp_size",
        True,
    ),
    *(
        Calls(f"{_MAMBA}.short_conv", f"ShortConv.{method}", "hidden_states output", True)
        for method in ("forward_cuda", "forward_native")
    ),
    Reads(f"{_MAMBA}.short_conv", "ShortConv", "conv in_proj out_proj prefix", True),
    Reads("vllm.lora.worker_manager", "WorkerLoRAManager", "_adapter_manager"),
    Reads("vllm.lora.model_manager", "LoRAModelManager", "lora_index_to_id"),
    Reads("vllm.v1.kv_cache_interface", "KVCacheConfig", "kv_cache_groups num_blocks"),
    Reads(
        f"{_GPU}.cudagraph_utils", "BatchExecutionDescriptor", "cg_mode num_active_loras num_tokens"
    ),
    # The narrow output layer
    Reads(_EMBEDDING, "ParallelLMHead", "org_vocab_size shard_indices"),
    Reads(
        _EMBEDDING,
        "VocabParallelEmbeddingShardIndices",
        "org_vocab_end_index org_vocab_start_index",
    ),
    Reads("vllm.model_executor.layers.logits_processor", "LogitsProcessor", "scale soft_cap"),
    # The result
    Reads(f"{_GPU}.async_utils", "AsyncOutput", "prompt_token_id_logprobs_dict"),
    Reads("vllm.outputs", "RequestOutput", "prompt_token_id_logprobs"),
    # The self-check at start
    Calls(_OUTPUT, "NewRequestData.from_request", "request block_ids prefill_token_ids"),
    Calls(_OUTPUT, "SchedulerOutput.make_empty"),
    Reads(_OUTPUT, "SchedulerOutput", "new_block_ids_to_zero num_spec_tokens_to_schedule"),
    Calls("vllm.v1.request", "Request.__init__", "request_id prompt_token_ids sampling_params"),
    Calls("vllm.v1.worker.extensible_kv_cache", "ExtensibleKVCache.commit", optional=True),
)
