"""What an exact search costs, and what a width for each level saves, on a trained model."""

import time
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.timing import Table, Target, duration, show
from gen_plugins import Trie
from gen_plugins.hf import search

CODES, LEVELS, SOLD_IN_AISLE, HITS = 256, 4, 400, 10
AISLES, SHOPPERS, HISTORY, LONG = CODES // 2, 50, 8, 512
# Two shops, with half of the first codes each. For each later level: the likeliest code's share.
SHOPS = {"Steep": (0.4, 0.7, 0.8), "Flat": (0.15, 0.3, 0.6)}
# Steps, shoppers in a step, and purchases of each. The long histories teach the long prompts.
TRAINING = [(500, 16, 4), (120, 2, 130)]
SMALL = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
# The shape of a layer of SmolLM2-135M, which has 30 of them.
LARGE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}


class Catalog(NamedTuple):
    shop: str  # Where the prompts' shoppers are. The trie has the items of both shops.
    trie: Trie
    prompts: torch.Tensor
    long_prompts: torch.Tensor


def made_up_sales():
    """int [aisles, sales, levels]: the IDs that sell in each aisle. A popular one repeats."""
    rng, codes = np.random.default_rng(0), [np.repeat(np.arange(CODES), SOLD_IN_AISLE)]
    for level, shares in enumerate(zip(*SHOPS.values(), strict=True)):
        # As in a quantizer, a code makes a few next ones likely. The shops share no codes.
        offsets = rng.geometric(np.repeat(shares, AISLES * SOLD_IN_AISLE))
        favourites = rng.permutation(CODES)[codes[level]]
        codes.append((favourites + offsets) % AISLES + codes[0] // AISLES * AISLES)
    return (np.stack(codes, 1) + CODES * np.arange(LEVELS)).reshape(CODES, -1, LEVELS)


def histories(sales, rng, shoppers, purchases):
    """int [shoppers, purchases * levels]. A shopper stays in an aisle, or moves to one nearby."""
    first = rng.integers(len(sales), size=(shoppers, 1))
    moves = rng.geometric(0.15, (shoppers, purchases)) - 1
    aisles = (first + moves.cumsum(1)) % AISLES + first // AISLES * AISLES
    bought = sales[aisles, rng.integers(SOLD_IN_AISLE, size=aisles.shape)]
    return torch.from_numpy(bought.reshape(shoppers, -1))


def llama(layers, **shape):
    config = LlamaConfig(vocab_size=CODES * LEVELS, num_hidden_layers=layers, head_dim=64, **shape)
    return LlamaForCausalLM(config)


def trained(sales):
    torch.manual_seed(0)
    model, rng = llama(2, **SMALL), np.random.default_rng(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
    for steps, *shape in TRAINING:
        for _ in range(steps):
            batch = histories(sales, rng, *shape)
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def enlarged(small):
    """A model with the logits of `small` and the cost of a larger one: the new weights are 0."""
    ratio = SMALL["hidden_size"] / LARGE["hidden_size"]
    large = llama(8, **LARGE, rms_norm_eps=small.config.rms_norm_eps * ratio)
    for name, weight in large.named_parameters():
        weight.zero_()
        if (own := small.state_dict().get(name)) is not None:
            weight[tuple(map(slice, own.shape))] = own * ratio**0.5 if "norm" in name else own
    return large.eval()


def measured(model, trie, prompt, **options):
    """The hits of one search, and its nodes, passes (the prompt's too) and CPU seconds."""
    sizes = []
    embedding = model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, given: sizes.append(given[0].numel())):
        start = time.process_time()
        (hits,) = search(model, trie, prompt[None], **options)
        seconds = time.process_time() - start
    return hits, Counter(nodes=sum(sizes) - len(prompt), passes=len(sizes), seconds=seconds)


def check(model, catalog):
    """The first search on a model checks it, which must not be counted."""
    measured(model, catalog.trie, catalog.prompts[0], exact=True)


@torch.no_grad()
def above(bar, model, trie, prompt):
    """By plain forward passes: how many inner nodes reach `bar`, and the items that do.

    Any of those nodes could hide a better item, so no search can be exact without running it.
    """
    level, inner = {(): 0.0}, -1  # The root is the prompt's last token.
    for _ in range(trie.max_length):
        inner += len(level)
        rows = torch.tensor([[*prompt.tolist(), *prefix] for prefix in level])
        logprobs = model(rows, logits_to_keep=1).logits[:, -1].log_softmax(-1).tolist()
        level = {
            (*prefix, token): total + row[token]
            for (prefix, total), row in zip(level.items(), logprobs, strict=True)
            for token in trie.next_tokens(prefix)
            if total + row[token] >= bar
        }
    return inner, set(level)


def sequences(hits):
    return {tuple(hit.token_ids) for hit in hits}


def work(model, catalogs):
    rows, node_ratios, passes = [], [], []
    for shop, trie, prompts, _ in catalogs:
        plain, exact, least = Counter(), Counter(), 0
        for prompt in prompts:
            best, cost = measured(model, trie, prompt, num_beams=HITS, exact=True)
            inner, items = above(best[-1].logprob - 1e-5, model, trie, prompt)
            assert items == sequences(best)
            beams, plain_cost = measured(model, trie, prompt, num_beams=HITS)
            plain.update(plain_cost, found=len(sequences(beams) & items))
            exact.update(cost)
            least += inner
            passes.append(cost["passes"] / trie.max_length)
        node_ratios.append(exact["nodes"] / (least + plain["nodes"]))
        means = plain["nodes"], least, exact["nodes"], exact["passes"]
        found = f"{plain['found'] / SHOPPERS / HITS:.0%}"
        cells = (f"{total / SHOPPERS:.1f}" for total in means)
        rows.append([shop, trie.max_length, f"{len(trie):,}", found, *cells])
    return Table(
        "The work of an exact search",
        f"A Llama of 2 layers, trained for {sum(steps for steps, *_ in TRAINING)} steps on made-up "
        "purchases in two shops. In the steep one, the likeliest second code takes 40% of an "
        "aisle's sales, and in the flat one 15%. The 3-token IDs are the starts of the 4-token "
        f"ones. 10 hits; means of {SHOPPERS} prompts. The prompt's pass is counted.",
        [
            *("Shop", "Tokens in an ID", "IDs", "True top 10 found by 10 beams"),
            *("Nodes of 10 beams", "Least possible nodes", "Exact: nodes", "Exact: passes"),
        ],
        rows,
        [
            Target("Exact: nodes, to the least plus the beams'", max(node_ratios), 1.5, True),
            Target("Exact: most passes for each level", max(passes), 3, True, "passes"),
        ],
    )


def times(small, catalogs):
    rows, ratios = [], {}
    for name, model in ("as trained", small), ("enlarged", enlarged(small)):
        check(model, catalogs[0])
        for shop, trie, _, prompts in catalogs:
            plain, exact = Counter(), Counter()
            for prompt in prompts.repeat(5 if model is small else 1, 1):
                plain.update(measured(model, trie, prompt, num_beams=HITS)[1], searches=1)
                exact.update(measured(model, trie, prompt, num_beams=HITS, exact=True)[1])
            ratio, count = exact["seconds"] / plain["seconds"], plain["searches"]
            tokens = (LONG + exact["nodes"] / count) / (LONG + plain["nodes"] / count)
            both = (duration(total["seconds"] / count) for total in (plain, exact))
            cells = (f"{each:.2f}×" for each in (ratio, tokens, exact["passes"] / plain["passes"]))
            rows.append([name, shop, trie.max_length, *both, *cells])
            title = f"Exact: time, to 10 beams' ({shop.lower()} shop, model {name})"
            ratios[title] = max(ratio, ratios.get(title, 0))
    return Table(
        "An exact search after a long prompt",
        f"10 hits after {LONG} tokens; mean CPU time of {len(prompts)} prompts. The trained model "
        "is so small that a pass is mostly Python. The enlarged one gives the same logits, but is "
        "padded with zeros to 8 layers as wide as SmolLM2-135M's. The last three columns are the "
        "exact search's ratios to the beams'.",
        ["Model", "Shop", "Tokens in an ID", "10 beams", "Exact", "Time", "Tokens run", "Passes"],
        rows,
        [Target(title, ratio, 1.3, at_most=True) for title, ratio in ratios.items()],
    )


def schedules(model, trie, prompts):
    totals = {(512,): Counter(), (128, 256, 512): Counter()}
    for prompt in prompts:
        best, _ = measured(model, trie, prompt, num_beams=512, exact=True)
        for widths, total in totals.items():
            hits, cost = measured(model, trie, prompt, num_beams=512, beam_widths=widths)
            total.update(cost)
            total.update({k: len(sequences(hits) & sequences(best[:k])) for k in (10, 100, 512)})
    count = len(prompts)
    return Table(
        "A width for each level",
        f"512 hits of 4 tokens in the flat shop, with the model as trained; means of {count} "
        f"prompts. The first level has {CODES} nodes.",
        ["`beam_widths`", "Tokens run", "Time", "True top 10 found", "Top 100", "Top 512"],
        [
            [
                ", ".join(map(str, widths)),
                f"{total['nodes'] / count:,.0f}",
                duration(total["seconds"] / count),
                *(f"{total[k] / count / k:.1%}" for k in (10, 100, 512)),
            ]
            for widths, total in totals.items()
        ],
    )


def catalogs_of(sales):
    """Each shop with each length of ID."""
    rng, ids = np.random.default_rng(2), sales.reshape(-1, LEVELS)
    tries = [Trie.from_sequences(np.unique(ids[:, :levels], axis=0)) for levels in (3, 4)]
    for shop, own in zip(SHOPS, np.split(sales, 2), strict=True):
        prompts = histories(own, rng, SHOPPERS, HISTORY), histories(own, rng, 5, LONG // LEVELS)
        yield from (Catalog(shop, trie, *prompts) for trie in tries)


def run():
    torch.set_num_threads(1)
    sales = made_up_sales()
    model, catalogs = trained(sales), list(catalogs_of(sales))
    check(model, catalogs[0])
    yield work(model, catalogs)
    yield times(model, catalogs)
    yield schedules(model, catalogs[-1].trie, catalogs[-1].prompts[:20])


if __name__ == "__main__":
    show(run())
