"""The tree in transformers on models that are not plain attention, with layers of real sizes."""

import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.long_prompts import ONE_PASS, PLAIN, TREE, long_prompt_ways
from benchmarks.timing import Table, Target, duration, peak_memory, show
from benchmarks.workloads import EOS, semantic_ids
from gen_plugins import Trie

PROMPT_TOKENS, BEAMS = 512, 128
ONE_ATTENTION = ["linear_attention", "linear_attention", "linear_attention", "full_attention"]
# The sizes are those of Qwen3.5-0.8B, of Granite 4.0 H 350M, and of GLM-4.7-Flash's dense layer.
MODELS = {
    "Gated delta": {
        "model_type": "qwen3_5_text",
        "layer_types": ONE_ATTENTION,
        "num_hidden_layers": 4,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "Mamba2": {
        "model_type": "granitemoehybrid",
        "layer_types": ONE_ATTENTION,
        "num_hidden_layers": 4,
        "hidden_size": 768,
        "shared_intermediate_size": 2048,
        "num_local_experts": 0,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
    },
    "Latent attention": {"model_type": "glm4_moe_lite", "num_hidden_layers": 1},
}
# Whatever a search and a pass both spend on the output layer would flatter their ratio.
VOCABULARY = 2048


def model_of(family):
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "eos_token_id": EOS, "pad_token_id": 0}
    config = AutoConfig.for_model(**MODELS[family] | tokens)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.set_input_embeddings(torch.nn.Embedding(30_000, config.hidden_size))  # For `prompt`.
    return model


def catalog():
    return Trie.from_sequences(semantic_ids(100_000))


def _way(family, name):
    torch.set_num_threads(1)
    model, trie = model_of(family), catalog()
    long_prompt_ways(model, trie, 4, 1)[name]()
    return long_prompt_ways(model, trie, PROMPT_TOKENS, BEAMS)[name]


def cpu_times(ways, rounds):
    """The least CPU time of each way. The ways take turns."""
    times = {way: [] for way in ways}
    for _ in range(rounds):
        for way, function in ways.items():
            start = time.process_time()
            function()
            times[way].append(time.process_time() - start)
    return {way: min(own) for way, own in times.items()}


def searches():
    table = Table(
        "A search on hybrid and latent models",
        "Random weights in float32, a 512-token prompt, 128 beams, 100,000 IDs and 2,048 logits. "
        "Gated delta is 4 layers of Qwen3.5-0.8B's sizes and Mamba2 4 of Granite 4.0 H 350M's, "
        "each with one of attention. Latent attention is 1 dense layer of GLM-4.7-Flash's. The one "
        "pass is over 896 tokens as a plain sequence. All use transformers' torch code, with no "
        "optional kernel. Time is CPU time. Memory is the peak above the loaded model, each in a "
        "process of its own.",
        ["Model", "One pass", TREE, "Memory of the pass", "Memory of `search`"],
    )
    for family in MODELS:
        model, trie = model_of(family), catalog()
        small = long_prompt_ways(model, trie, 16, 4)  # At full size the plain path takes a minute.
        assert small[TREE]() == small[PLAIN]()
        ways = long_prompt_ways(model, trie, PROMPT_TOKENS, BEAMS)
        del ways[PLAIN]
        times = cpu_times(ways, 3)
        peaks = {way: peak_memory(_way, family, way) / 1e6 for way in ways}
        cells = map(duration, times.values())
        table.rows.append([family, *cells, *(f"{peak:,.0f} MB" for peak in peaks.values())])
        more = max(peaks[TREE] - peaks[ONE_PASS], 0)
        table.targets += [
            Target(f"{family}, against one pass", times[TREE] / times[ONE_PASS], 1.15, True),
            Target(f"{family}: memory over that pass", more, 150, True, " MB"),
        ]
    return table


def run():
    torch.set_num_threads(1)
    yield searches()


if __name__ == "__main__":
    show(run())
