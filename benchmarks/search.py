"""A whole 128-beam search in transformers, against stock beam search."""

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from benchmarks.timing import Table, Target, duration, race, show
from benchmarks.workloads import LEVELS, allowed_tokens_fn, dict_trie, semantic_ids
from gen_plugins import Trie
from gen_plugins.hf import TrieBeamSearch, TrieLogitsProcessor, search

BEAMS, PROMPT_TOKENS = 128, 16
MODELS = {
    "t5-small": ("google-t5/t5-small", AutoModelForSeq2SeqLM, 2),
    "distilgpt2": ("distilbert/distilgpt2", AutoModelForCausalLM, 4),
}


def contenders(model, trie, root, prompt_tokens=PROMPT_TOKENS, beams=BEAMS):
    prompt = torch.arange(3000, 3000 + prompt_tokens, device=model.device)[None]
    skip = 1 if model.config.is_encoder_decoder else prompt_tokens
    eos = model.generation_config.eos_token_id

    def generate(**options):
        return model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            num_beams=beams,
            num_return_sequences=beams,
            max_new_tokens=LEVELS,
            pad_token_id=eos,
            **options,
        )[:, skip:].tolist()

    def ours():
        (hits,) = search(model, trie, prompt, num_beams=beams, max_new_tokens=LEVELS)
        return [hit.token_ids for hit in hits]

    processor, allowed = (
        TrieLogitsProcessor.for_model(model, trie),
        allowed_tokens_fn(root, skip, eos),
    )
    return {
        "unconstrained `generate`": generate,
        "`prefix_allowed_tokens_fn`": lambda: generate(prefix_allowed_tokens_fn=allowed),
        "`TrieLogitsProcessor`": lambda: generate(logits_processor=[processor]),
        "`TrieBeamSearch`": lambda: generate(custom_generate=TrieBeamSearch(trie)),
        "`search`": ours,
    }


def share_of_products(function):
    """How much of the function's time goes to the model's matrix products."""
    with torch.profiler.profile() as profile, torch.profiler.record_function("all"):
        function()
    spent = {event.key: event.cpu_time_total for event in profile.key_averages()}
    return (spent.get("aten::mm", 0) + spent.get("aten::addmm", 0)) / spent["all"]


def run():
    torch.set_num_threads(1)
    ids = semantic_ids(1_000_000)
    trie, root, rows, targets = Trie.from_sequences(ids), dict_trie(ids.tolist()), [], []
    for name, (source, kind, floor) in MODELS.items():
        ways = contenders(kind.from_pretrained(source), trie, root)
        found = {way: function() for way, function in ways.items()}
        assert len({frozenset(map(tuple, beams)) for beams in list(found.values())[1:]}) == 1
        times = race(ways, rounds=5)
        stock = times["unconstrained `generate`"]
        for way, seconds in times.items():
            valid = sum(beam in trie for beam in found[way])
            rows.append(
                [name, way, f"{valid} of {BEAMS}", duration(seconds), f"{stock / seconds:.2f}×"]
            )
        targets.append(Target(f"Search on {name}, against unconstrained", stock / seconds, floor))
        share = share_of_products(ways["`search`"])
        least = share * seconds
        way = f"its matrix products alone ({share:.0%}, by torch's profiler)"
        rows.append([name, way, "", duration(least), f"{stock / least:.2f}×"])
    yield Table(
        "A search after a short prompt",
        "128 beams, 1 million IDs, a 16-token prompt, 4 new tokens. The four constrained ways "
        "return the same items.",
        ["Model", "", "Valid", "Time", "Speed"],
        rows,
        targets,
    )


if __name__ == "__main__":
    show(run())
