"""Models small enough for Triton's interpreter."""


def tiny_llama(folder, tokenizer, *, seed=0, **changes):
    """Save a random Llama with a transformers tokenizer, and return the folder as a string.

    `changes` go to `LlamaConfig`. A step's time grows with the vocabulary.
    """
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,  # With one, no key would depend on an earlier token.
        "num_attention_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,  # Ten times the usual, so that scores are far from tied.
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        **changes,
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        LlamaForCausalLM(LlamaConfig(**settings)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
