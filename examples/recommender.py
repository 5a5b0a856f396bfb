"""Generative retrieval from end to end, on a CPU and with nothing downloaded.

It makes up a shop, gives each product a semantic ID, trains a tiny model on made-up shopping
histories, and then recommends with and without a trie. By then a third of the products are sold
out, which only the trie knows. Usage: recommender.py [TRAINING_STEPS]
"""

import sys
import time

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from gen_plugins import Trie
from gen_plugins.hf import search

PRODUCTS, LEVELS, CODES, HISTORY, SHOPPERS = 4000, 3, 64, 5, 200
STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 1500
EOS = LEVELS * CODES
rng = np.random.default_rng(0)
torch.manual_seed(0)

# A semantic ID is an aisle, a shelf and a place. Each level has tokens of its own.
semantic_ids = rng.integers(0, [32, CODES, CODES], (PRODUCTS, LEVELS)) + CODES * np.arange(LEVELS)
in_stock = rng.random(PRODUCTS) > 1 / 3
catalog = Trie.from_sequences(semantic_ids)  # A product's id is its row.
trie = catalog.filter(exclude=np.flatnonzero(~in_stock))
print(f"{PRODUCTS:,} products have {len(catalog):,} of the {32 * CODES**2:,} possible IDs.")
print(
    f"A beam is valid if it names one of the {in_stock.sum():,} that are in stock after training."
)


def shopping_trips(count, on_sale=True):
    """Shoppers mostly stay in an aisle or move to the next, and favour its first products."""
    aisles = [np.flatnonzero((semantic_ids[:, 0] == aisle) & on_sale) for aisle in range(32)]
    moves = rng.choice([0, 1, 7], (count, HISTORY + 1), p=[0.6, 0.3, 0.1])
    visited = (rng.integers(0, 32, (count, 1)) + moves.cumsum(1)) % 32
    return np.array(
        [[aisles[a][int(len(aisles[a]) * rng.random() ** 2)] for a in trip] for trip in visited]
    )


def tokens_of(products):
    return torch.from_numpy(semantic_ids[products].reshape(len(products), -1))


config = LlamaConfig(
    vocab_size=EOS + 1,
    hidden_size=96,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    eos_token_id=EOS,
    pad_token_id=EOS,
)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(1, STEPS + 1):
    batch = tokens_of(shopping_trips(32))
    loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 500 == 0:
        print(f"step {step}: loss {loss.item():.2f}")
model.eval()


def with_trie(history, width):
    (hits,) = search(model, trie, history, num_beams=width, max_new_tokens=LEVELS)
    return [hit.token_ids for hit in hits]


def without_trie(history, width):
    beams = model.generate(
        history, num_beams=width, num_return_sequences=width, max_new_tokens=LEVELS
    )
    return beams[:, history.shape[1] :].tolist()


trips = shopping_trips(SHOPPERS, in_stock)
print(f"\n{'width':>5}  {'search':12}  {'valid':>6}  {'recall':>6}  {'latency':>9}")
for width in (8, 32, 128):
    for recommend in (without_trie, with_trie):
        start = time.perf_counter()
        found = [recommend(history[None], width) for history in tokens_of(trips[:, :-1])]
        latency = (time.perf_counter() - start) / SHOPPERS
        valid = np.mean([beam in trie for beams in found for beam in beams])
        bought = zip(trips[:, -1], found, strict=True)
        recall = np.mean(
            [any(item in trie.lookup(beam) for beam in beams) for item, beams in bought]
        )
        name = recommend.__name__.replace("_", " ")
        print(f"{width:5}  {name:12}  {valid:6.0%}  {recall:6.0%}  {latency * 1000:6.1f} ms")
