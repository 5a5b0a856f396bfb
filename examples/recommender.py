"""Generative retrieval on Amazon Beauty: train a small model on a CPU, and rank for every user.

FOLDER holds `inter.json`, each user's items in the order of time, and `index_rqvae.json`, the four
codes of each item. docs/quality.md says where to get them, and has the figures.

A user's last item is the test, the one before it is for validation, and the rest are for training.
"""

import argparse
import json
import time
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_model, save_model
from transformers import LlamaConfig, LlamaForCausalLM

import gen_plugins
from gen_plugins import Trie
from gen_plugins.hf import search

LEVELS, CODES, HISTORY, WIDTH = 4, 256, 20, 128
# The tokens below these two are the codes, level by level. A history starts with one of the two.
IN_ORDER, SHUFFLED = LEVELS * CODES, LEVELS * CODES + 1
FIRST_ITEM = SHUFFLED + 1  # From here on, each item has a token that the model only reads.
BATCH_TOKENS, DROPOUT, NAMED_SHARE, SHUFFLED_SHARE = 4096, 0.25, 0.6, 0.6


def read(folder):
    """Each user's items, and the tokens of each item's semantic ID as [items, levels]."""
    users = list(json.loads((folder / "inter.json").read_text()).values())
    codes = json.loads((folder / "index_rqvae.json").read_text())
    return users, np.array([codes[str(n)] for n in range(len(codes))]) + CODES * np.arange(LEVELS)


def new_model(items):
    config = LlamaConfig(
        vocab_size=FIRST_ITEM,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=IN_ORDER,
        pad_token_id=IN_ORDER,
        eos_token_id=None,
    )
    model = LlamaForCausalLM(config)
    model.set_input_embeddings(torch.nn.Embedding(FIRST_ITEM + items, WIDTH))
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=config.initializer_range)
    return model.eval()


def spelled(histories, ids, is_named=True, start=IN_ORDER):
    """The tokens of histories of one length. An item's own token takes the place of its last code.

    That lets a small model remember what follows each item, and the codes let it generalize.
    """
    histories = np.array(histories)
    tokens = ids[histories]
    tokens[..., -1] = np.where(is_named, FIRST_ITEM + histories, tokens[..., -1])
    return np.insert(tokens.reshape(len(tokens), -1), 0, start, axis=1)


def prompts_of(histories, ids):
    return [spelled([seen[-HISTORY:]], ids)[0].tolist() for seen in histories]


def batches(histories, rng):
    """Histories of one length go together, so that nothing is padded."""
    shuffled = [histories[n] for n in rng.permutation(len(histories))]
    found = []
    for length, alike in groupby(sorted(shuffled, key=len), key=len):
        alike = np.array(list(alike))
        found += np.array_split(alike, -(-len(alike) * length * LEVELS // BATCH_TOKENS))
    return [found[n] for n in rng.permutation(len(found))]


def augmented(batch, ids, rng):
    """The tokens and the targets of a batch. Shuffled histories show more pairs of items."""
    is_shuffled, places = rng.random(len(batch)) < SHUFFLED_SHARE, np.arange(batch.shape[1])
    noisy = (places + rng.normal(0, 2, batch.shape)) * rng.choice([-1, 1], (len(batch), 1))
    batch = np.take_along_axis(batch, np.where(is_shuffled[:, None], noisy, places).argsort(), 1)
    tokens = spelled(batch, ids, rng.random(batch.shape) < NAMED_SHARE, IN_ORDER + is_shuffled)
    return torch.from_numpy(tokens[:, :-1]), torch.from_numpy(ids[batch[:, 1:]]).flatten(1)


class Muon(torch.optim.Optimizer):
    """Momentum, made orthogonal. torch's own computes in bfloat16, which is slow on most CPUs."""

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            update = weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95)
            is_tall, update = weight.shape[0] > weight.shape[1], update / (update.norm() + 1e-7)
            update = update.T if is_tall else update
            for _ in range(5):  # Newton-Schulz steps, which bring each singular value near 1.
                square = update @ update.T
                update = 3.4445 * update + (2.0315 * square @ square - 4.775 * square) @ update
            weight.mul_(1 - 0.1 * group["lr"]).sub_(
                update.T if is_tall else update, alpha=group["lr"]
            )


def train(model, users, ids, epochs):
    rng, embed = np.random.default_rng(0), model.get_input_embeddings()
    # A long history is cut into windows from its end. Each item but the first is a target once.
    windows = [
        seen[max(end - HISTORY - 1, 0) : end]
        for seen in users
        for end in range(len(seen) - 2, 1, -HISTORY)
    ]
    matrices = [own for own in model.model.layers.parameters() if own.ndim == 2]
    others = [own for own in model.parameters() if all(own is not each for each in matrices)]
    optimizers = [
        Muon(matrices, {"lr": 0.015}),
        torch.optim.AdamW(others, 3e-3, weight_decay=0.1, fused=True),
    ]
    steps = epochs * len(batches(windows, rng))
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(own, lambda step: min((step + 1) / 50, 1 - step / steps))
        for own in optimizers
    ]
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in batches(windows, rng):
            tokens, targets = augmented(batch, ids, rng)
            inputs = torch.nn.functional.dropout(embed(tokens), DROPOUT)
            logits = model(inputs_embeds=inputs, logits_to_keep=targets.shape[1]).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
            model.zero_grad()
            (loss * targets.numel() / BATCH_TOKENS).backward()
            for each in *optimizers, *schedules:
                each.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}, {time.process_time():.0f} s of CPU")


def constrained(model, catalog, histories, prompts, **options):
    unseen = [catalog.filter(exclude=seen) for seen in histories]
    return search(model, unseen, prompts, **options)


def stock_beams(model, catalog, histories, prompts, num_beams=10, allowed=None):
    """transformers' own beams. Those that name no item, or one already seen, are dropped.

    `allowed` makes a `prefix_allowed_tokens_fn` from the prompts' length.
    """
    found = {}
    by_length = sorted(range(len(prompts)), key=lambda n: len(prompts[n]))
    for _, alike in groupby(by_length, key=lambda n: len(prompts[n])):
        for batch in torch.tensor(list(alike)).split(32):
            inputs = torch.tensor([prompts[n] for n in batch])
            rows = model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                num_beams=num_beams,
                num_return_sequences=num_beams,
                max_new_tokens=LEVELS,
                prefix_allowed_tokens_fn=allowed and allowed(inputs.shape[1]),
            )
            for n, beams in zip(batch.tolist(), rows[:, -LEVELS:].split(num_beams), strict=True):
                named = (item for beam in beams for item in catalog.lookup(beam))
                found[n] = [item for item in named if item not in histories[n]]
    return [found[n] for n in range(len(prompts))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=22)
    parser.add_argument("--weights", type=Path, help="load them from here, or train and save them")
    parser.add_argument("--validate", action="store_true", help="rank for the validation item")
    parser.add_argument("--users", type=int, help="rank for only so many")
    args = parser.parse_args()

    torch.manual_seed(0)
    users, ids = read(args.folder)
    model = new_model(len(ids))
    if args.weights and args.weights.exists():
        load_model(model, args.weights)
    else:
        train(model, users, ids, args.epochs)
        if args.weights:
            save_model(model, args.weights)

    catalog, held_out = Trie.from_sequences(ids), -2 if args.validate else -1
    histories = [seen[:held_out] for seen in users[: args.users]]
    targets = [seen[held_out] for seen in users[: args.users]]
    prompts = prompts_of(histories, ids)
    print(f"\n{len(prompts):,} users    Recall@10  NDCG@10  ms a user")
    for name, recommend, options in [
        ("unconstrained", stock_beams, {}),
        ("10 beams", constrained, {}),
        ("50 beams", constrained, {"num_beams": 50}),
        ("exact", constrained, {"exact": True}),
    ]:
        start = time.perf_counter()
        hits = recommend(model, catalog, histories, prompts, **options)
        took, found = time.perf_counter() - start, gen_plugins.evaluate(hits, targets, k=10)
        print(
            f"{name:15} {found['recall']:9.4f} {found['ndcg']:8.4f} {took / len(hits) * 1e3:10.1f}"
        )


if __name__ == "__main__":
    main()
