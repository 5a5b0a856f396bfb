"""GRPO on a catalog with TRL 1.20, on a CPU and with nothing downloaded.

A tiny model learns to answer "aisle 3" with a product of that aisle. Two things must hold, and TRL
notices neither:

- Rollouts are independent samples from the trie. Beams and draws without replacement are biased.
- The trainer's log-probabilities are the sampler's: over the allowed tokens, not the vocabulary.

The second takes an override of a private method, which another release of TRL may change.

Rollouts come from transformers or, with `--vllm`, from a vLLM engine in this process, which is
given the trainer's weights before each step.
"""

import argparse
import copy
import json
import os
import tempfile
from functools import partial

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # So that weights are handed over as they are.

import numpy as np
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer

from gen_plugins import Trie
from gen_plugins.hf import TrieLogitsProcessor
from gen_plugins.kernels import token_logprobs
from gen_plugins.vllm import search

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=120)
parser.add_argument(
    "--vllm", nargs="?", const={}, type=json.loads, help="any arguments for vllm.LLM, as JSON"
)
arguments = parser.parse_args()

AISLES, CODES, PRODUCTS, STEPS = 8, 32, 500, arguments.steps
set_seed(0)

levels = [[f"<{level}_{code}>" for code in range(CODES)] for level in "abc"]
words = ["<pad>", "<eos>", "aisle", *map(str, range(AISLES)), *np.ravel(levels).tolist()]
core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}))
core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")
EOS = tokenizer.eos_token_id

codes = np.random.randint(0, [AISLES, CODES, CODES], (PRODUCTS, 3))  # The first is the aisle.
trie = Trie.from_sequences(codes + np.array([words.index(level[0]) for level in levels]))
config = LlamaConfig(
    vocab_size=len(words),
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    head_dim=16 if arguments.vllm is None else 32,  # Not all of vLLM's backends take fewer.
    eos_token_id=EOS,
    pad_token_id=tokenizer.pad_token_id,
)
policy = LlamaForCausalLM(config)
untrained = copy.deepcopy(policy)
valid, rewards, gaps = [], [], []


def rollout(prompts, trainer):
    """One sample for each prompt. TRL has already repeated each prompt for its group."""
    model = trainer.model
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    out = model.generate(
        **inputs.to(model.device),
        logits_processor=[TrieLogitsProcessor(trie, EOS)],
        max_new_tokens=trie.max_length + 1,
        do_sample=True,
        top_k=0,  # Any cut, or a temperature, would make the sampler differ from the trainer.
        top_p=1.0,
        temperature=1.0,
        return_dict_in_generate=True,
        output_scores=True,
    )
    answers = out.sequences[:, inputs.input_ids.shape[1] :].tolist()
    answers = [tokens[: tokens.index(EOS) + 1] for tokens in answers]
    logprobs = model.compute_transition_scores(out.sequences, out.scores, normalize_logits=True)
    return {
        "prompt_ids": tokenizer(prompts).input_ids,
        "completion_ids": answers,
        "logprobs": [row[: len(own)] for row, own in zip(logprobs.tolist(), answers, strict=True)],
    }


def start_vllm(folder):
    from vllm import LLM

    policy.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    trie.save(path := f"{folder}/products.trie")
    settings = {"gen_plugins": {"tries": {"products": path}}}
    return LLM(folder, additional_config=settings, **{"dtype": "float32"} | arguments.vllm)


def rollout_with_vllm(llm, prompts, trainer):
    """The same samples from vLLM. A search of one beam that samples is one independent draw."""
    llm.apply_model(lambda model: model.load_weights(trainer.model.state_dict().items()))
    llm.reset_prefix_cache()  # What it holds was computed with the old weights.
    found = search(
        llm,
        "products",
        prompts,
        num_beams=1,
        do_sample=True,
        renormalize=True,  # So `token_logprobs` are over the allowed tokens, as the trainer's are.
        seed=np.random.randint(2**31, size=len(prompts)),  # One seed would give a group one draw.
    )
    return {
        "prompt_ids": tokenizer(prompts).input_ids,
        "completion_ids": [[*hit.token_ids, EOS] for (hit,) in found],
        "logprobs": [[*hit.token_logprobs, 0.0] for (hit,) in found],  # EOS is the only way on.
    }


def in_the_aisle(completion_ids, aisle, **_):
    found = [trie.lookup(tokens[:-1]) for tokens in completion_ids]
    valid.extend(map(bool, found))
    earned = [float(own in codes[items, 0]) for items, own in zip(found, aisle, strict=True)]
    rewards.append(np.mean(earned))
    return earned


class TrieGRPOTrainer(GRPOTrainer):
    def _get_per_token_logps_and_entropies(self, model, input_ids, attention_mask, count, *_, **__):
        """The last `count` tokens are the answer, padded on the right."""
        tokens, lengths = input_ids[:, -count:], attention_mask[:, -count:].sum(1)
        logits = model(input_ids, attention_mask, logits_to_keep=count + 1).logits[:, :-1]
        logprobs = token_logprobs(logits, trie, tokens, lengths, EOS)
        # TRL logs an entropy. The mean surprise of the samples estimates it.
        return logprobs, -logprobs.detach(), None

    def compute_loss(self, model, inputs, *args, **kwargs):
        """Only for the report: how far each kind of log-probability is from the sampler's."""
        ids, mask = (
            torch.cat([inputs[f"prompt_{part}"], inputs[f"completion_{part}"]], 1)
            for part in ("ids", "mask")
        )
        tokens, is_real = inputs["completion_ids"], inputs["completion_mask"] == 1
        with torch.no_grad():
            allowed, stale = (
                self._get_per_token_logps_and_entropies(each, ids, mask, tokens.shape[1])[0]
                for each in (model, untrained)
            )
            table = model(ids, mask).logits[:, -tokens.shape[1] - 1 : -1].log_softmax(2)
        whole, sampled = (
            table.gather(2, tokens[..., None])[..., 0],
            inputs["sampling_per_token_logps"],
        )
        gaps.append(
            [float((own - sampled)[is_real].abs().max()) for own in (allowed, whole, stale)]
        )
        return super().compute_loss(model, inputs, *args, **kwargs)


aisles = list(range(AISLES)) * STEPS
with tempfile.TemporaryDirectory() as folder:
    with_vllm = arguments.vllm is not None
    TrieGRPOTrainer(
        policy,
        reward_funcs=in_the_aisle,
        processing_class=tokenizer,
        rollout_func=partial(rollout_with_vllm, start_vllm(folder)) if with_vllm else rollout,
        train_dataset=Dataset.from_dict(
            {"prompt": [f"aisle {n}" for n in aisles], "aisle": aisles}
        ),
        args=GRPOConfig(
            folder,
            max_steps=STEPS,
            learning_rate=1e-3,
            num_generations=16,
            per_device_train_batch_size=128,
            use_cpu=True,
            bf16=False,
            disable_tqdm=True,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
        ),
    ).train()

allowed, whole, stale = np.max(gaps, 0)
print(f"{sum(valid)} of {len(valid)} rollouts are items.")
print(
    f"Over the allowed tokens, log-probabilities differ from the sampler's by up to {allowed:.1e}"
)
print(f"Over the vocabulary, they would differ from the sampler's by up to {whole:.1f}")
print(f"With the first weights, they would differ from the sampler's by up to {stale:.3f}")
print(f"At the first step, each ratio of probabilities is within {np.expm1(gaps[0][0]):.1e} of 1.")
print(f"Reward: {np.mean(rewards[:3]):.2f} at first, {np.mean(rewards[-3:]):.2f} at the end.")
