"""The models that every transformers scenario runs on, and the plain way to score with them."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import transformers

HUB = {
    "distilgpt2": "distilbert/distilgpt2",
    "t5": "google-t5/t5-small",
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
TINY = ["tiny-llama", "tiny-bart"]
ALL = [*HUB, *TINY]
PROMPT = [37, 91, 44, 65]


@dataclass
class Subject:
    model: object
    eos: list
    start: list  # What the decoder has written before an item begins; None for a decoder alone.

    def skip(self, prompt_length=len(PROMPT)):  # noqa: B008
        return prompt_length if self.start is None else len(self.start)

    def budget(self, tokens):
        """`max_new_tokens` for `generate`, which counts a forced BOS."""
        return tokens + (len(self.start) - 1 if self.start else 0)

    def items(self, sequences, prompt_length=len(PROMPT)):  # noqa: B008
        """Each row's generated tokens, up to its EOS."""
        rows = [row[self.skip(prompt_length) :] for row in sequences.tolist()]
        return [row[: next((n for n, t in enumerate(row) if t in self.eos), None)] for row in rows]

    def logprobs(self, prompt=PROMPT):
        """One uncached pass for each prefix."""

        @cache
        @torch.no_grad()
        def after(prefix):
            if self.start is None:
                inputs = {"input_ids": [[*prompt, *prefix]]}
            else:
                inputs = {"input_ids": [prompt], "decoder_input_ids": [[*self.start, *prefix]]}
            tensors = {name: torch.tensor(ids) for name, ids in inputs.items()}
            tensors["attention_mask"] = torch.ones_like(tensors["input_ids"])
            return self.model(**tensors).logits[0, -1].log_softmax(-1).numpy()

        return after

    def pad(self, prompts, side=None):
        side = side or ("left" if self.start is None else "right")
        rows = [torch.tensor(prompt) for prompt in prompts]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, padding_side=side)
        return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@cache
def subject(name):
    torch.manual_seed(0)
    if name == "tiny-bart":  # Starts on its EOS, and forces both BOS and EOS.
        sizes = {
            f"{side}_{what}": size
            for side in ("encoder", "decoder")
            for what, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
        }
        config = transformers.BartConfig(vocab_size=300, d_model=16, init_std=0.5, **sizes)
        model = transformers.BartForConditionalGeneration(config)
        model.generation_config.update(forced_bos_token_id=0, forced_eos_token_id=2)
        return Subject(model.eval(), [2], [2, 0])
    if name == "tiny-llama":
        config = transformers.LlamaConfig(
            vocab_size=300,
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            initializer_range=0.4,
            eos_token_id=[2, 3],
            pad_token_id=1,
        )
        return Subject(transformers.LlamaForCausalLM(config).eval(), [2, 3], None)
    kind = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(HUB[name], dtype=torch.float32)
    eos = model.generation_config.eos_token_id
    return Subject(model, eos if isinstance(eos, list) else [eos], [0] if name == "t5" else None)


def random_ids(count, length=3, codes=12, seed=0):
    rows = np.random.default_rng(seed).integers(100, 100 + codes, (count, length))
    return np.unique(rows, axis=0).tolist()


# Mixed lengths, items that are prefixes of others, and a collision.
MIXED = [[50], [50, 60], [50, 60, 70, 80], [50, 61], [51, 60, 60], [52], [53, 90], [50, 61]]
