"""Many short prompts on a small model, each with its own exclusions: the commonest job.

BEAUTY names a folder with the Amazon Beauty files, and BEAUTY_WEIGHTS the weights that
`examples/recommender.py` has saved. Without them the histories are made up, and no search is exact.
"""

import os
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from benchmarks.timing import Table, Target, duration, peak_memory, race
from benchmarks.workloads import allowed_tokens_fn, dict_trie
from examples import own_model, recommender
from gen_plugins import Trie, hf, pytorch
from gen_plugins.kernels import mask_logits

LEVELS, CODES, VOCABULARY, WIDTH, USERS, BATCH = 4, 256, 1027, 128, 512, 32
START, EOS = 1025, 1026


def shop():
    """Each user's history, and each item's tokens as [items, levels]."""
    if folder := os.environ.get("BEAUTY"):
        users, ids = recommender.read(Path(folder))
        return [users[n][:-1] for n in np.random.default_rng(0).permutation(len(users))], ids
    rng = np.random.default_rng(0)
    ids = rng.integers(0, CODES, (12_000, LEVELS)) + CODES * np.arange(LEVELS)
    return [rng.integers(0, len(ids), 3 + rng.geometric(0.2)).tolist() for _ in range(20_000)], ids


class Workload:
    """A model with its prompts. Each way of ranking returns the best item's tokens for each."""

    def __init__(self, users=USERS):
        torch.manual_seed(0)
        histories, self.ids = shop()
        self.histories, self.trie = histories[:users], Trie.from_sequences(self.ids)
        self.prompts = [[START, *self.ids[seen[-20:]].ravel().tolist()] for seen in self.histories]
        self.model = self.new_model().eval()

    def unseen(self):
        return [self.trie.filter(exclude=seen) for seen in self.histories]

    def ours(self, width, **options):
        return hf.search(self.model, self.unseen(), self.prompts, num_beams=width, **options)

    def batches(self, side):
        order = sorted(range(len(self.prompts)), key=lambda n: len(self.prompts[n]))
        for numbers in torch.tensor(order).split(BATCH):
            rows = [torch.tensor(self.prompts[n]) for n in numbers]
            tokens = pad_sequence(rows, batch_first=True, padding_value=EOS, padding_side=side)
            yield numbers.tolist(), tokens, (tokens != EOS).long()

    def by_hand(self, width):
        """Each beam is a row with its own cache. Items already seen are dropped at the end."""
        found = {}
        for numbers, logits, advance in self.started():
            scores, beams = torch.zeros(len(numbers), 1), torch.zeros(len(numbers), 0, dtype=int)
            for depth in range(LEVELS):
                moves = logits.log_softmax(1)
                mask_logits(moves, self.trie, beams, [depth] * len(moves), [moves.shape[1] - 1])
                firsts, size = torch.arange(0, len(moves), scores.shape[1]), moves.shape[1]
                scores, best = (scores.view(-1, 1) + moves).view(len(numbers), -1).topk(width)
                parents = (firsts[:, None] + best // size).flatten()
                beams = torch.cat([beams[parents], best.view(-1, 1) % size], 1)
                if depth < LEVELS - 1:
                    logits = advance(parents, beams)
            for number, own in zip(numbers, beams.view(-1, width, LEVELS).tolist(), strict=True):
                seen = set(map(tuple, self.ids[self.histories[number]].tolist()))
                found[number] = [tokens for tokens in own if tuple(tokens) not in seen]
        return [found[number] for number in range(len(found))]

    def stock(self, width):
        root = dict_trie(self.ids.tolist())
        for _, tokens, mask in self.batches(self.side):
            skipped = tokens.shape[1] if self.side == "left" else 1
            self.model.generate(
                tokens,
                attention_mask=mask,
                num_beams=width,
                num_return_sequences=width,
                max_new_tokens=LEVELS,
                prefix_allowed_tokens_fn=allowed_tokens_fn(root, skipped, EOS),
            )

    def least_tokens(self, width):
        return sum(map(len, self.prompts)) + len(self.prompts) * (LEVELS - 1) * width

    def tokens_run(self, work):
        counts, layers = [], self.first_layers()
        hooks = [
            layer.register_forward_pre_hook(
                lambda _, given: counts.append(given[0].shape[:2].numel())
            )
            for layer in layers
        ]
        work()
        for hook in hooks:
            hook.remove()
        return sum(counts)


def plain_rows(tokens, length=32):
    return torch.ones(tokens // length, length, dtype=int).split(2048 // length)


class Llama(Workload):
    side = "left"

    def new_model(self):
        sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 4}
        ends = {"eos_token_id": EOS, "pad_token_id": EOS, "initializer_range": 0.1}
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY, num_hidden_layers=2, **sizes, **ends
        )
        return transformers.LlamaForCausalLM(config)

    def first_layers(self):
        return [self.model.model.layers[0]]

    def least(self, tokens):
        for rows in plain_rows(tokens):
            self.model(rows, use_cache=False)

    def started(self):
        for numbers, tokens, mask in self.batches("left"):
            positions = (mask.cumsum(1) - 1).clip(0)
            out = self.model(tokens, attention_mask=mask, position_ids=positions, logits_to_keep=1)
            yield numbers, out.logits[:, -1], partial(self._advance, [mask], out.cache)

    def _advance(self, mask, cache, parents, beams):
        cache.reorder_cache(parents)
        mask[0] = torch.nn.functional.pad(mask[0][parents], (0, 1), value=1)
        given = {"attention_mask": mask[0], "position_ids": mask[0].sum(1, keepdim=True) - 1}
        return self.model(beams[:, -1:], cache=cache, **given).logits[:, -1]


class T5(Workload):
    side = "right"

    def new_model(self):
        sizes = {"d_model": WIDTH, "d_ff": 3 * WIDTH, "d_kv": 32, "num_heads": 4, "num_layers": 2}
        ends = {"eos_token_id": EOS, "pad_token_id": EOS, "decoder_start_token_id": START}
        config = transformers.T5Config(vocab_size=VOCABULARY, **sizes, **ends)
        return transformers.T5ForConditionalGeneration(config)

    def first_layers(self):
        return [self.model.encoder.block[0], self.model.decoder.block[0]]

    def least_tokens(self, width):
        return super().least_tokens(width) + len(self.prompts)

    def least(self, tokens):
        """Each row of the encoder's tokens gets its share of the decoder's."""
        read = sum(map(len, self.prompts))
        for rows in plain_rows(read):
            written = torch.ones(len(rows), round(32 * (tokens - read) / read), dtype=int)
            self.model(rows, decoder_input_ids=written, use_cache=False)

    def started(self):
        for numbers, tokens, mask in self.batches("right"):
            out = self.model(tokens, mask, decoder_input_ids=tokens[:, :1])
            state = [out.encoder_last_hidden_state, mask]
            yield numbers, out.logits[:, -1], partial(self._advance, state, out.cache)

    def _advance(self, state, cache, parents, beams):
        cache.reorder_cache(parents)
        if len(parents) != len(state[0]):
            state[:] = [own[parents] for own in state]
        given = {"encoder_outputs": (state[0],), "attention_mask": state[1]}
        return self.model(decoder_input_ids=beams[:, -1:], cache=cache, **given).logits[:, -1]


class StepFunction(Workload):
    stock = None

    def __init__(self, users=USERS):
        super().__init__(users)
        self.ids %= CODES
        self.trie = Trie.from_sequences(self.ids)
        self.prompts = [tokens[1:] for tokens in self.prompts]

    def new_model(self):
        return own_model.Recommender([CODES + 1] * LEVELS, WIDTH)

    def first_layers(self):
        return [self.model.encoder[0], self.model.decoder[0]]

    def least_tokens(self, width):
        return super().least_tokens(width) + len(self.prompts)

    def encoded(self):
        """Histories of one length are encoded together."""
        lengths = np.array(list(map(len, self.prompts))) // LEVELS
        memory = torch.empty(len(lengths), 1, WIDTH)
        for length in np.unique(lengths):
            for rows in torch.from_numpy(np.flatnonzero(lengths == length)).split(4 * BATCH):
                items = [self.histories[n][-length:] for n in rows.tolist()]
                memory[rows] = self.model.encode(torch.from_numpy(self.ids[items]))
        return memory

    def ours(self, width):
        return pytorch.search(
            self.model.cached_step, self.unseen(), self.encoded(), num_beams=width
        )

    def least(self, tokens):
        self.encoded()
        for rows in plain_rows(tokens - sum(map(len, self.prompts)), LEVELS):
            x = self.model.embeddings[0](rows)
            for layer in self.model.decoder:
                x, _ = layer(x)
            self.model.heads[0](x)

    def started(self):
        memory = self.encoded()
        for rows in torch.arange(len(memory)).split(BATCH):
            logits, cache = self.model.cached_step(torch.empty(len(rows), 0), memory[rows])
            yield rows.tolist(), logits, partial(self._advance, [cache])

    def _advance(self, cache, parents, beams):
        logits, cache[0] = self.model.cached_step(beams, tree_map(lambda t: t[parents], cache[0]))
        return logits


def beams():
    source = "Amazon Beauty" if os.environ.get("BEAUTY") else "a made-up shop"
    table = Table(
        "Many short prompts",
        f"{USERS} users' histories from {source}, of about 30 tokens, on models of two layers and "
        "width 128 with random weights. Times are for each prompt. Ours include making each user's "
        "filter and hits. The loop by hand runs 32 prompts at a time, and only drops seen items at "
        "the end. *The least* runs as many tokens as the search needs, as plain rows.",
        [
            "Model",
            "Beams",
            "Ours",
            "By hand",
            "`prefix_allowed_tokens_fn`",
            "The least",
            "Tokens, to the least",
        ],
    )
    for name, kind in ("Llama", Llama), ("T5", T5), ("A step function", StepFunction):
        work = kind()
        for width, most in (10, 1.7), (50, 1.35):
            pairs = zip(work.ours(width), work.by_hand(width), strict=True)
            assert np.mean([hits[0].token_ids in own[:1] for hits, own in pairs]) > 0.95
            least = work.least_tokens(width)
            ways = {"ours": work.ours, "by hand": work.by_hand}
            ways = {way: partial(call, width) for way, call in ways.items()}
            times = race(ways | {"least": partial(work.least, least)}, rounds=3)
            stock = work.stock and race({"": partial(kind(64).stock, width)}, rounds=1)[""] / 64
            share, each = work.tokens_run(ways["ours"]) / least, [t / USERS for t in times.values()]
            cells = [*map(duration, each[:2]), duration(stock) if stock else "", duration(each[2])]
            table.rows.append([name, width, *cells, f"{share:.2f}×"])
            label = f"Short prompts, {name}, {width} beams"
            table.targets.append(
                Target(f"{label}, against the least", each[0] / each[2], most, True)
            )
            if width == 10:
                table.targets += [
                    Target(f"{label}, against a loop by hand", each[1] / each[0], 1.3),
                    Target(f"{label}: tokens, against the least", share, 1.2, at_most=True),
                ]
    return table


class _Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


def operations(prompts, gradients):
    """How many torch operations one wave takes. The histories differ by one item at most."""
    work = Llama(2000)
    alike = [n for n, tokens in enumerate(work.prompts) if len(tokens) in (17, 21)][:prompts]
    work.histories, work.prompts = (
        [own[n] for n in alike] for own in (work.histories, work.prompts)
    )
    inputs = pad_sequence(list(map(torch.tensor, work.prompts)), True, EOS, "left")
    given = {"attention_mask": inputs != EOS, "batch_size": prompts}
    items = [[n, n + 1] for n in range(prompts)]
    for _ in range(2):  # The first call also checks the model.
        with torch.set_grad_enabled(gradients), _Operations() as counted:
            if gradients:
                hf.score(work.model, work.trie, inputs, items=items, **given).sum().backward()
            else:
                hf.search(work.model, work.unseen(), inputs, **given)
    return counted.count


def _ranking_for(users):
    torch.set_grad_enabled(False)
    Llama().ours(10)
    return partial(Llama(users).ours, 10)


def _bytes_of_hits(work):
    tracemalloc.start()
    hits = work.ours(10)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size / len(hits)


def scaling():
    few, many = Llama(), Llama(10 * USERS)
    ways = {"few": partial(few.ours, 10), "many": partial(many.ours, 10), "filters": many.unseen}
    times, hits = race(ways, rounds=2), _bytes_of_hits(few)
    peaks = [peak_memory(_ranking_for, n) - n * hits for n in (USERS, 10 * USERS)]
    counts = [
        [operations(prompts, gradients) for prompts in (4, 16)] for gradients in (False, True)
    ]
    table = Table(
        "More users",
        "The Llama above at 10 beams. Memory is the growth of the peak, less the hits. Operations "
        "are counted for one wave.",
        ["", "Few", "Many"],
        [
            [
                f"Time for {USERS} and {10 * USERS:,} users",
                duration(times["few"]),
                duration(times["many"]),
            ],
            ["Memory for the same", *(f"{peak / 1e6:.0f} MB" for peak in peaks)],
            ["torch operations of a search, for 4 and 16 prompts", *counts[0]],
            ["The same for a score and its gradients", *counts[1]],
        ],
    )
    table.targets = [
        Target("Ten times the users", times["many"] / times["few"], 11, at_most=True),
        Target("A user's filter", times["filters"] / USERS * 100, 0.15, at_most=True, unit="ms"),
    ]
    return table


def exact():
    work = Llama()
    work.model = recommender.new_model(len(work.ids))
    recommender.load_model(work.model, os.environ["BEAUTY_WEIGHTS"])
    work.prompts = recommender.prompts_of(work.histories, work.ids)
    (search := partial(work.ours, 10, exact=True))()
    tokens = work.tokens_run(search)
    ours, least = race({"ours": search, "least": partial(work.least, tokens)}, rounds=3).values()
    return Table(
        "An exact search after short prompts",
        "The same users, on the model that `examples/recommender.py` trains, for 10 hits.",
        ["Tokens a prompt", "Ours", "As plain rows"],
        [[round(tokens / USERS), duration(ours / USERS), duration(least / USERS)]],
        [Target("Short prompts, exact, against its own tokens", ours / least, 1.5, at_most=True)],
    )


def dense_loop(step, masks, prompts, width):
    """The fastest way by hand, where a table of every prefix's children fits."""
    scores, nodes = torch.zeros(prompts, 1), torch.zeros(prompts, 1, dtype=int)
    for depth, mask in enumerate(masks):
        moves = step(torch.empty(nodes.numel(), depth), None).log_softmax(1) + mask[nodes.flatten()]
        scores, best = (scores.view(-1, 1) + moves).view(prompts, -1).topk(width)
        nodes = nodes.gather(1, best // mask.shape[1]) * mask.shape[1] + best % mask.shape[1]
    return nodes, scores


def free_step():
    prompts, width = 64, 50
    table = Table(
        "A step that costs nothing",
        f"`pytorch.search` over a million IDs of 3 codes, for {prompts} prompts of {width} beams, "
        "with every hit's id and score read. The rival is a dense loop in plain torch: a "
        "log-softmax, a mask from a table, a top-k, and a table from codes to items. With 2,048 "
        "codes, its tables would have 8.6 billion entries.",
        ["Codes a level", "Ours", "The dense loop"],
    )
    for codes in 256, 2048:
        rng, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
        numbers = rng.choice(codes**3, 1_000_000, replace=False)
        trie = Trie.from_sequences(np.column_stack(np.unravel_index(numbers, [codes] * 3)))
        logits = torch.randn(3, prompts * width, codes, generator=generator)

        def step(prefixes, _, logits=logits):
            return logits[prefixes.shape[1], : len(prefixes)]

        def ours(step=step, trie=trie):
            found = pytorch.search(step, trie, torch.arange(prompts), num_beams=width)
            return [[(hit.items[0], hit.score) for hit in hits] for hits in found]

        ways = {"ours": ours}
        if codes == 256:
            masks = [torch.full((codes**n, codes), -torch.inf) for n in range(3)]
            for depth, mask in enumerate(masks):
                mask.view(-1)[numbers // codes ** (2 - depth)] = 0
            items = torch.zeros(codes**3, dtype=int)
            items[numbers] = torch.arange(len(numbers))

            def dense(step=step, masks=masks, items=items):
                nodes, scores = dense_loop(step, masks, prompts, width)
                rows = zip(items[nodes].tolist(), scores.tolist(), strict=True)
                return [list(zip(*row, strict=True)) for row in rows]

            ways["dense"] = dense
        times = race(ways, rounds=15)
        table.rows.append([codes, *map(duration, times.values()), ""][:3])
        if "dense" in times:
            ratio = times["dense"] / times["ours"]
            table.targets.append(Target("A step function, against a dense loop", ratio, 1))
    return table


def run():
    torch.set_grad_enabled(False)
    yield from (beams(), scaling(), free_step())
    if os.environ.get("BEAUTY_WEIGHTS"):
        yield exact()
