"""One list of tiny random architectures, with the path that each takes. A new one is a line."""

from functools import cache

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from tests.hf.models import Subject

AHEAD, TREE, PLAIN = "tree path, and looks ahead", "tree path, but cannot look ahead", "plain path"

SMALL = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "eos_token_id": 2, "pad_token_id": 0, "bos_token_id": 1}
SMALL |= {"initializer_range": 0.3}
ROTARY = {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
BART = {
    f"{side}_{what}": size
    for side in ("encoder", "decoder")
    for what, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
} | {"init_std": 0.3, "decoder_start_token_id": 1}
T5 = {"d_ff": 32, "d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 1}
CAPS = {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 1}
# The scale of a query first changes past the self-check's tokens, and within the tests'.
CHUNKS = ROTARY | EXPERTS | {"attention_chunk_size": 5, "intermediate_size_mlp": 32}
CHUNKS |= {"no_rope_layers": [1, 0], "floor_scale": 11, "attn_scale": 2.0}
HYBRID = ROTARY | {"layer_types": ["linear_attention", "full_attention"]}
DELTA = HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 6, "linear_value_head_dim": 8}
MAMBA2 = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 6, "mamba_chunk_size": 4}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED |= {"n_group": 1, "topk_group": 1}
LATENT = ROUTED | {"num_key_value_heads": 4, "kv_lora_rank": 12, "q_lora_rank": 16}
LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 8}

# Name: the model type, its settings, and its path.
KINDS = {
    "rotary": ("llama", ROTARY, AHEAD),
    "learned positions": ("gpt2", {}, AHEAD),
    "positions from the cache": ("bart", BART, TREE),
    "ALiBi": ("bloom", {}, PLAIN),
    "window": ("mistral", ROTARY | {"sliding_window": 3}, AHEAD),
    "window and caps": ("gemma2", ROTARY | CAPS | {"sliding_window": 4}, AHEAD),
    "scaled logits": ("cohere", ROTARY | {"logit_scale": 0.5}, AHEAD),
    "biased logits": ("phi", {}, AHEAD),
    "experts": ("mixtral", ROTARY | EXPERTS, AHEAD),
    "sinks": ("gpt_oss", ROTARY | EXPERTS | {"sliding_window": 4}, AHEAD),
    "chunks": ("llama4_text", CHUNKS, AHEAD),
    "convolutions": ("lfm2", ROTARY | {"layer_types": ["conv", "full_attention"]}, AHEAD),
    "gated delta": ("qwen3_5_text", DELTA, AHEAD),
    "Mamba2": ("falcon_h1", ROTARY | MAMBA2 | {"mamba_d_ssm": 32}, AHEAD),
    "latent": ("deepseek_v3", LATENT, AHEAD),
    "linear attention": ("minimax", ROTARY | EXPERTS | {"block_size": 4}, PLAIN),
    "Mamba": ("mamba", {"state_size": 4}, PLAIN),
    "RWKV": ("rwkv", {}, PLAIN),
    "hidden state": (
        "recurrent_gemma",
        ROTARY | {"num_hidden_layers": 3, "lru_width": 32, "attention_window_size": 4},
        PLAIN,
    ),
    "T5": ("t5", T5, AHEAD),
    "BART": ("bart", BART, TREE),
}
ENCODER_DECODERS = ("T5", "BART")
# PEFT itself refuses or breaks the other combinations.
ADAPTERS = {
    "LoRA": list(KINDS),
    "prompt tuning": ["rotary", "learned positions", "ALiBi", "window", "experts", "T5", "BART"],
    "prefix tuning": ["rotary", "learned positions"],
}


@cache
def architecture(name, adapter=None, dtype=torch.float32):
    kind, settings, _ = KINDS[name]
    attention = "eager" if "caps" in name else None
    return tiny(kind, settings, adapter, name in ENCODER_DECODERS, attention, dtype)


def tiny(kind, settings, adapter=None, seq2seq=False, attention=None, dtype=torch.float32):
    torch.manual_seed(0)
    model = (AutoModelForSeq2SeqLM if seq2seq else AutoModelForCausalLM).from_config(
        AutoConfig.for_model(kind, **SMALL | settings),
        attn_implementation=attention,
        dtype=dtype,
    )
    for part, tensor in (*model.named_parameters(), *model.named_buffers()):
        if part in ("lm_head.bias", "final_logits_bias"):  # They start as zeros.
            tensor.data.normal_()
        if part.endswith("A_log"):  # As it starts, a state fades too fast to bear on the logits.
            tensor.data.uniform_(-3, 0)
    if adapter is not None:
        model = peft.get_peft_model(model, _config(model, adapter, seq2seq))
    return Subject(model.eval(), [2], [1] if seq2seq else None)


def _config(model, adapter, seq2seq):
    task = "SEQ_2_SEQ_LM" if seq2seq else "CAUSAL_LM"
    if adapter == "prompt tuning":
        return peft.PromptTuningConfig(task_type=task, num_virtual_tokens=3)
    if adapter == "prefix tuning":
        return peft.PrefixTuningConfig(task_type=task, num_virtual_tokens=3)
    # The output layer too, which a narrow one must keep.
    names = "q_proj", "q", "c_attn", "query_key_value", "in_proj", "key", "lm_head", "head"
    names += "kv_b_proj", "in_proj_qkv"
    present = {name.rpartition(".")[2] for name, _ in model.named_modules()} & set(names)
    return peft.LoraConfig(task_type=task, r=2, target_modules=present, init_lora_weights=False)
